"""Rounds an input to eight bits as a call of its own, so that several layers can read the result."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from zeroskip._kernels.layout import Layout, alignment_of, strides_for
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.rounding import prepare_rounding
from zeroskip._ops.operation import has_flat_tokens, strided
from zeroskip._runtime.memory import tensor_maker

Rounded = tuple[Tensor, Tensor]
"""The values, and a scale for each token or image."""


def as_scales(tensor: Tensor) -> Tensor:
    """A model keeps float32 scales as int32, which no cast of it touches."""
    return tensor.view(torch.float32) if tensor.dtype is torch.int32 else tensor


def round_eagerly(
    x: Tensor, scales: Tensor, dtype: torch.dtype, is_static: bool, layout: Layout, is_linear: bool
) -> Rounded:
    x = x.resolve_neg()
    x = x.contiguous() if is_linear and not has_flat_tokens(x) else x
    place = x.shape, x.stride(), x.data_ptr() % 16, x.dtype, x.device
    return rounding_plan(*place, dtype, is_static, layout, is_linear)(x, as_scales(scales))


def empty_rounded(
    x: Tensor, _: Tensor, dtype: torch.dtype, __: bool, layout: Layout, is_linear: bool
) -> Rounded:
    strides = strides_for(x.shape, layout, is_linear=is_linear, alignment=alignment_of(dtype))
    samples = x.shape[:-1].numel() if is_linear else x.shape[0]
    return x.new_empty_strided(x.shape, strides, dtype=dtype), x.new_empty(samples, dtype=torch.float32)


@lru_cache(maxsize=1024)
def rounding_plan(
    shape: torch.Size,
    given: tuple[int, ...],
    misalignment: int,
    floats: torch.dtype,
    device: torch.device,
    dtype: torch.dtype,
    is_static: bool,
    layout: Layout,
    is_linear: bool,
) -> Callable[[Tensor, Tensor], Rounded]:
    wanted = strides_for(shape, layout, is_linear=is_linear, alignment=alignment_of(dtype))
    source = strided(shape, given, is_linear=is_linear, address=misalignment)
    new_values = tensor_maker(shape, wanted, dtype, device)
    new_scales = tensor_maker(source.shape[:1], (1,), torch.float32, device)
    if 0 in shape:
        return lambda *_: (new_values(), new_scales())
    place = strided(shape, wanted, is_linear=is_linear)
    problem = Problem(source, place, floats, device, output_dtype=dtype, float_dtype=floats)
    rounding = prepare_rounding(problem, is_static)

    def plan(x: Tensor, input_scales: Tensor) -> Rounded:
        values, scales = new_values(), new_scales()
        rounding(x, input_scales, values, scales)
        return values, scales

    return plan
