"""On a single token, layers that read one tensor run as one launch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from model_cases import assert_same, call, feature_major, layers_of, pruned  # noqa: F401
from torch import nn

import zeroskip as zs
from zeroskip._formats.stacking import can_stack, stack
from zeroskip._nn import route

pytestmark = pytest.mark.usefixtures("feature_major")

DEVICES = [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.float16, 1e-2, marks=pytest.mark.gpu)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 128, bias=False), nn.Linear(64, 128, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Block(nn.Module):
    """fx cannot trace it, and can trace its MLP."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, size, bias=False) for size in (64, 32, 32))
        self.mlp = Gated()

    def forward(self, x, other=None):
        q, k, v = self.q(x).mul_(2), self.k(x if other is None else other), self.v(x)
        return torch.cat([q.view(len(x), -1), k, v, self.mlp(x + 1)], -1)


@pytest.fixture
def launches(monkeypatch):
    """The rows of each weight that runs."""
    rows, run = [], route.run_eagerly
    monkeypatch.setattr(route, "run_eagerly", lambda *given: rows.append(given[2].shape[0]) or run(*given))
    return rows


@pytest.mark.parametrize(("pattern", "sparsity"), [("shuffled:16", 0.5), ("2:4", None), ("16:2:8", None)])
def test_a_stack_is_the_weights_under_one_another(pattern, sparsity):
    dense = [torch.randn(rows, 72) for rows in (48, 16, 40 if sparsity else 32)]
    dense = [each * zs.mask(each, pattern, sparsity) for each in dense]
    packed = [zs.pack(each, pattern) for each in dense]
    assert can_stack(packed)
    stack(packed).validate()
    assert torch.equal(stack(packed).to_dense(), torch.cat(dense))
    assert not can_stack([*packed, zs.pack(dense[0], "vector:32")])


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize("pattern", ["vector:32", "2:4"])
def test_one_token_shares_launches(launches, pattern, device, dtype, tolerance):
    model, x = pruned(Block(), pattern).to(device, dtype), torch.randn(9, 64).to(device, dtype)
    fast = zs.accelerate(model, x, tune_for=[1])
    for tokens, wanted in ((1, [128, 256]), (2, [64, 32, 32, 128, 128])):
        launches.clear()
        assert_same(fast, model, x[:tokens], tolerance)
        assert launches == wanted
    assert_same(fast, model, (x[:1], x[1:2]), tolerance)
    assert fast.v._shared_product[0]._thread.held is None


def test_the_values_are_held_once_in_every_copy(launches, tmp_path):
    model, x = pruned(Block()), torch.randn(1, 64)
    fast = zs.accelerate(model, x)
    assert "in one launch" in layers_of(fast)["k"].reason
    zs.save(fast, tmp_path / "model")
    for each in (
        fast,
        copy.deepcopy(fast),
        pickle.loads(pickle.dumps(fast)),
        zs.load(tmp_path / "model", Block),
    ):
        launches.clear()
        assert_same(each, model, x)
        assert launches == [128, 256]
        values = [layer._forms["sparse"].parts["values"] for layer in (each.q, each.k, each.v)]
        assert len({part.untyped_storage().data_ptr() for part in values}) == 1


def test_it_compiles_and_follows_new_weights():
    torch.compiler.reset()
    model, x = pruned(Block()), torch.randn(1, 64)
    fast = zs.accelerate(model, x)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    assert_same(compiled, model, x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(call(fast, x), call(model, x), rtol=0.03, atol=0.03)
    model.k.weight.data.neg_()
    fast.load_state_dict({"k.weight": model.k.weight}, strict=False)
    for each in (fast, compiled):
        assert_same(each, model, x)
    assert_same(pickle.loads(pickle.dumps(fast)).double(), model, x.double())
