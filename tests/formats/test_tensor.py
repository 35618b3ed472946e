"""A packed weight is a tensor, in the user's own module."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from model_cases import assert_same, call, pruned, tuned_for
from safetensors.torch import load, save
from torch import nn

import zeroskip as zs


@pytest.fixture
def pair():
    model = pruned(nn.Sequential(nn.Linear(48, 32)))
    fast = tuned_for(model, None)
    fast.forward.remove()
    return fast, model


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products_run_packed(pair, no_unpacking, mode):
    weights, x, bias = [each[0].weight for each in pair], torch.randn(3, 48), torch.randn(32)
    assert isinstance(weights[0], zs.PackedWeight)
    for product in (
        lambda w: F.linear(x, w),
        lambda w: F.linear(x, w),
        lambda w: F.linear(x, w, bias),
        lambda w: F.linear(x + 1, w, bias + 1),
        lambda w: F.linear(x, w, None),
        lambda w: F.linear(x + 1, w, bias=bias),
        lambda w: F.linear(x.T.contiguous().T, w, bias),
        lambda w: F.linear(torch.complex(x, x).conj().imag, w, bias),
        lambda w: F.linear(torch.complex(x, x).imag, w, bias),
        lambda w: x[None].expand(2, 3, 48) @ w.T,
        lambda w: torch.addmm(bias, x, w.t()),
        lambda w: x.mm(w.transpose(0, 1)),
    ):
        with mode(), no_unpacking():
            torch.testing.assert_close(*map(product, weights), check_stride=True)


def test_any_other_use_sees_the_dense_values(pair):
    weights, x = [each[0].weight.detach() for each in pair], torch.randn(3, 48)
    for use in (
        lambda w: w[3:9, ::2] + 1,
        lambda w: w.clone().mul_(2),
        lambda w: w.T.contiguous(),
        lambda w: torch.cat([w, w]),
        lambda w: F.linear(x, w, torch.ones(1)),
        lambda w: F.linear(w, w),
        lambda w: torch.addmm(x[:, :32], x, w.T, beta=2),
        lambda w: x[:, :32] @ w,
        lambda w: torch.tensor(w.numpy()),
    ):
        torch.testing.assert_close(*map(use, weights))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_raises(pair, mode):
    weight = pair[0][0].weight
    for change in (
        weight.zero_,
        weight.data.zero_,
        lambda: weight.__setitem__(0, 1),
        lambda: weight[:4].zero_(),
        lambda: weight.view(torch.int32).zero_(),
        lambda: weight.view(-1)[3:].data.mul_(2),
        lambda: weight.T.copy_(torch.ones(48, 32)),
        lambda: torch.add(weight, 1, out=weight),
        lambda: setattr(weight, "data", torch.ones(32, 48)),
    ):
        with mode(), pytest.raises(zs.ZeroskipError, match="cannot be changed in place"):
            change()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    assert_same(*pair, torch.randn(3, 48))


def test_a_weight_that_is_asked_to_learn_refuses_in_the_backward_pass(pair):
    weight, x = pair[0][0].weight, torch.randn(3, 48)
    F.linear(x, weight)
    with pytest.raises(zs.ZeroskipError, match="no backward pass"):
        F.linear(x, weight.requires_grad_()).sum().backward()


def test_a_state_dict_is_plain_once_written_and_passes_edits_on(pair):
    fast, model = pair
    file = io.BytesIO()
    torch.save(state := fast.state_dict(), file)
    assert b"zeroskip" not in file.getvalue()
    torch.testing.assert_close(load(save(state)), dict(model.state_dict()))
    copy.deepcopy(state)["0.weight"].zero_()
    for each in (state, model.state_dict()):
        each["0.weight"].data[:5] += 1
        each["0.weight"].mul_(2)
    assert_same(fast, model, torch.randn(3, 48))
    fast.load_state_dict(model.state_dict())
    with pytest.raises(zs.ZeroskipError, match="cannot be changed in place"):
        state["0.weight"].zero_()


def test_layers_with_a_forward_of_their_own(no_unpacking):
    class Falcon(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Normed(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight, padding=1).relu()

    model, x = pruned(nn.Sequential(Normed(16, 16, 3), Falcon(32, 32))), torch.randn(2, 16, 4, 32)
    fast = zs.accelerate(model, x, goal="memory")
    assert [(layer.kernel, layer.fused) for layer in zs.explain(fast).layers] == [
        ("cpu", ("relu",)),
        ("cpu", ()),
    ]
    with no_unpacking():
        assert_same(fast, model, x)


@pytest.mark.parametrize("offloads", [False, True])
def test_modules_under_device_map_hooks(no_unpacking, offloads):
    accelerate = pytest.importorskip("accelerate")
    model, x = pruned(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))), torch.randn(3, 32)
    hooked = accelerate.dispatch_model(
        copy.deepcopy(model), {"0": "cpu", "1": "cpu", "2": "cpu"}, force_hooks=True
    )
    fast = zs.accelerate(model if offloads else hooked, x, goal="memory")
    if offloads:
        accelerate.cpu_offload(fast, "cpu")
    with no_unpacking():
        for _ in range(2):
            torch.testing.assert_close(call(fast, x), call(model, x))
