"""Changes a tensor's layout, several times faster on a GPU than `Tensor.contiguous`."""

from functools import lru_cache

import torch
from torch import Tensor

from zeroskip._kernels.finish import prepare_finish
from zeroskip._kernels.layout import Layout, strides_for
from zeroskip._kernels.problem import Problem
from zeroskip._ops.operation import has_flat_tokens, strided

_prepare_finish = lru_cache(maxsize=512)(prepare_finish)


def to_layout(x: Tensor, layout: Layout, *, is_linear: bool) -> Tensor:
    """`x` with exactly the strides of `layout`: a view if its memory is in that order already."""
    shape, strides = x.shape, strides_for(x.shape, layout, is_linear=is_linear)
    if x.stride() == strides:
        return x
    if all(size == 1 or old == new for size, old, new in zip(shape, x.stride(), strides, strict=True)):
        return x.as_strided(shape, strides)
    y = x.new_empty_strided(shape, strides)
    needs_autograd = x.requires_grad and torch.is_grad_enabled()
    if needs_autograd or x.numel() == 0 or (is_linear and not has_flat_tokens(x)):
        return y.copy_(x)
    source = strided(shape, x.stride(), is_linear=is_linear, address=x.data_ptr())
    problem = Problem(source, strided(shape, strides, is_linear=is_linear), x.dtype, x.device)
    _prepare_finish(problem)(x, None, None, None, y)
    return y
