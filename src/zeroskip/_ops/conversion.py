"""Changes a tensor's layout, several times faster on a GPU than `Tensor.contiguous`."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Layout, layout_of, merged_stride, strides_for
from zeroskip._kernels.problem import NO_EPILOGUE, Problem
from zeroskip._ops.library import register
from zeroskip._ops.operation import strided
from zeroskip._runtime.memory import tensor_maker
from zeroskip._runtime.subclass import is_traced


def to_layout(x: Tensor, layout: Layout, *, is_linear: bool) -> Tensor:
    """`x` in `layout`, with no copy if its memory is in that order already."""
    if x.requires_grad and torch.is_grad_enabled():  # A launch would drop the gradient.
        return empty_in(x, layout, is_linear).copy_(x)
    if not is_traced(x):
        x = x.resolve_neg()
        return _plan(x.shape, x.stride(), x.data_ptr() % 16, x.dtype, x.device, layout, is_linear)(x)
    strides = strides_for(x.shape, layout, is_linear=is_linear)
    if all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    if "feature_major" in (layout, layout_of(x, is_linear=is_linear)):
        return torch.ops.zeroskip.convert(x, layout, is_linear)
    # A compiler fuses such a copy into its neighbours.
    return x.contiguous(
        memory_format=torch.contiguous_format if layout == "standard" else torch.channels_last
    )


def empty_in(x: Tensor, layout: Layout, is_linear: bool) -> Tensor:
    return x.new_empty_strided(x.shape, strides_for(x.shape, layout, is_linear=is_linear))


def _convert(x: Tensor, layout: Layout, is_linear: bool) -> Tensor:
    y = _plan(x.shape, x.stride(), x.data_ptr() % 16, x.dtype, x.device, layout, is_linear)(x)
    # An op may not return a view of its input.
    return empty_in(x, layout, is_linear).copy_(x) if y.data_ptr() == x.data_ptr() else y


@lru_cache(maxsize=512)
def _plan(
    shape: torch.Size,
    given: tuple[int, ...],
    misalignment: int,
    dtype: torch.dtype,
    device: torch.device,
    layout: Layout,
    is_linear: bool,
) -> Callable[[Tensor], Tensor]:
    wanted = strides_for(shape, layout, is_linear=is_linear)
    if given == wanted:
        return lambda x: x
    if all(size == 1 or old == new for size, old, new in zip(shape, given, wanted, strict=True)):
        return lambda x: x.as_strided(shape, wanted)
    if 0 in shape or (is_linear and merged_stride(shape[:-1], given[:-1]) is None):
        return lambda x: x.new_empty_strided(shape, wanted).copy_(x)
    source = strided(shape, given, is_linear=is_linear, address=misalignment)
    step = prepare_epilogue(Problem(source, strided(shape, wanted, is_linear=is_linear), dtype, device))
    new_output = tensor_maker(shape, wanted, dtype, device)

    def convert(x: Tensor) -> Tensor:
        y = new_output()
        step(x, NO_EPILOGUE, y)
        return y

    return convert


register("convert(Tensor x, str layout, bool is_linear) -> Tensor", _convert, empty_in)
