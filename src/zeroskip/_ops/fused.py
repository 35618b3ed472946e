"""The calls that a rewritten graph makes. Each runs eagerly, and can also be traced by a compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import NO_SCALES, Convolution, Epilogue, Scales
from zeroskip._model.rounding import round_input
from zeroskip._ops.biases import concatenated, stacked_bias
from zeroskip._ops.conversion import to_layout
from zeroskip._ops.dispatch import plan_for
from zeroskip._ops.library import run, run_stacked
from zeroskip._ops.operation import Operation, activate, simplified
from zeroskip._ops.rounding import round_eagerly
from zeroskip._runtime.gpu import gpu_of
from zeroskip._runtime.subclass import is_traced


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


def eight_bit_layer(operation: Operation) -> Callable[..., Tensor]:
    """x has eight bits already. The output's scales may be given as the weight that will read it."""
    dtype = operation.float_dtype

    def layer(x: Tensor, weight: PackedWeight, scale: Any, bias: Any, residual: Any, *scales: Any) -> Tensor:
        if bias is not None and bias.dtype is not dtype:
            bias = bias.float()
        sample, of_residual, of_output = scales
        epilogue = Epilogue(scale, bias, residual, Scales(None, sample, of_residual, _scales_in(of_output)))
        if not is_traced(x):
            return plan_for(operation, x, weight.stored, epilogue, weight.description)(x, epilogue)
        x, epilogue = simplified(operation, x, epilogue)
        return run(operation, x, weight, epilogue)

    return layer


def input_rounding(
    dtype: torch.dtype, is_static: bool, layout: Layout, is_linear: bool, may_fuse: bool
) -> Callable[..., Any]:
    """With `may_fuse`, a norm or an elementwise op makes x, and a compiler can round in the same pass."""
    settings = dtype, is_static, layout, is_linear

    def rounding(x: Tensor, scales: Any) -> tuple[Tensor, Tensor]:
        scales = _scales_in(scales)
        if not is_linear and len(scales) != x.shape[1]:  # `pack` cannot know the groups.
            scales = scales.repeat(x.shape[1] // len(scales))
        if not is_traced(x):
            return round_eagerly(x, scales, *settings)
        gpu = gpu_of(x.device) if may_fuse else None
        if is_linear and layout == "standard" and gpu and (dtype == torch.int8 or gpu.capability >= (8, 9)):
            values, sample = round_input(x, scales, dtype, is_static=is_static, is_linear=True)
            return values.contiguous(), sample
        return torch.ops.zeroskip.round_input(x, scales, *settings)

    return rounding


def nan_flags(sample_scales: Tensor) -> Tensor:
    return sample_scales * 0 + 1


def _scales_in(holder: Any) -> Any:
    return holder.inner_input_scales if hasattr(holder, "inner_names") else holder


def stack_of_layers(operation: Operation, dtype: torch.dtype, heights: Sequence[int]) -> Callable[..., Any]:
    """It gives each layer's share of one output, as a view. With `sample` scales x has eight bits already."""

    def stacked_layers(x: Tensor, weights: Any, biases: Any, sample: Any = None) -> Sequence[Tensor]:
        if sample is None and x.dtype is not dtype:  # Under autocast.
            x = x.to(dtype)
        bias = (concatenated if is_traced(x) else stacked_bias)(biases, heights) if biases else None
        if bias is not None and bias.dtype is not dtype:
            bias = bias.float()
        epilogue = Epilogue(None, bias, None, NO_SCALES if sample is None else Scales(None, sample))
        return run_stacked(operation, x, weights, epilogue).split_with_sizes(heights, -1)

    return stacked_layers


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
