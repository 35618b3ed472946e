"""Random layers, and the check of a kernel against PyTorch's dense result in float64."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from zeroskip._formats import store
from zeroskip._formats.patterns import from_matrix
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Convolution, Epilogue, Pool
from zeroskip._ops import Operation
from zeroskip._ops.operation import describe, output_shape, output_strides

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
CPU_ACTIVATIONS = {**ACTIVATIONS, "relu6": F.relu6, "hardswish": F.hardswish}
INPUT_LAYOUTS = ("standard", "channels_last", "feature_major", "sliced")


def vector_mask(shape, length, density, *, shuffled=True, uneven=False):
    """A planted mask that owes nothing to `zs.mask`."""
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    groups = -(-rows // length)
    kept = torch.full((groups, 1), density * columns)
    if uneven:
        kept = kept * (0.5 + torch.rand(groups, 1))
    mask = (torch.rand(groups, columns).argsort(1) < kept).repeat_interleave(length, 0)[:rows]
    return from_matrix(mask[torch.randperm(rows)] if shuffled else mask, shape)


def in_layout(x, layout):
    """The same values with other strides. "sliced" has gaps and a storage offset, and holds NaN between."""
    if layout == "sliced":
        room = x.new_full([size + 3 for size in x.shape[:-1]] + [2 * x.shape[-1] + 1], torch.nan)
        return room[(*(slice(1, size + 1) for size in x.shape[:-1]), slice(1, None, 2))].copy_(x)
    if layout == "standard" or (layout == "channels_last" and x.ndim != 4):
        return x.contiguous()
    if layout == "channels_last":
        return x.contiguous(memory_format=torch.channels_last)
    return x.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2) if x.ndim == 4 else x.t().contiguous().t()


@dataclass(frozen=True)
class Case:
    """One call. A two-dimensional `x` makes it linear."""

    x: tuple
    weight: tuple
    convolution: Convolution = Convolution()  # noqa: RUF009
    layout: str = "feature_major"
    output_layout: str | None = None
    bias: bool = False
    scale: bool = False
    residual: str | None = None
    """The residual's layout."""
    activation: str | None = None
    pool: Pool | None = None

    @property
    def operation(self):
        convolution = self.convolution if len(self.x) == 4 else None
        return Operation(convolution, self.activation, self.pool, self.output_layout)


@st.composite
def cases(draw, most_rows=150):
    is_linear = draw(st.booleans())
    layouts = [each for each in INPUT_LAYOUTS if not is_linear or each != "channels_last"]
    settings = {
        "layout": draw(st.sampled_from(layouts)),
        "output_layout": draw(st.sampled_from([None, *layouts[:-1]])),
        "bias": draw(st.booleans()),
        "scale": draw(st.booleans()),
        "residual": draw(st.sampled_from([None, *layouts])),
        "activation": draw(st.sampled_from([None, "relu"])),
    }
    if is_linear:
        features = draw(st.integers(1, 200))
        return Case(
            (draw(st.integers(1, 300)), features), (draw(st.integers(1, most_rows)), features), **settings
        )

    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    groups, channels = draw(st.sampled_from([1, 1, 2, 3])), draw(st.integers(1, 12))
    taps, stride, padding, dilation = pair(1, 4), pair(1, 3), pair(0, 2), pair(1, 2)
    image = [d * (k - 1) + 1 + extra for k, d, extra in zip(taps, dilation, pair(0, 7), strict=True)]
    return Case(
        (draw(st.sampled_from([1, 2, 3, 8, 16])), channels * groups, *image),
        (groups * draw(st.integers(1, most_rows // groups)), channels, *taps),
        Convolution(stride, padding, dilation, groups),
        pool=draw(st.sampled_from([None, None, Pool(3, 2, 1), Pool(2, 2, 1)])),
        **settings,
    )


def reference(case, x, weight, scale, bias, residual):
    """The layer in plain PyTorch, in the dtype of `x`."""
    is_linear = x.ndim == 2
    y = F.linear(x, weight) if is_linear else F.conv2d(x, weight, None, *case.convolution)
    per_channel = (-1,) if is_linear else (-1, 1, 1)
    if scale is not None:
        y = y * scale.to(x.dtype).view(per_channel)
    if bias is not None:
        y = y + bias.view(per_channel)
    if residual is not None:
        y = y + residual
    y = CPU_ACTIVATIONS[case.activation](y)
    return y if case.pool is None else F.max_pool2d(y, *case.pool)


def allowed_error(exact, pytorch):
    """Twice the worst error of PyTorch's own result in the same dtype, plus the last roundings."""
    roundings = 4 if pytorch.dtype == torch.float32 else 1
    return 2 * (pytorch - exact).abs().max() + roundings * torch.finfo(pytorch.dtype).eps * exact.abs().max()


def assert_as_accurate(result, exact, pytorch):
    assert result.shape == exact.shape
    assert (result - exact).abs().max() <= allowed_error(exact, pytorch)


def check_family(
    kernel, case, mask, pattern, dtype, device, *, wanted=lambda config: True, integers=False, input_zeros=0.0
):
    """Checks every wanted configuration on a poisoned output. Small integers must match exactly."""

    def random(shape):
        values = torch.randint(-2, 3, shape, device=device) if integers else torch.randn(shape, device=device)
        return values.to(dtype)

    weight = random(case.weight) * mask.to(device, dtype)
    x = random(case.x)
    x = in_layout(x * (torch.rand(case.x, device=device) >= input_zeros) if input_zeros else x, case.layout)
    operation, packed = case.operation, store(weight.cpu(), pattern).to(device)
    shape = output_shape(operation, x, weight.shape)
    scale = random(case.weight[:1]).float() if case.scale else None
    bias = random(case.weight[:1]) if case.bias else None
    unpooled = output_shape(operation._replace(pool=None), x, weight.shape)
    residual = in_layout(random(unpooled), case.residual) if case.residual else None
    operands = (x, weight, scale, bias, residual)
    exact = reference(case, *(None if each is None else each.double() for each in operands))
    allowed = 0 if integers else allowed_error(exact, reference(case, *operands))

    family, problem = FAMILIES[kernel], describe(operation, x, packed, Epilogue(scale, bias, residual))
    assert family.refusal(problem, packed) is None
    configs = [config for config in family.configs(problem, packed) if wanted(config)]
    passed = []
    for config in configs:
        y = x.new_empty_strided(shape, output_strides(operation, x, shape)).fill_(torch.nan)
        family.prepare(problem, packed, config)(x, Epilogue(scale, bias, residual), y)
        passed.append((y - exact).abs().max() <= allowed)
    assert configs
    wrong = [config for config, ok in zip(configs, torch.stack(passed).tolist(), strict=True) if not ok]
    assert not wrong, wrong
