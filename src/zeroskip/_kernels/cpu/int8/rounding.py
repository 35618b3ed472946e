"""Plans rounding.h, which rounds a layer's input."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.int8.library import Rounding, entry_named, integer_set, why_unavailable
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.staging import buffer

_SAMPLES, _CHANNELS, _PIXELS = range(3)


def prepare_cpu_rounding(
    problem: Problem, is_static: bool
) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
    """None where the kernel cannot serve."""
    x, y = problem.x, problem.y
    if (
        problem.device.type != "cpu"
        or problem.output_dtype != torch.int8
        or not _has_a_line_of_pixels(y)
        or why_unavailable()
    ):
        return None
    is_copied = problem.dtype != torch.float32 or not _has_a_line_of_pixels(x)
    copy = buffer(x.shape, "channels_last" if y.strides[1] == 1 else "standard")
    x_strides, y_strides = _strides(copy if is_copied else x), _strides(y)
    sizes, lanes = (*x.shape[:2], math.prod(x.shape[2:])), integer_set().lanes

    def merit_as_line(axis: int) -> tuple[int, ...]:
        return min(sizes[axis], lanes), x_strides[axis] == 1, y_strides[axis] == 1, sizes[axis]

    line = max((_CHANNELS, _PIXELS, _SAMPLES), key=merit_as_line)
    order = [*(axis for axis in range(3) if axis != line), line]
    plan = library.plan_of(
        Rounding,
        sizes=tuple(sizes[axis] for axis in order),
        x=tuple(x_strides[axis] for axis in order),
        y=tuple(y_strides[axis] for axis in order),
        sample_axis=order.index(_SAMPLES),
        channel_axis=order.index(_CHANNELS),
        is_static=is_static,
        grain=math.ceil(library.LEAST_WORK * lanes / 10 / sizes[line]),
    )
    function = entry_named("run_rounding")

    def rounding(given: Tensor, input_scales: Tensor, rounded: Tensor, sample_scales: Tensor) -> None:
        if is_copied:
            given = given.new_empty_strided(*copy[:2], dtype=torch.float32).copy_(x.view(given))
        if function(
            plan, given.data_ptr(), input_scales.data_ptr(), rounded.data_ptr(), sample_scales.data_ptr()
        ):
            raise MemoryError(library.NO_SCRATCH)

    return rounding


def _has_a_line_of_pixels(place: Strided) -> bool:
    return place.stride_along((2, 3)) is not None


def _strides(place: Strided) -> tuple[int, int, int]:
    """Along samples, channels and pixels."""
    return (*place.strides[:2], place.stride_along((2, 3)) or 0)
