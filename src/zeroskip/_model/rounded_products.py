"""A quantized layer's product in plain PyTorch. Gradients pass straight through the rounding."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._model.onnx_nodes import Exported, exported_product, is_exporting
from zeroskip._model.rounding import SATURATES, Quantization, dtype_of, on_grid, scale_for

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Of an input, a weight and a bias."""


def straight_through(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """`on_grid`, with the gradient of a clamp."""
    rounded = on_grid(scaled.detach(), dtype)
    if not (scaled.requires_grad or torch.jit.is_tracing()):  # A trace serves either grad mode.
        return rounded
    inside = scaled.clamp(-SATURATES[dtype], SATURATES[dtype])
    return rounded + (inside - inside.detach())


def input_on_grid(
    x: Tensor, input_scales: Tensor, dtype: torch.dtype, is_static: bool, spatial: int
) -> tuple[Tensor, Tensor]:
    """q and t of `round_input`, in float32 and ready to broadcast. `spatial` axes follow the channels."""
    scaled = x.float() / input_scales.view(-1, *[1] * spatial)
    largest = scaled.detach().abs().amax(tuple(range(-1 - spatial, 0)), keepdim=True)
    if is_static:
        return straight_through(scaled, dtype), largest.clamp(max=0) + 1
    sample_scales = scale_for(largest, dtype)
    return straight_through(scaled / sample_scales, dtype), sample_scales


def rounded_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantization: Quantization,
    product: Product = F.linear,
) -> Tensor:
    """`product` in eight bits, with a weight that is [out, in, *taps]."""
    kind, dtype, spatial = x.device.type, dtype_of(quantization.precision), weight.ndim - 2
    is_mixed = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    if not is_mixed and x.dtype != weight.dtype:
        return product(x, weight, bias)  # For PyTorch's own error.
    quantization = quantization if isinstance(quantization, Exported) else quantization.holding(weight)
    if is_exporting():
        return exported_product(x, weight, bias, quantization, product)
    steps = quantization.steps(weight.shape)
    values = straight_through(weight.float() / steps, dtype)
    if quantization.precision == "int8-weights":
        return product(x, (values * steps).to(weight.dtype), bias)
    x = x.to(torch.get_autocast_dtype(kind)) if is_mixed else x
    q, sample_scales = input_on_grid(x, quantization.input_scales, dtype, quantization.is_static, spatial)
    # Values of eight bits are exact in TF32 too, and their sums overflow float16.
    with torch.autocast(kind if is_mixed else "cpu", enabled=False):
        sums = product(q, values, None)
    y = sums * quantization.scales.view(-1, *[1] * spatial) * sample_scales
    return (y if bias is None else y + bias.float().view(-1, *[1] * spatial)).to(x.dtype)
