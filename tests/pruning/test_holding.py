import copy

import pytest
import torch
from pruning_models import is_two_of_four, mlp, state, zero_share
from torch import nn
from torch.nn.utils import parametrizations, prune

import zeroskip as zs


class Own(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x @ self.matrix


def matrices(model):
    return [each for each in model.parameters() if each.squeeze().ndim > 1]


def thin(model, share=0.5):
    for weight in matrices(model):
        weight.data *= torch.rand(weight.shape) > share
    return model


def zeros_of(model):
    return torch.cat([weight.flatten() == 0 for weight in matrices(model)])


def train(model, shape=(8, 12), steps=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    generator, dtype = torch.Generator().manual_seed(0), next(model.parameters()).dtype
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.randn(shape, generator=generator).to(dtype))
        (output[0] if isinstance(output, tuple) else output).sin().mean().backward()
        optimizer.step()


def trained_by_hand(model, *arguments):
    """In float64, with the gradients of the zeros masked."""
    model = model.double()
    for weight in matrices(model):
        weight.register_hook((weight != 0).mul)
    train(model, *arguments)
    return model.float()


def assert_same(model, wanted):
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
    assert torch.equal(zeros_of(model), zeros_of(wanted))


def fill(model):
    """One step in which every entry has a gradient."""
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), 2**-7).step()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 3), (2, 8, 5)),
        (lambda: nn.Conv3d(4, 4, 2), (2, 4, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(8, 4, 2), (2, 8, 3, 3)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
        (lambda: nn.LSTM(8, 8, 2, bidirectional=True), (3, 2, 8)),
        (lambda: nn.GRU(8, 8), (3, 2, 8)),
        (lambda: Own(8, 8), (3, 8)),
        (lambda: Own(4, 8, 8), (3, 8)),
        (lambda: nn.utils.weight_norm(nn.Conv1d(8, 8, 3)), (2, 8, 5)),
        (lambda: parametrizations.weight_norm(nn.Linear(32, 8)), (2, 32)),
    ],
)
def test_any_modules_sparse_matrix_is_held(make, shape):
    model, wanted = thin(make()), make()
    wanted.load_state_dict(model.state_dict())
    with zs.hold_masks(model):
        train(model, shape)
    assert_same(model, trained_by_hand(wanted, shape))


def test_zeros_that_no_pruning_made_are_free_to_learn():
    model = nn.ModuleList([Own(64, 64) for _ in range(5)] + [nn.Embedding(8, 8, padding_idx=0)])
    blank, identity, padded, rounded, stray, table = (weight.data for weight in model.parameters())
    blank.zero_()
    nn.init.eye_(identity)
    padded[0] = table[6:] = stray[0, :3] = 0
    rounded.mul_(16).round_().div_(16)
    with zs.hold_masks(model):
        fill(model)
    assert not zeros_of(model).any()


def test_a_light_pruning_a_pruned_filter_and_a_pruned_table_are_held_but_not_its_padding():
    model = nn.ModuleList([Own(64, 64), nn.Linear(32, 64), nn.Embedding(16, 16, padding_idx=0)])
    light, linear, table = (weight.data for weight in matrices(model))
    light *= zs.mask(light, "unstructured", 0.01)
    linear[3] = table[:, ::2] = 0
    wanted = zeros_of(model)
    wanted[-256:-240] = False
    with zs.hold_masks(model):
        fill(model)
    assert torch.equal(zeros_of(model), wanted)


def test_a_matrix_that_starts_at_zero_is_not_frozen_by_the_gaps_in_its_first_gradient():
    model = Own(8, 8)
    nn.init.zeros_(model.matrix)
    with zs.hold_masks(model), torch.no_grad():
        model.matrix[:4, :4] -= torch.rand(4, 4)
        fill(model)
    assert model.matrix.all()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("start", [mlp, lambda: thin(mlp())], ids=["dense", "other zeros"])
def test_a_checkpoint_loaded_in_the_block_brings_its_zeros(start, assign, steps_before):
    model, saved = start(), thin(mlp())
    with zs.hold_masks(model):
        train(model, steps=steps_before)
        model.load_state_dict(state(saved), assign=assign)
        train(model)
        assert not model[2].weight.grad[saved[2].weight == 0].any()
    assert_same(model, trained_by_hand(saved))


def test_a_model_on_the_meta_device_may_be_filled_cast_and_unfrozen_in_the_block():
    model, saved = mlp().to("meta").requires_grad_(False), thin(mlp())
    with zs.hold_masks(model):
        model.to_empty(device="cpu").load_state_dict(saved.state_dict())
        train(model.double().requires_grad_())
    assert_same(model.float(), trained_by_hand(saved))


def test_dense_weights_loaded_in_the_block_get_the_zeros_and_a_last_checkpoint_is_left_as_it_is():
    model, best = thin(mlp()), thin(mlp())
    zeros = zeros_of(model)
    with zs.hold_masks(model):
        model.load_state_dict(mlp().state_dict())
        train(model)
        assert torch.equal(zeros_of(model), zeros)
        model.load_state_dict(best.state_dict())
    assert_same(model, best)
    assert not any(weight._backward_hooks for weight in model.parameters())


@pytest.mark.parametrize("make", [lambda: nn.TransformerEncoderLayer(8, 2, 16, 0), lambda: nn.LSTM(8, 8)])
def test_live_masks_become_zeros_in_the_parameters_that_an_optimizer_already_has(make):
    model = make()
    before, optimizer = state(model), torch.optim.Adam(model.parameters())
    for name in before:
        path, _, own = name.rpartition(".")
        prune.random_unstructured(model.get_submodule(path), own, 0.5)
    masks = {name: model.get_buffer(f"{name}_mask") != 0 for name in before}
    zs.finetune(model, [torch.randn(3, 2, 8)] * 3, loss=lambda y, _: y[0].sin().sum(), optimizer=optimizer)
    for name, kept in masks.items():
        assert not model.get_parameter(name)[~kept].any()
        assert (model.get_parameter(name) != before[name])[kept].any()


def test_a_live_mask_on_a_tied_head_spares_the_embedding():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[1], "weight", 0.5)
    zs.finetune(model, [(torch.arange(8), torch.arange(8))] * 2)
    assert (zero_share(model[0].weight), zero_share(model[1].weight)) == (0, 0.5)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("pattern", ["unstructured", "vector:4", "shuffled:4", "block:4"])
def test_a_schedule_starts_from_the_zeros_that_are_there(pattern, resumed):
    saved = mlp()
    zs.prune(saved, pattern, 0.5)
    model, zeros, shares = mlp() if resumed else copy.deepcopy(saved), zeros_of(saved), []
    with zs.hold_masks(model, schedule=zs.Schedule(pattern, 0.75, steps=8)):
        if resumed:
            model.load_state_dict(state(saved), assign=True)
        for _ in range(8):
            train(model, steps=1)  # A new optimizer each time.
            assert zeros_of(model)[zeros].all()
            shares.append(zero_share(model[2].weight))
    assert shares == sorted(shares)
    assert 0.5 < shares[0] < 0.625
    assert shares[-1] == 0.75


def test_a_schedule_adds_its_pattern_to_a_live_mask_and_counts_two_optimizers_as_one():
    model = mlp()
    prune.l1_unstructured(model[2], "weight", 0.3)
    zeros = model[2].weight == 0
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model[:3], model[3:])]
    with zs.hold_masks(model, schedule=zs.Schedule("2:4", steps=3)):
        for _ in range(3):
            assert zero_share(model[4].weight) < 0.5
            for optimizer in optimizers:
                train(model, steps=1, optimizer=optimizer)
    assert is_two_of_four(model[2].weight)
    assert not model[2].weight[zeros].any()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, parametrizations.weight_norm])
@pytest.mark.parametrize(("dim", "pattern"), [(0, "unstructured"), (1, "vector:8"), (None, "vector:4")])
def test_a_schedule_prunes_under_weight_norm_as_it_does_a_plain_layer_even_whole_slices(norm, dim, pattern):
    plain = nn.Linear(12, 8)
    plain.weight.data[3] /= 1000
    normed, x = norm(copy.deepcopy(plain), dim=dim), torch.randn(4, 12)
    schedule = zs.Schedule(pattern, 0.75, steps=3)
    with zs.hold_masks(plain, schedule=schedule), zs.hold_masks(normed, schedule=schedule):
        for model in (plain, normed):
            for _ in range(3):
                torch.optim.SGD(model.parameters()).step()  # With no gradients, which differ between the two.
        torch.testing.assert_close(normed(x), plain(x))
        train(normed)
    with zs.hold_masks(normed):
        train(normed)
    assert normed(x).isfinite().all()
    assert torch.equal(normed.weight == 0, plain.weight == 0)


def test_a_checkpoint_that_is_copied_in_through_data_brings_its_zeros():
    model, resumed = (thin(nn.Linear(12, 16)) for _ in range(2))
    with zs.hold_masks(model):
        train(model)
        for own, saved in zip(model.parameters(), resumed.parameters(), strict=True):
            own.data.copy_(saved)
        train(model)
    trained_by_hand(resumed)
    assert torch.equal(zeros_of(model), zeros_of(resumed))
    torch.testing.assert_close(model.weight, resumed.weight.float())
