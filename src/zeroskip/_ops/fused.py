"""The calls that a rewritten graph makes. Each runs eagerly, and can also be traced by a compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._kernels.problem import Convolution, Epilogue
from zeroskip._ops.conversion import to_layout
from zeroskip._ops.dispatch import plan_for
from zeroskip._ops.library import run, run_stacked
from zeroskip._ops.operation import Operation, activate, simplified
from zeroskip._runtime.subclass import is_traced

_STACK = Operation(layout="standard", casts_weight=True)


def fused_layer(operation: Operation, dtype: torch.dtype, is_library: bool) -> Callable[..., Tensor]:
    """With `is_library` the product is PyTorch's own, and a compiler can fuse the epilogue with more."""

    def layer(x: Tensor, weight: PackedWeight, scale: Any, bias: Any, residual: Any) -> Tensor:
        if x.dtype is not dtype:  # Under autocast.
            x = x.to(dtype)
        if bias is not None and bias.dtype is not dtype:
            bias = bias.float()
        epilogue = Epilogue(scale, bias, residual)
        if not is_traced(x):
            return plan_for(operation, x, weight.stored, epilogue, weight.description)(x, epilogue)
        if is_library:
            return _in_torch(operation, x, weight, epilogue)
        x, epilogue = simplified(operation, x, epilogue)
        return run(operation, x, weight, epilogue)

    return layer


def stacked_layers(x: Tensor, weights: Sequence[PackedWeight], dtype: torch.dtype) -> Sequence[Tensor]:
    """For a single token: only then is each layer's share of the output contiguous."""
    return run_stacked(_STACK, x.to(dtype), weights).split([each.stored.shape[0] for each in weights], -1)


def _in_torch(operation: Operation, x: Tensor, weight: Any, epilogue: Epilogue) -> Tensor:
    (scale, bias, residual, _), (rows, channels, *taps) = epilogue, weight.stored.shape
    matrix, per_channel = weight.inner_values.to(x.dtype), (-1, *[1] * len(taps))
    with torch.autocast(x.device.type, enabled=False):
        if operation.convolution is None:
            y = F.linear(x, matrix)
        elif x.is_cpu and x.stride(1) == 1 and (taps, operation.convolution) == ([1, 1], Convolution()):
            # On one thread PyTorch's conv2d would take its slowest path.
            y = F.linear(x.permute(0, 2, 3, 1), matrix).permute(0, 3, 1, 2)
        else:
            y = F.conv2d(
                x, matrix.view(rows, *taps, channels).permute(0, 3, 1, 2), None, *operation.convolution
            )
    y = y if scale is None else y * scale.view(per_channel)
    y = y if bias is None else y + bias.view(per_channel)
    y = activate(y if residual is None else y + residual, operation.activation).to(x.dtype)
    y = y if operation.pool is None else F.max_pool2d(y, *operation.pool)
    return to_layout(y, operation.layout or "standard", is_linear=operation.is_linear)
