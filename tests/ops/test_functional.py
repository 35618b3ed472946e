"""`linear` and `conv2d` as users call them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from layer_cases import in_layout, vector_mask

import zeroskip as zs
from zeroskip._ops import dispatch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def integers(*shape, device="cpu"):
    """Small enough that every dtype and order of summation gives the same result."""
    return torch.randint(-2, 3, shape).to(device, torch.float32 if device == "cpu" else torch.float16)


def layer(*shape, device="cpu"):
    weight = integers(*shape, device=device) * vector_mask(shape, 16, 0.4).to(device)
    return weight, zs.pack(weight, "shuffled:16")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("leading", [(), (1,), (0,), (5,), (2, 9), (2, 0, 3), (2, 3, 4)])
def test_linear_takes_any_rank(device, leading):
    weight, packed = layer(48, 40, device=device)
    x, bias = integers(*leading, 40, device=device), integers(48, device=device)
    residual = integers(*leading, 48, device=device)
    y = zs.linear(x, packed, bias, residual=residual, activation="relu")
    assert torch.equal(y, (F.linear(x, weight, bias) + residual).relu())
    assert y.is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_linear_takes_any_strides(device):
    weight, packed = layer(48, 40, device=device)
    room, bias = integers(6, 10, 81, device=device), integers(96, device=device)[::2]
    residual = integers(48, device=device)
    for x in (room[:, :, :40].transpose(0, 1), room[1:, ::3, 1::2], room[0, 0, :40].expand(3, 7, 40)):
        y = zs.linear(x, packed, bias, residual=residual.expand(*x.shape[:2], 48))
        assert torch.equal(y, F.linear(x, weight, bias) + residual)
        assert y.is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("leading", [(16,), (2, 8), (3, 7)])
def test_feature_major_tokens_stay_feature_major(device, leading):
    weight, packed = layer(40, 40, device=device)
    x = integers(40, *leading, device=device).movedim(0, -1)
    y = zs.linear(zs.linear(x, packed), packed)
    assert torch.equal(y, F.linear(F.linear(x, weight), weight))
    assert y.stride(-2) == 1
    assert y.stride(-1) % 8 == 0
    assert zs.linear(x, packed, layout="standard").is_contiguous()
    assert zs.linear(x.contiguous(), packed, layout="feature-major").stride() == y.stride()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("batch", "given", "expected"),
    [
        (3, "standard", "standard"),
        (3, "channels_last", "channels_last"),
        (3, "feature_major", "feature_major"),
        (3, "sliced", "standard"),
        (1, "feature_major", "standard"),
    ],
)
def test_a_convolution_keeps_its_input_layout(device, batch, given, expected):
    weight, packed = layer(32, 6, 3, 3, device=device)
    x = in_layout(integers(batch, 6, 9, 8, device=device), given)
    y, dense = zs.conv2d(x, packed, padding=1), F.conv2d(x, weight, padding=1)
    assert torch.equal(y, dense)
    assert y.stride()[1:] == in_layout(dense, expected).stride()[1:]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding", ["same", "valid", (2, 0), [1]])
@pytest.mark.parametrize("batch", [(), (0,), (2,)])
def test_paddings_and_missing_batches(device, padding, batch):
    weight, packed = layer(32, 3, 2, 3, device=device)
    x = integers(*batch, 6, 9, 8, device=device)
    y = zs.conv2d(x, packed, None, 1, padding, (1, 2), 2)
    assert torch.equal(y, F.conv2d(x, weight, None, 1, padding, (1, 2), 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("max_pool", "arguments"), [(2, (2, 2, 0)), (3, (3, 3, 0)), ((5, 2, 2), (5, 2, 2))])
def test_the_pool_comes_last(device, max_pool, arguments):
    weight, packed = layer(32, 6, 3, 3, device=device)
    x, residual = integers(2, 6, 11, 9, device=device), integers(2, 32, 9, 7, device=device)
    y = zs.conv2d(x, packed, residual=residual, activation="relu", max_pool=max_pool)
    assert torch.equal(y, F.max_pool2d((F.conv2d(x, weight) + residual).relu(), *arguments))


def test_a_backward_pass_raises():
    _, packed = layer(16, 8)
    y = zs.linear(torch.ones(2, 8, requires_grad=True), packed)
    with pytest.raises(zs.ZeroskipError, match="no backward pass"):
        y.relu_().sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_as_the_bias_is_followed_and_checked_again(device):
    weight, packed = layer(16, 8, device=device)
    x, bias = integers(2, 8, device=device), torch.nn.Parameter(integers(16, device=device), False)
    memory = integers(32, device=device)
    for values in (bias.data, memory[:16], memory[::2]):
        bias.data = values
        for _ in range(2):
            assert torch.equal(zs.linear(x, packed, bias), F.linear(x, weight, bias))
            bias.add_(1)
    with pytest.raises(zs.ZeroskipError, match="bias has shape"):
        zs.linear(x, packed, torch.nn.Parameter(bias[:15], False))
    for _ in range(4):  # The allocator would hand out the old address again.
        bias.data = integers(15, device=device)
        with pytest.raises(zs.ZeroskipError, match="bias has shape"):
            zs.linear(x, packed, bias)


def test_changing_shapes_keep_few_plans():
    _, packed = layer(16, 8)
    for tokens in range(1, 2 * dispatch._MOST_PLANS):
        zs.linear(torch.ones(tokens, 8), packed)
    assert len(packed.stored.plans) <= dispatch._MOST_PLANS


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("no_cycle_collector")
def test_a_used_weight_is_freed_without_the_collector(device):
    _, packed = layer(16, 8, device=device)
    zs.linear(integers(2, 8, device=device), packed)
    values = weakref.ref(packed.stored.parts["values"])
    del packed
    assert values() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 9)}, "8 features"),
        ({"x": torch.ones(2, 8).half()}, "dtype"),
        ({"x": torch.ones(2, 8, device="meta")}, "device"),
        ({"x": [1.0]}, "must be a tensor"),
        ({"w": torch.ones(16, 8)}, "zeroskip.pack"),
        ({"w": zs.pack(torch.ones(16, 8, 1, 1))}, "Use conv2d"),
        ({"bias": torch.ones(15)}, "bias has shape"),
        ({"residual": torch.ones(3, 16)}, "residual has shape"),
        ({"activation": "tanh"}, "unknown activation"),
        ({"layout": "diagonal"}, "unknown layout"),
        ({"layout": "channels_last"}, "no channels_last"),
        ({"kernel": "magic"}, "unknown kernel"),
        ({"kernel": "vector"}, "needs an NVIDIA GPU"),
        ({"kernel": "clasp"}, "vectors of 2 to 8 rows"),
    ],
)
def test_bad_input_to_linear(arguments, message):
    good = {"x": torch.ones(2, 8), "w": layer(16, 8)[1]}
    zs.linear(**good)  # A plan for the good call must not let the bad one through.
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.linear(**good | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(1, 5, 8, 8)}, "4 channels"),
        ({"x": torch.ones(1, 4, 2, 8)}, "too small"),
        ({"max_pool": 7}, "too small"),
        ({"w": zs.pack(torch.ones(16, 4))}, "Use linear"),
        ({"groups": 3}, "does not divide"),
        ({"groups": 0}, "positive"),
        ({"stride": 0}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "same", "stride": 2}, "stride 1"),
        ({"dilation": (1, 1, 1)}, "dilation"),
        ({"max_pool": (2, 2)}, "max_pool"),
        ({"max_pool": (2, 2, 2)}, "max_pool"),
    ],
)
def test_bad_input_to_conv2d(arguments, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.conv2d(**{"x": torch.ones(1, 4, 8, 8), "w": layer(16, 4, 3, 3)[1]} | arguments)
