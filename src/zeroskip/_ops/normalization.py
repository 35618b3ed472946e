"""`F.layer_norm` over the last axis, from any layout to a chosen one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.layer_norm import prepare_layer_norm
from zeroskip._kernels.layout import Layout, merged_stride, strides_for
from zeroskip._ops.conversion import to_layout


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, layout: Layout
) -> Tensor:
    """For parameters of x's dtype and device. It has no backward pass."""
    shape, strides = x.shape, strides_for(x.shape, layout, is_linear=True)
    terms = [None if each is None else each.contiguous() for each in (weight, bias)]
    addresses = [0 if each is None else each.data_ptr() for each in (x, *terms)]
    launch = None
    if merged_stride(shape[:-1], x.stride()[:-1]) == 1 and not any(each % 16 for each in addresses):
        pitches = x.stride(-1), strides[-1]
        launch = prepare_layer_norm(math.prod(shape[:-1]), shape[-1], pitches, epsilon, x.dtype, x.device)
    if launch is None:
        return to_layout(F.layer_norm(x, shape[-1:], weight, bias, epsilon), layout, is_linear=True)
    y = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    launch(*addresses, y.data_ptr())
    return y
