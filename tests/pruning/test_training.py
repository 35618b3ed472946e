import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pruning_models import cnn, has_state, images, is_two_of_four, mlp, state, zero_share
from torch import nn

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


def test_two_ranks_hold_and_prune_under_ddp_and_both_kinds_of_fsdp(tmp_path):
    paths = [str(Path(zs.__file__).parents[1]), str(Path(__file__).parents[1])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name("training_ranks.py"), tmp_path]
    subprocess.run(command, env=environment, timeout=300, check=True)
