"""The epilogue and a change of layout as one pass, for kernels that cannot fuse them."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.cuda import TYPE_CODES, Grid, cuda_step, divisor_bytes, variant_for
from zeroskip._kernels.problem import ACTIVATIONS, NO_POOL, Epilogue, Problem, Step
from zeroskip._model.rounding import FP8, LARGEST, in_eight_bits
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import Long

_SOURCE = Path(__file__).with_name("epilogue.cu")

_RUN, _THREADS = 8, 128
_LONGEST_SHORT_AXIS = 16
"""It would leave most of a transposing warp idle, and a plain warp still moves whole sectors across it."""
_SAMPLE, _CHANNEL, _ROW, _COLUMN = range(4)

_TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}


class _Axis(NamedTuple):
    size: int = 1
    x_stride: int = 0
    residual_stride: int = 0
    y_stride: int = 0
    role: int | None = None
    """Which of sample, channel, row and column it is, where the kernel needs to know."""


@lru_cache(maxsize=256)
def prepare_epilogue(problem: Problem) -> Step:
    """A step for a problem whose x is the product already. Without a pool, x may be y.

    x may have any floating or eight-bit dtype, or int32.
    """
    if not can_convert(problem):
        return partial(_epilogue_in_torch, problem)
    entry, axes, reach = _arrange(problem)
    sizes, x_strides, residual_strides, y_strides, roles = zip(*axes, strict=True)
    steps = [math.ceil(size / step) for size, step in zip(sizes, (*reach, 1, 1), strict=True)]
    if max(math.prod(steps), *sizes) >= 2**31 - _THREADS:
        return partial(_epilogue_in_torch, problem)
    sample, channel, row, column = (roles.index(role) if role in roles else -1 for role in range(4))
    strides = map(Long, (*x_strides, *residual_strides, *y_strides))
    epilogue = (channel, ACTIVATIONS.index(problem.activation), problem.bias_dtype == torch.float32)
    pooling = (*(problem.pool or NO_POOL), row, column, *problem.x.shape[2:])
    fields = (*strides, *sizes, *epilogue, reach[0], *pooling, divisor_bytes(*steps[:3]), sample)
    grid = Grid(math.ceil(math.prod(steps) * (32 if entry == "transpose" else 1) / _THREADS), _THREADS)
    return cuda_step(epilogue_variant(problem), problem.device, grid, *fields, entry=entry)


def epilogue_variant(problem: Problem) -> nvrtc.Variant:
    if not _has_scales(problem):
        return variant_for(_SOURCE, problem.dtype, problem.activation)
    types = {name: TYPE_CODES[dtype] for name, dtype in _types(problem).items()}
    return variant_for(_SOURCE, problem.float_dtype, problem.activation, **types)


def can_convert(problem: Problem) -> bool:
    """Whether a kernel can be compiled that reads and writes each of the problem's dtypes."""
    dtypes, gpu = {problem.float_dtype, *_types(problem).values()}, problem.gpu
    if gpu is None or not dtypes <= TYPE_CODES.keys():
        return False
    oldest = (8, 9) if FP8 in dtypes else (8, 0) if torch.bfloat16 in dtypes else (7, 5)
    return gpu.capability >= oldest and nvrtc.why_unavailable() is None


def _types(problem: Problem) -> dict[str, torch.dtype]:
    residual = problem.residual_dtype if problem.residual else problem.output_dtype
    return {"X_TYPE": problem.dtype, "RESIDUAL_TYPE": residual, "Y_TYPE": problem.output_dtype}


def _has_scales(problem: Problem) -> bool:
    """Whether it may have some. Each is still optional."""
    return problem.is_eight_bit or problem.weight_dtype in LARGEST or problem.dtype != problem.output_dtype


def _arrange(problem: Problem) -> tuple[str, list[_Axis], tuple[int, int]]:
    """The kernel, its four axes in order, and how far one thread or warp reaches along the first two."""
    axes = _merged_axes(problem)
    first = axes[0]
    across = next((axis for axis in axes[1:] if axis.x_stride == 1 and axis.size >= _RUN), None)
    if problem.pool is None and across is not None and first.x_stride != 1:
        axes.remove(across)
        short, long = sorted((first, across), key=lambda axis: axis.size)
        if short.size <= _LONGEST_SHORT_AXIS:
            return "stream", [short, long, *axes[1:]], (_RUN, 1)
        return "transpose", [first, across, *axes[1:]], (4 * _RUN, 8 * _RUN)
    if problem.pool and _pools_by_extremes(problem, axes):
        return "pool_extremes", axes, (_RUN, 1)
    entry = "pool" if problem.pool else "stream_channels" if first.role == _CHANNEL else "stream"
    return entry, axes, (1 if first.role in (_ROW, _COLUMN) else _RUN, 1)


def _pools_by_extremes(problem: Problem, axes: list[_Axis]) -> bool:
    first, *others = axes
    is_monotonic = problem.residual is None and problem.activation in (None, "relu")
    is_in_runs = first.x_stride == 1 and first.role not in (_ROW, _COLUMN) and first.size % _RUN == 0
    is_aligned = problem.x.aligned and all(axis.x_stride % _RUN == 0 for axis in others)
    has_pairs = problem.dtype.itemsize <= 2 and problem.target.capability >= (8, 0)
    return is_monotonic and is_in_runs and is_aligned and has_pairs


def _merged_axes(problem: Problem) -> list[_Axis]:
    """Four axes, y's fastest first. Neighbours that nothing tells apart merge into longer runs."""
    has_affine = problem.has_scale or problem.bias_dtype is not None or _has_scales(problem)
    roles = [
        _SAMPLE if problem.sample_scales > 1 else None,
        _CHANNEL if has_affine else None,
        *((_ROW, _COLUMN) if problem.pool else (None, None)),
    ]
    given = map(_Axis, problem.y.shape, problem.x.strides, problem.residual_strides, problem.y.strides, roles)
    axes: list[_Axis] = []
    for axis in sorted(given, key=lambda axis: (axis.size == 1, axis.y_stride)):
        last = axes[-1] if axes else None
        if last and last.role is axis.role is None and axis[1:4] == tuple(last.size * s for s in last[1:4]):
            axes[-1] = last._replace(size=last.size * axis.size)
        else:
            axes.append(axis)
    return axes + [_Axis()] * (4 - len(axes))


def _epilogue_in_torch(problem: Problem, x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
    scale, bias, residual, scales = epilogue
    result = problem.x.view(x)
    if _has_scales(problem):
        result = result.to(torch.promote_types(problem.float_dtype, torch.float32))
    if scales.weight is not None:
        result = result * scales.weight[:, None, None]
    if scales.sample is not None:
        result = result * scales.sample[:, None, None, None]
    if scale is not None:
        result = result * scale[:, None, None]
    if bias is not None:
        result = result + bias[:, None, None]
    if residual is not None and problem.residual is not None:
        added = problem.residual.view(residual)
        added = added.float() if problem.has_rounded_residual else added
        result = result + (added if scales.residual is None else added * scales.residual[:, None, None])
    if problem.activation is not None:
        result = _TORCH_ACTIVATIONS[problem.activation](result)
    if problem.pool is not None:
        result = F.max_pool2d(result, *problem.pool)
    if scales.output is not None:
        result = result / scales.output[:, None, None]
    problem.y.view(y).copy_(in_eight_bits(result, y.dtype) if y.dtype in LARGEST else result)
