"""`F.layer_norm` over the last axis, from any layout to a chosen one."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.layer_norm import prepare_layer_norm
from zeroskip._kernels.layout import Layout, merged_stride, strides_for
from zeroskip._ops.conversion import empty_in, to_layout
from zeroskip._ops.library import register
from zeroskip._runtime.launch import Launch
from zeroskip._runtime.memory import tensor_maker
from zeroskip._runtime.subclass import is_traced


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, layout: Layout
) -> Tensor:
    """For parameters of x's dtype and device. It has no backward pass."""
    return (torch.ops.zeroskip.layer_norm if is_traced(x) else _layer_norm)(x, weight, bias, epsilon, layout)


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, layout: Layout
) -> Tensor:
    weight = None if weight is None else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    x_at = x.data_ptr()
    weight_at, bias_at = 0 if weight is None else weight.data_ptr(), 0 if bias is None else bias.data_ptr()
    is_aligned = (x_at | weight_at | bias_at) % 16 == 0
    plan = _plan(x.shape, x.stride(), x.dtype, x.device, epsilon, layout) if is_aligned else None
    if plan is None:
        return to_layout(F.layer_norm(x, x.shape[-1:], weight, bias, epsilon), layout, is_linear=True)
    launch, new_output = plan
    y = new_output()
    launch(x_at, weight_at, bias_at, y.data_ptr())
    return y


@lru_cache(maxsize=512)
def _plan(
    shape: torch.Size,
    given: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    epsilon: float,
    layout: Layout,
) -> tuple[Launch, Callable[[], Tensor]] | None:
    """None where the kernel cannot serve."""
    if merged_stride(shape[:-1], given[:-1]) != 1:
        return None
    wanted = strides_for(shape, layout, is_linear=True)
    pitches = given[-1], wanted[-1]
    launch = prepare_layer_norm(math.prod(shape[:-1]), shape[-1], pitches, epsilon, dtype, device)
    return None if launch is None else (launch, tensor_maker(shape, wanted, dtype, device))


register(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, str layout) -> Tensor",
    _layer_norm,
    lambda x, *rest: empty_in(x, rest[-1], True),
)
