"""What `prune` and `quantize` do block by block: hold little, and refine."""

import copy
import weakref

import pytest
import torch
from pruning_models import has_state, is_two_of_four, state
from torch import nn

import zeroskip as zs
from zeroskip._pruning import calibration, cursors, lockstep, refinement


class Block(nn.Module):
    """It writes to its input, as some do."""

    def __init__(self, activation):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.activation = activation

    def forward(self, x):
        return x.add_(self.down(self.activation(self.up(self.norm(x.clone())))))


def model_of(blocks=2, activation=nn.GELU):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(512, 16), *(Block(activation()) for _ in range(blocks)), nn.Linear(16, 8)
    )
    for block in model[1:-1]:
        block.up.weight.data *= 4
    return model.eval()


def tokens(samples=20, length=128):
    return torch.randint(512, (samples, length), generator=torch.Generator().manual_seed(samples))


def pruned(dense, data, **options):
    model = copy.deepcopy(dense)
    return model, zs.prune(model, "2:4", calibration=data, **options)


def quantized(dense, data, **options):
    model = copy.deepcopy(dense)
    return model, zs.quantize(model, "int8", calibration=data, **options)


def count_live_outputs(modules):
    """How many of their outputs are alive, at each call."""
    made, counts = [], []

    def count(_module, _inputs, output):
        made.append(weakref.ref(output))
        counts.append(sum(each() is not None for each in made))

    for module in modules:
        module.register_forward_hook(count)
    return counts


def error(dense, model):
    return zs.compare(dense, model, tokens(30)).relative_error


@pytest.mark.parametrize("change", [pruned, quantized])
def test_crowded_blocks_hold_few_activations_and_give_the_same_weights(monkeypatch, change):
    dense, data = model_of(), list(tokens(10, 256).split(1))
    counts = count_live_outputs(block.activation for block in dense[1:-1])
    roomy, _ = change(dense, data)
    assert max(counts) > 8
    counts.clear()
    monkeypatch.setattr(cursors, "_CROWDED_BYTES", 0)
    assert has_state(change(dense, data)[0], state(roomy))
    assert max(counts) <= 4


def test_earlier_blocks_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(cursors, "_CROWDED_BYTES", 0)
    monkeypatch.setattr(Block, "forward", lambda self, x: x + self.down(self.up(x)))
    dense = model_of(6)
    counts = count_live_outputs(dense[1:-1])
    pruned(dense, list(tokens(4, 4).split(1)))
    assert max(counts) <= 2 * 3 + 2


def test_batches_that_end_early_drop_their_output():
    dense = model_of()
    dense[1].unused = nn.Linear(16, 16)
    counts = count_live_outputs(dense[-1:])
    pruned(dense, list(tokens(6, 4).split(1)))
    assert max(counts) <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_refining_lowers_the_error_and_moves_only_kept_weights_and_their_biases(dtype):
    with torch.inference_mode():
        dense = model_of().to(dtype)
        model, report = pruned(dense, tokens(), exclude="2.down")
    assert "Gradient descent refined 2 of 2 blocks." in report.notes
    assert error(dense, model) < 0.97 * error(
        dense, pruned(dense, tokens(), exclude="2.down", refine=False)[0]
    )
    moved = [name for name, x in model.state_dict().items() if not x.equal(dense.state_dict()[name])]
    assert moved == [f"{layer}.{x}" for layer in ("1.up", "1.down", "2.up") for x in ("weight", "bias")]
    assert all(is_two_of_four(model.get_parameter(name)) for name in moved[::2])
    assert [row.sparsity for row in report.layers] == [0.5, 0.5, 0.5, 0, 0]
    assert all(parameter.grad is None for parameter in model.parameters())


class Opaque(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy().clip(min=0))


def test_a_refinement_that_fails_or_harms_is_dropped(monkeypatch):
    _, report = pruned(model_of(1, Opaque), tokens())
    assert "In 1, the block cannot be differentiated." in report.notes[0]
    weights = []
    for rate in (0.0, 100.0):
        monkeypatch.setattr(refinement, "_RATE", rate)
        model, report = pruned(model_of(1), tokens())
        assert "refined 0 of 1 blocks. In 1, the error on held-out samples did not fall" in report.notes[0]
        weights.append(state(model))
    assert has_state(model, weights[0])


def test_attentions_joint_projection_is_refined_in_its_parts():
    torch.manual_seed(0)
    dense = nn.Sequential(
        nn.Embedding(512, 16), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    ).eval()
    model, report = pruned(dense, tokens(), include="*")
    assert "Gradient descent refined 1 of 1 blocks." in report.notes
    assert is_two_of_four(model[1].self_attn.in_proj_weight)


@pytest.mark.parametrize("change", [pruned, quantized])
def test_the_report_says_how_much_data_was_used(monkeypatch, change):
    dense, data = model_of(1), list(tokens(6, 16).split(2))
    assert not change(dense, data)[1].notes
    monkeypatch.setattr(calibration, "MAX_PIECES", 2)
    monkeypatch.setattr(lockstep, "_TOKEN_ROWS", 12)
    first, second = change(dense, data)[1].notes
    assert "first 2 of 3 batches, with 4 samples," in first
    assert "25% at the least" in second


def test_one_large_batch_is_cut_and_keeps_no_cache():
    ids = tokens(16, 1024)
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(1024)[None], "use_cache": True}
    data = calibration.gather(batch, opaque=False)
    for piece in (*data.fit, *data.held_out):
        assert [len(piece[key]) for key in ("input_ids", "labels", "position_ids")] == [2, 2, 1]
        assert piece["use_cache"] is False
    assert batch["use_cache"]


def test_many_pieces_of_text_are_joined_where_they_are_alike():
    rows = [*tokens(50, 6).split(1), *tokens(3, 5).split(1)]
    pieces = calibration.joined([{"input_ids": ids, "labels": -ids, "use_cache": False} for ids in rows])
    assert [tuple(x["input_ids"].shape) for x in pieces] == [(2, 6)] * 25 + [(2, 5), (1, 5)]
    assert torch.cat([x["labels"] for x in pieces[:25]]).equal(-tokens(50, 6))
    assert all(x["use_cache"] is False for x in pieces)


@pytest.mark.gpu
@pytest.mark.parametrize("change", [pruned, quantized])
def test_activations_that_wait_on_the_host_give_the_same_weights(monkeypatch, change):
    dense = model_of()
    roomy, _ = change(dense, tokens(), device="cuda")
    monkeypatch.setattr(cursors, "_CROWDED_BYTES", 0)
    monkeypatch.setattr(cursors, "_DEVICE_BYTES", 0)
    model, report = change(dense, tokens(), device="cuda")
    assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
    torch.testing.assert_close(model.state_dict(), roomy.state_dict())
    assert report.comparison.relative_error == pytest.approx(error(dense, model), rel=0.2)


@pytest.mark.gpu
def test_a_model_on_the_gpu_is_never_held_there_twice():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64))).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    zs.prune(model, "2:4")
    zs.quantize(model, "fp8")
    assert torch.cuda.max_memory_allocated() - before < 2**26
