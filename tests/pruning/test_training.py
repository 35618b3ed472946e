import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pruning_models import cnn, has_state, images, is_two_of_four, mlp, state, zero_share
from torch import nn
from two_ranks import run_two_ranks

import zeroskip as zs


def step(model, optimizer, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
        loss = F.cross_entropy(model(torch.randn(16, 12)), torch.randint(6, (16,)))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    ],
)
def test_zeros_survive_old_momentum_weight_decay_and_overflow(make, mixed):
    model = mlp()
    optimizer = make(model.parameters())
    step(model, optimizer)
    zs.prune(model, "shuffled:4", 0.75)
    before = model[2].weight.clone()
    scaler = torch.amp.GradScaler("cpu", 2.0**22, enabled=mixed)
    with zs.hold_masks(model):
        for _ in range(12):
            step(model, optimizer, scaler)
            assert torch.equal(model[2].weight == 0, before == 0)
            assert not model[2].weight.grad[before == 0].any()
    assert not torch.equal(model[2].weight, before)
    step(model, optimizer)
    assert zero_share(model[2].weight) < 0.75


def test_parameters_that_start_at_zero_are_free_to_learn():
    model = mlp()
    nn.init.zeros_(model[6].weight)
    nn.init.zeros_(model[6].bias[:3])
    with zs.hold_masks(model):
        step(model, torch.optim.SGD(model.parameters(), 0.1))
    assert model[6].weight.any()
    assert model[6].bias.all()


@pytest.mark.parametrize("pattern", ["unstructured", "shuffled:4", "block:4", "2:4"])
def test_a_schedule_rises_to_its_pattern_and_then_holds(pattern):
    model = mlp()
    optimizer, other = torch.optim.Adam(model.parameters(), 0.05), torch.optim.SGD(mlp().parameters(), 0.1)
    zeros = []
    with zs.hold_masks(model, schedule=zs.Schedule(pattern, 0.5, start=2, steps=20, every=2)):
        for _ in range(26):
            step(model, optimizer)
            other.step()
            zeros.append(model[2].weight == 0)
    shares = [float(mask.float().mean()) for mask in zeros]
    assert shares == sorted(shares)
    assert shares[2] == 0 < shares[3] < 0.2
    grew_back = any((earlier & ~later).any() for earlier, later in itertools.pairwise(zeros))
    assert grew_back or pattern == "block:4"
    assert torch.equal(zeros[21], zeros[-1])
    assert torch.equal(zs.mask((~zeros[-1]).float(), pattern, 0.5), ~zeros[-1])
    assert zero_share(model[0].weight) == 0


def test_a_schedule_keeps_small_weights_that_matter_over_large_ones_that_do_not():
    model = nn.Linear(8, 4)
    model.weight.data = torch.tensor([0.5, 1.0]).repeat(4, 4)
    batch = torch.randn(16, 8) * torch.tensor([1.0, 0.0]).repeat(4)
    zs.finetune(model, [(batch, torch.arange(16) % 4)] * 4, schedule=zs.Schedule("2:4", steps=4))
    assert model.weight[:, ::2].all()
    assert not model.weight[:, 1::2].any()


@pytest.mark.parametrize("pattern", ["unstructured", "vector:4", "shuffled:4", "block:4"])
def test_a_schedule_with_a_budget_takes_most_from_the_layer_that_matters_least(pattern):
    model, x = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)]), torch.randn(16, 32)
    schedule = zs.Schedule(pattern, 0.75, steps=6, budget=True, include=["0", "1"])

    def forward(model, batch):
        return model[0](batch[0]) + model[1](batch[0]) / 4

    zs.finetune(model, [(x, torch.arange(16))] * 6, schedule=schedule, forward=forward)
    shares = [zero_share(layer.weight) for layer in model]
    assert shares[0] < shares[1] - 0.2
    assert sum(shares) / 2 == pytest.approx(0.75, abs=0.02)
    for layer, share in zip(model, shares, strict=True):
        assert torch.equal(zs.mask((layer.weight != 0).float(), pattern, share), layer.weight != 0)


@pytest.mark.parametrize("arguments", [("2:4",), ("unstructured", {"2": 0.5})])
def test_a_budget_needs_one_free_sparsity(arguments):
    with pytest.raises(zs.ZeroskipError, match="one sparsity"):
        zs.Schedule(*arguments, steps=1, budget=True)


def test_a_schedule_that_is_cut_short_warns():
    model = mlp()
    with (
        pytest.warns(UserWarning, match="needs 5"),
        zs.hold_masks(model, schedule=zs.Schedule("2:4", steps=5)),
    ):
        step(model, torch.optim.SGD(model.parameters(), 0.1))


def test_distillation_wins_agreement_back_and_leaves_the_teacher_alone():
    dense, x = cnn().train(), images(128)
    model, before = copy.deepcopy(dense).eval(), state(dense)
    zs.prune(model, "2:4")
    error = zs.compare(dense, model, x).kl_divergence
    report = zs.finetune(model, (part for part in x.split(32)), teacher=dense, epochs=8, lr=3e-3)
    assert zs.compare(dense, model, x).kl_divergence < error / 2
    assert is_two_of_four(model[2].conv2.weight)
    assert (report.steps, len(report.losses), model.training, dense.training) == (32, 8, False, True)
    assert has_state(dense, before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_finetune_learns_from_labels_under_a_schedule(device, autocast):
    model, x = mlp().to(device), torch.randn(256, 12)
    batches = [(part, part[:, :6].argmax(1)) for part in x.split(64)]
    schedule = zs.Schedule("vector:4", 0.75, steps=10)
    report = zs.finetune(model, batches, epochs=12, lr=0.02, schedule=schedule, autocast=autocast)
    assert report.losses[-1] < report.losses[0] / 2
    assert zero_share(model[4].weight) == 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": [torch.ones(2, 12)]}, "nothing to learn from"),
        ({"batches": [(torch.full((2, 12), torch.nan), torch.tensor([0, 1]))]}, "loss is nan"),
        ({"batches": [(torch.ones(2, 12), torch.ones(3))]}, "do not fit"),
        ({"batches": [torch.ones(2, 12)], "schedule": zs.Schedule("2:4", steps=9)}, "training has only 1"),
        ({"batches": [torch.ones(2, 12)], "schedule": 0.5}, "zs.Schedule"),
        ({"batches": [], "epochs": 0}, "epochs"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(arguments, message):
    model = mlp()
    before = state(model)
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.finetune(model, **arguments)
    assert has_state(model, before)


def test_two_ranks_train_unwrapped_and_under_ddp_and_both_kinds_of_fsdp(tmp_path):
    run_two_ranks(Path(__file__).with_name("training_ranks.py"), tmp_path)
