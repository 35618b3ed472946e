"""On a single token, layers that read one tensor run as one launch."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from model_cases import assert_same, call, calls_in, dictate_times, layers_of, pruned, tuned_for
from torch import nn

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._formats.stacking import can_stack, side_by_side, stack

DEVICES = [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.float16, 1e-2, marks=pytest.mark.gpu)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 128, bias=False), nn.Linear(64, 128, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, size, bias=False) for size in (64, 32, 32))
        self.mlp = Gated()

    def forward(self, x, other=None):
        q, k, v = self.q(x).mul_(2), self.k(x if other is None else other), self.v(x)
        return torch.cat([q.view(len(x), -1), k, v, self.mlp(x + 1)], -1)


@pytest.mark.parametrize(("pattern", "sparsity"), [("shuffled:16", 0.5), ("2:4", None), ("16:2:8", None)])
def test_a_stack_is_the_weights_under_one_another(pattern, sparsity):
    dense = [torch.randn(rows, 72) for rows in (48, 16, 40 if sparsity else 32)]
    dense = [each * zs.mask(each, pattern, sparsity) for each in dense]
    packed = [store(each, pattern) for each in dense]
    assert can_stack(packed)
    stack(packed).validate()
    assert torch.equal(stack(packed).to_dense(), torch.cat(dense))
    assert not can_stack([*packed, store(dense[0], "vector:32")])


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize("pattern", ["vector:32", "2:4"])
def test_one_token_shares_launches(pattern, device, dtype, tolerance):
    model, x = pruned(Block(), pattern).to(device, dtype), torch.randn(9, 64).to(device, dtype)
    for example, stacks, layers in ((x[:1], 2, 0), (x[:2], 0, 5), ((x[:1], x[1:2]), 2, 1)):
        fast = tuned_for(model, None, stack_kernel="any")
        assert_same(fast, model, example, tolerance)
        assert [calls_in(fast).count(name) for name in ("stacked_layers", "layer")] == [stacks, layers]


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
def test_unpruned_layers_share_launches_too(device, dtype, tolerance):
    model, x = Block().to(device, dtype), torch.randn(1, 64).to(device, dtype)
    fast = tuned_for(model, None, stack_kernel="dense")
    assert_same(fast, model, x, tolerance)
    assert calls_in(fast).count("stacked_layers") == 2


@pytest.mark.gpu
def test_a_gpu_plans_that_for_unpruned_layers(monkeypatch):
    dictate_times(monkeypatch, lambda *_: 1.0)
    model, x = Block().cuda().half(), torch.randn(9, 64).cuda().half()
    fast = zs.accelerate(model, x[:1], compile=False, cuda_graph=True)
    assert layers_of(fast)["k"].reason.startswith("not pruned; in one launch")
    assert len({each.weight.inner_values.untyped_storage().data_ptr() for each in (fast.q, fast.v)}) == 1
    for tokens in (1, 1, 1, 9):
        assert_same(fast, model, x[:tokens], 1e-2)


def test_a_stack_shares_the_memory_of_weights_that_lie_side_by_side():
    weights = side_by_side([store(torch.randn(rows, 32), "vector:16") for rows in (32, 16)])
    assert stack(weights).parts["values"].data_ptr() == weights[0].parts["values"].data_ptr()
    assert torch.equal(stack(weights).to_dense(), torch.cat([each.to_dense() for each in weights]))
    assert torch.equal(
        stack(weights[::-1]).to_dense(), torch.cat([each.to_dense() for each in weights[::-1]])
    )


def test_it_compiles_and_follows_new_weights():
    torch.compiler.reset()
    model, x = pruned(Block()), torch.randn(1, 64)
    fast = tuned_for(model, None, stack_kernel="cpu")
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    assert_same(compiled, model, x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(call(fast, x), call(model, x), rtol=0.03, atol=0.03)
    model.k.weight.data.neg_()
    fast.load_state_dict({"k.weight": model.k.weight}, strict=False)
    for each in (fast, compiled):
        assert_same(each, model, x)
    assert_same(pickle.loads(pickle.dumps(fast)).double(), model, x.double())
