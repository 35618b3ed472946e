"""Changes a tensor's layout, several times faster on a GPU than `Tensor.contiguous`."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Layout, merged_stride, strides_for
from zeroskip._kernels.problem import NO_EPILOGUE, Problem
from zeroskip._ops.operation import strided
from zeroskip._runtime.memory import tensor_maker


def to_layout(x: Tensor, layout: Layout, *, is_linear: bool) -> Tensor:
    """`x` with exactly the strides of `layout`: a view if its memory is in that order already."""
    learns = x.requires_grad and torch.is_grad_enabled()
    return _plan(x.shape, x.stride(), x.data_ptr() % 16, x.dtype, x.device, learns, layout, is_linear)(x)


@lru_cache(maxsize=512)
def _plan(
    shape: torch.Size,
    given: tuple[int, ...],
    misalignment: int,
    dtype: torch.dtype,
    device: torch.device,
    learns: bool,
    layout: Layout,
    is_linear: bool,
) -> Callable[[Tensor], Tensor]:
    wanted = strides_for(shape, layout, is_linear=is_linear)
    if given == wanted:
        return lambda x: x
    if all(size == 1 or old == new for size, old, new in zip(shape, given, wanted, strict=True)):
        return lambda x: x.as_strided(shape, wanted)
    if learns or 0 in shape or (is_linear and merged_stride(shape[:-1], given[:-1]) is None):
        return lambda x: x.new_empty_strided(shape, wanted).copy_(x)
    source = strided(shape, given, is_linear=is_linear, address=misalignment)
    step = prepare_epilogue(Problem(source, strided(shape, wanted, is_linear=is_linear), dtype, device))
    new_output = tensor_maker(shape, wanted, dtype, device)

    def convert(x: Tensor) -> Tensor:
        y = new_output()
        step(x, NO_EPILOGUE, y)
        return y

    return convert
