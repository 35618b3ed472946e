"""The kernels for norms and gates, against float64, and their rounding against the rounding's own kernel."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpus import skip_without_fp8
from torch import nn

from zeroskip._kernels.tokenwise.rows import Formula, Rounding
from zeroskip._model.rounding import FP8
from zeroskip._ops import to_layout
from zeroskip._ops import tokenwise as ops
from zeroskip._ops.operation import activate
from zeroskip._ops.rounding import round_eagerly

GPU = pytest.mark.gpu
DEVICES = [
    ("cpu", torch.float32),
    *(pytest.param("cuda", dtype, marks=GPU) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
]
# Settings of the formula, and which of `other`, the gain and the bias it has.
KINDS = {
    "silu": ({"kind": "gate", "activation": "silu"}, "o"),
    "gelu": ({"kind": "gate", "activation": "gelu"}, "o"),
    "gelu_tanh": ({"kind": "gate", "activation": "gelu_tanh"}, "o"),
    "rms": ({"kind": "rms_norm", "epsilon": 0.1}, "g"),
    "bare": ({"kind": "rms_norm", "epsilon": 1e-6}, ""),
    "gemma": ({"kind": "rms_norm", "epsilon": 1e-6, "offset": 1.0}, "og"),
    "layer": ({"kind": "layer_norm", "epsilon": 0.1}, "gb"),
    "copy": ({"kind": "copy"}, ""),
}
SHAPES = [(1, 1, 4096), (2, 3, 576), (37, 128), (5, 7), (3, 1001), (140, 2056), (2, 14336)]


@pytest.fixture(autouse=True)
def _only_kernels(monkeypatch):
    """They write into poisoned memory."""

    def poisoned(shape, strides, dtype, device):
        return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(77)

    monkeypatch.setattr(ops, "_in_torch", lambda *_: pytest.fail("no kernel ran"))
    monkeypatch.setattr(ops, "tensor_maker", poisoned)
    ops._plan.cache_clear()
    yield
    ops._plan.cache_clear()


def case(name, shape, device, dtype, start=0):
    """x and `other` are slices of one tensor, as a stack of layers gives them."""
    settings, has = KINDS[name]
    both = (2 * torch.randn(*shape[:-1], 2 * shape[-1] + start) + 0.5).to(device, dtype)
    x, other = both[..., start:].chunk(2, -1)
    gain, bias = (nn.Parameter(torch.randn(shape[-1]).to(x), False) for _ in range(2))
    given = (each if letter in has else None for letter, each in zip("ogb", (other, gain, bias), strict=True))
    return Formula(dtype=dtype, **settings), [x, *given]


def assert_right(y, formula, operands):
    x, other, gain, bias = (each if each is None else each.double() for each in operands)
    if formula.kind == "gate":
        wanted = activate(x, formula.activation) * other
    elif formula.kind == "layer_norm":
        wanted = F.layer_norm(x, x.shape[-1:], gain, bias, formula.epsilon)
    else:
        wanted = F.rms_norm(x, x.shape[-1:], gain if gain is None else gain + formula.offset, formula.epsilon)
        wanted = wanted if other is None else wanted + other
    assert y.dtype == formula.dtype
    torch.testing.assert_close(y.double(), wanted, rtol=max(torch.finfo(y.dtype).eps, 1e-5), atol=1e-5)


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("name", [name for name in KINDS if name != "copy"])
def test_any_width_and_alignment(name, device, dtype):
    for shape, start in [*((shape, 0) for shape in SHAPES), ((3, 64), 1)]:
        formula, operands = case(name, shape, device, dtype, start)
        y = ops.tokenwise(formula)(*operands)
        assert_right(y, formula, operands)
        assert y.is_contiguous()


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("tokens", [1, 5])
def test_each_head_of_a_slice(tokens, device, dtype):
    formula, (_, _, gain, _) = case("rms", (64,), device, dtype)
    heads = torch.randn(2, tokens, 512).to(device, dtype)[..., 64:256].view(2, tokens, 3, 64)
    for x in (heads, heads.transpose(1, 2)):
        y = ops.tokenwise(formula)(x, None, gain.clone())
        assert_right(y, formula, [x, None, gain, None])
        assert y.stride()[1:] == (x * 2).stride()[1:] or tokens == 1


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("tokens", [3, 16, 45])
def test_a_gate_keeps_tokens_feature_major(tokens, device, dtype):
    both = to_layout(torch.randn(1, tokens, 400).to(device, dtype), "feature_major", is_linear=True)
    formula, operands = Formula("gate", dtype, "silu"), [*both.chunk(2, -1), None, None]
    y = ops.tokenwise(formula)(*operands)
    assert_right(y, formula, operands)
    assert y.stride()[1:] == both.stride()[1:]


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
def test_a_norm_writes_tokens_feature_major(device, dtype):
    for shape in [
        (1, 1, 512),
        (4, 4096),
        (3, 1001),
        (2, 9, 64),
        (77, 4096),
        (300, 136),
        (2100, 264),
        (70, 100),
    ]:
        formula, operands = case("rms", shape, device, dtype)
        y = ops.tokenwise(formula._replace(layout="feature_major"))(*operands)
        assert_right(y, formula, operands)
        assert to_layout(y, "feature_major", is_linear=True) is y


@GPU
@pytest.mark.parametrize(("of_x", "of_gain"), [(torch.float32, torch.half), (torch.half, torch.float32)])
def test_float32_beside_half_precision(of_x, of_gain):
    formula, (x, _, gain, _) = case("rms", (3, 1024), "cuda", torch.half)
    operands = [x.to(of_x), None, gain.to(of_gain), None]
    assert_right(ops.tokenwise(formula)(*operands), formula, operands)


ROUNDINGS = [
    *(("cpu", torch.float32, torch.int8, is_static) for is_static in (False, True)),
    pytest.param("cuda", torch.bfloat16, FP8, False, marks=GPU),
    pytest.param("cuda", torch.float16, torch.int8, True, marks=GPU),
]


def check_rounding(name, shape, device, dtype, rounding, keeps_floats):
    if device == "cuda" and rounding.dtype == FP8:
        skip_without_fp8()
    formula, operands = case(name, shape, device, dtype)
    if len(operands[0]) > 2:
        operands[0][1, -1], operands[0][2, 0] = torch.nan, torch.inf
    weight = SimpleNamespace(inner_input_scales=torch.rand(shape[-1], device=device) / 8 + 0.01)
    call = ops.rounded_tokenwise(formula, rounding, lambda *_: pytest.fail("it rounded apart"), keeps_floats)
    values, scales, y = call(weight, *operands)
    floats = operands[0] if name == "copy" else y if keeps_floats else ops.tokenwise(formula)(*operands)
    wanted, wanted_scales = round_eagerly(floats, weight.inner_input_scales, *rounding, True)
    torch.testing.assert_close(scales, wanted_scales, rtol=0, atol=0, equal_nan=True)
    kept = ~scales.isnan().view(shape[:-1])
    assert kept.sum() >= kept.numel() - 2
    assert torch.equal(values.float()[kept], wanted.float()[kept])
    assert values.stride() == wanted.stride()
    if keeps_floats:
        assert_right(
            y[kept],
            formula,
            [each if i > 1 or each is None else each[kept] for i, each in enumerate(operands)],
        )


@pytest.mark.parametrize(("device", "dtype", "bits", "is_static"), ROUNDINGS)
@pytest.mark.parametrize("name", ["silu", "rms", "layer", "copy"])
def test_rounding_gives_what_a_second_launch_would(name, device, dtype, bits, is_static):
    for place, shape in enumerate(SHAPES):
        keeps_floats = place % 2 == 1 and name != "copy"
        check_rounding(name, shape, device, dtype, Rounding(bits, is_static, "standard"), keeps_floats)


@GPU
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "layout"),
    [
        ("silu", (4, 28672), torch.bfloat16, "standard"),
        ("silu", (200, 18944), torch.bfloat16, "standard"),
        ("silu", (4, 14336), torch.bfloat16, "feature_major"),
        ("rms", (3, 4096), torch.bfloat16, "feature_major"),
        ("rms", (800, 4096), torch.bfloat16, "standard"),
        ("silu", (16, 28672), torch.bfloat16, "standard"),
        ("rms", (5, 1000), torch.float32, "standard"),
    ],
)
def test_rounding_wide_and_feature_major_tokens(name, shape, dtype, layout):
    check_rounding(name, shape, "cuda", dtype, Rounding(FP8, False, layout), True)


def test_gradients_flow_through_pytorchs_ops(monkeypatch):
    monkeypatch.undo()
    formula, (x, _, gain, _) = case("rms", (3, 16), "cpu", torch.float32)
    ours, theirs = ops.tokenwise(formula)(x, None, gain.requires_grad_()), F.rms_norm(x, (16,), gain, 0.1)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), gain) for each in (ours, theirs)))
