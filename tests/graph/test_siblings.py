"""On few tokens, layers that read one tensor run as one launch."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from gpus import skip_without_fp8
from model_cases import assert_same, call, calls_in, dictate_times, layers_of, pruned, tuned_for
from torch import nn

import zeroskip as zs
from zeroskip._formats import PackedWeight
from zeroskip._formats.stacking import can_stack, side_by_side, stack
from zeroskip._ops.biases import lay_side_by_side, stacked_bias

DEVICES = [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.float16, 1e-2, marks=pytest.mark.gpu)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(128, size, bias=size != 32) for size in (128, 32, 64))
        self.mlp = Gated()

    def forward(self, x, other=None):
        q, k, v = self.q(x).mul_(2), self.k(x if other is None else other), self.v(x)
        return torch.cat([q.view(len(x), -1), k, v, self.mlp(x + 1)], -1)


def packed_rows(pattern, precision=None, device="cpu", dtype=torch.float32):
    sparsity = 0.5 if pattern.startswith(("shuffled", "unstructured")) else None
    dense = [torch.randn(rows, 256).to(device, dtype) for rows in (48, 16, 32)]
    dense = [each if pattern == "dense" else each * zs.mask(each, pattern, sparsity) for each in dense]
    return [zs.pack(each, pattern, precision=precision).stored for each in dense]


def memories(weights):
    storages = [part.untyped_storage() for each in weights for part in each.parts.values()]
    return {each.data_ptr(): each.nbytes() for each in storages}


@pytest.mark.parametrize("precision", [None, "fp8", "int8-weights"])
@pytest.mark.parametrize("pattern", ["shuffled:16", "2:4", "16:2:8", "unstructured", "dense"])
def test_a_stack_is_the_weights_under_one_another_and_holds_them_once(pattern, precision):
    apart = packed_rows(pattern, precision)
    assert can_stack(apart)
    assert not can_stack([*apart, packed_rows(pattern, "int8")[0]])
    together = side_by_side(apart)
    for weights in (apart, together, together[::-1], together[:2], together[1:]):
        stack(weights).validate()
        assert torch.equal(stack(weights).to_dense(), torch.cat([each.to_dense() for each in weights]))
    assert all(torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(apart, together, strict=True))
    # A few bytes for each row and each input are the stack's own.
    own = sum(memories([*together, stack(together)]).values()) - sum(memories(apart).values())
    assert own <= 8 * 96 + 4 * 256 + 64


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pattern", "precision"), [("2:4", None), ("2:4", "fp8"), ("shuffled:16", None), ("unstructured", None)]
)
def test_a_layer_of_a_stack_also_runs_alone(pattern, precision):
    apart = packed_rows(pattern, precision, "cuda", torch.float16)
    for tokens in (1, 300):
        x = torch.randn(tokens, 256).to("cuda", torch.float16)
        for own, view in zip(apart, side_by_side(apart), strict=True):
            torch.testing.assert_close(zs.linear(x, PackedWeight(view)), zs.linear(x, PackedWeight(own)))


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize(("pattern", "layout"), [("vector:32", "feature_major"), ("2:4", None)])
def test_few_tokens_share_launches(pattern, layout, device, dtype, tolerance):
    model, x = pruned(Block(), pattern).to(device, dtype), torch.randn(17, 128).to(device, dtype)
    for example, stacks, layers in ((x[:16], 2, 0), (x, 0, 5), ((x[:1], x[1:2]), 2, 1)):
        fast = tuned_for(model, layout, stacks_up_to=16)
        assert_same(fast, model, example, tolerance)
        assert [calls_in(fast).count(name) for name in ("stacked_layers", "layer")] == [stacks, layers]
        assert "_copied" not in calls_in(fast)


def test_few_tokens_keep_the_standard_layout():
    model, x = pruned(Gated(), "vector:32"), torch.randn(9, 128)
    fast = tuned_for(model, "feature_major", x[:8], x, layout_above=8)
    for example, converts in ((x[:8], False), (x, True)):
        assert_same(fast, model, example)
        assert ("to_layout" in calls_in(fast)) == converts


class Readers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

    def forward(self, x):
        heads, flat, returned, strided, turned, changed = (layer(x) for layer in self.layers)
        heads = heads.view(*x.shape[:-1], -1, 8).transpose(1, 2)
        changed.contiguous().add_(1)
        return (
            F.scaled_dot_product_attention(heads, heads, heads),
            flat.view(-1, 8) + 1,
            returned.to(x.dtype)[..., :8],
            strided.as_strided((2, 32), (32, 1)) + 1,
            turned.transpose(1, 2).mT.view(-1) + 1,
            changed + 1,
        )


def test_a_share_is_copied_only_where_its_strides_could_show():
    model = pruned(Readers())
    fast = tuned_for(model, None, stacks_up_to=16)
    for tokens in (3, 5, 40):  # From the second on, their count is symbolic.
        x = torch.randn(2, tokens, 32)
        for got, wanted in zip(call(fast, x), call(model, x), strict=True):
            torch.testing.assert_close(got, wanted, check_stride=True)
        assert calls_in(fast).count("_copied") == 5 * calls_in(fast).count("stacked_layers") > 0


def test_biases_that_lie_side_by_side_are_read_where_they_are():
    first, last = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(16))

    def check(biases, is_in_place):
        wanted = [torch.zeros(8) if each is None else each for each in biases]
        joined = stacked_bias(biases, [len(each) for each in wanted])
        assert torch.equal(joined, torch.cat(wanted))
        assert (joined.data_ptr() == first.data_ptr()) == is_in_place

    with torch.no_grad():
        lay_side_by_side([first, None, last], [8, 8, 16])
        last.data.neg_()
        check([first, None, last], True)
        check([first, None, None], False)
        check([first, first, last], False)
        check(copy.deepcopy([first, None, last]), False)
        assert safetensors.torch.load(safetensors.torch.save({"a": first, "b": last}))["b"].equal(last)
        last.data = torch.randn(16)
        check([first, None, last], False)


ON_A_GPU = [
    ("2:4", None),
    ("2:4", "fp8"),
    ("2:4", "int8-weights"),
    ("vector:32", "fp8"),
    (None, "fp8"),
    (None, None),
]


@pytest.mark.parametrize(
    ("pattern", "precision", "device"),
    [("2:4", "int8", "cpu"), *(pytest.param(*each, "cuda", marks=pytest.mark.gpu) for each in ON_A_GPU)],
)
def test_a_planned_stack_is_held_once_and_follows_its_biases(
    monkeypatch, tmp_path, pattern, precision, device
):
    if pattern and precision == "fp8":
        skip_without_fp8()
    dtype, tolerance = torch.float32 if device == "cpu" else torch.float16, 0.03
    dictate_times(monkeypatch, lambda operation, *_: 10.0 if operation.kernel == "dense" else 1.0)
    model, x = (pruned(Block(), pattern) if pattern else Block()).to(device, dtype), torch.randn(4, 128)
    if precision:
        zs.quantize(model, precision)
    x = x.to(device, dtype)
    fast = zs.accelerate(model, x, compile=False, cuda_graph=device == "cuda")
    assert "in one launch" in layers_of(fast)["k"].reason
    assert len({each.weight.inner_values.untyped_storage().data_ptr() for each in (fast.q, fast.v)}) == 1
    assert fast.v.bias.data_ptr() - fast.q.bias.data_ptr() == 160 * dtype.itemsize
    for _ in range(3):
        for each in (model, fast):
            each.v.bias.data.add_(1)
        assert_same(fast, model, x, tolerance)
    assert "stacked_layers" in calls_in(fast)
    assert_same(copy.deepcopy(fast), model, x, tolerance)
    assert_same(pickle.loads(pickle.dumps(fast)), model, x, tolerance)
    zs.save(fast, tmp_path / "model")
    assert torch.equal(zs.load(tmp_path / "model", Block).k.weight.to_dense().to(x), fast.k.weight.to_dense())


def test_it_compiles_and_follows_new_weights():
    torch.compiler.reset()
    model, x = pruned(Block()), torch.randn(3, 128)
    fast = tuned_for(model, None, stacks_up_to=16)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    assert_same(compiled, model, x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(call(fast, x), call(model, x), rtol=0.03, atol=0.03)
    model.k.weight.data.neg_()
    fast.load_state_dict({"k.weight": model.k.weight}, strict=False)
    for each in (fast, compiled):
        assert_same(each, model, x)
    assert_same(pickle.loads(pickle.dumps(fast)).double(), model, x.double())
