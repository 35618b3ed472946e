"""How one call of a packed layer runs: its kernel for each size of input, and what is fused into it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from zeroskip._errors import ZeroskipError
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._nn.affine import Affine, activate
from zeroskip._nn.forms import Form
from zeroskip._nn.siblings import SharedProduct
from zeroskip._ops.compiled import is_traced, run_adapting
from zeroskip._ops.dispatch import run_eagerly
from zeroskip._ops.operation import Operation, output_shape

_PLAIN_PRODUCT = Operation(layout="standard", kernel="dense")


class Choice(NamedTuple):
    form: Form
    kernel: str | None = None
    up_to: float = math.inf
    """The most elements of input that it is meant for."""


def convolution_of(layer: nn.Module) -> Convolution | None:
    """The layer's geometry, less any padding that `padded` adds."""
    if not isinstance(layer, nn.Conv2d):
        return None
    conv: Any = layer
    left, _, top, _ = (0, 0, 0, 0) if pads_apart(conv) else conv._reversed_padding_repeated_twice
    padding = (top, left) if isinstance(conv.padding, str) or pads_apart(conv) else _pair(conv.padding)
    return Convolution(_pair(conv.stride), padding, _pair(conv.dilation), conv.groups)


def pads_apart(layer: nn.Module) -> bool:
    """Whether its padding is more than the kernels can do: not zeros, or not the same on both sides."""
    if not isinstance(layer, nn.Conv2d):
        return False
    left, right, top, bottom = (
        layer._reversed_padding_repeated_twice[:2] + layer._reversed_padding_repeated_twice[-2:]
    )
    return layer.padding_mode != "zeros" or (left, top) != (right, bottom)


def padded(conv: Any, x: Tensor) -> Tensor:
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    return F.pad(x, conv._reversed_padding_repeated_twice, mode)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (int(value[0]), int(value[-1]))


class Route:
    """It is given its layer on each call, so that a layer can hold a route without a reference cycle."""

    def __init__(
        self,
        layer: nn.Module,
        choices: Sequence[Choice],
        layout: Layout | None = None,
        affine: Affine | None = None,
        activation: str | None = None,
        pool: Pool | None = None,
    ) -> None:
        convolution = convolution_of(layer)
        self.options = [
            (choice.form, Operation(convolution, activation, pool, layout, choice.kernel))
            for choice in choices
        ]
        self.limits = [int(choice.up_to) for choice in choices[:-1]]
        self.affine = affine
        self.pads_apart = pads_apart(layer)

    def run(self, layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        form, operation = self._option_for(x) if self.limits else self.options[0]
        is_shared = layer._shared_product is not None and self.affine is None and residual is None
        if is_shared and (share := _share_of(x, *layer._shared_product)) is not None:
            return activate(share, operation.activation)
        weight = layer._forms[form]
        if form == "dense" and operation == _PLAIN_PRODUCT and self.affine is None and residual is None:
            return F.linear(x, weight.to_matrix(), layer.bias)  # Nothing costs the host less.
        if self.affine is not None:
            scale, bias = self.affine.on(x.device)
        else:
            scale, is_plain = None, "bias" in layer._parameters
            bias = layer._parameters["bias"] if is_plain else layer.bias  # An attribute costs the host more.
        if self.pads_apart:
            x = padded(layer, x)
        return _run(operation, x, weight, scale, bias, residual)

    def _option_for(self, x: Tensor) -> tuple[Form, Operation]:
        for index, limit in enumerate(self.limits):
            if x.numel() <= limit:
                return self.options[index]
        return self.options[-1]


def _share_of(x: Tensor, shared: SharedProduct, place: int) -> Tensor | None:
    """The first layer computes every layer's output. None if this call has to compute its own."""
    weight = shared.stacked
    if weight is None or x.numel() != weight.shape[1]:
        return None
    if place == 0:
        shares = _run(shared.operation, x, weight, None, None, None).unsafe_split_with_sizes(
            shared.heights, -1
        )
    else:
        shares = shared.take(x, place)
    shared.hand_on(x, place, shares)
    return None if shares is None else shares[place]


def _run(operation: Operation, x: Tensor, weight: Any, scale: Any, bias: Any, residual: Any) -> Tensor:
    if not (is_traced(x) or _is_any_autocast_enabled()):
        try:
            return run_eagerly(operation, x, weight, scale, bias, residual)
        except ZeroskipError:
            pass  # Either an unusual call, or a bad one that will raise again.
    return run_like_torch(operation, x, weight, scale, bias, residual)


def run_like_torch(
    operation: Operation, x: Tensor, weight: Any, scale: Tensor | None, bias: Tensor | None, residual: Any
) -> Tensor:
    """Takes all that the dense modules would: autocast, a lone image, and a residual that broadcasts."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device_type))
        bias = bias if bias is None or bias.dtype == x.dtype else bias.float()
    elif x.dtype != weight.dtype:
        raise ZeroskipError(
            f"the input has dtype {x.dtype} and the layer {weight.dtype}. Cast one with .to()."
        )
    if x.ndim == 3 and operation.convolution is not None:
        return run_like_torch(operation, x[None], weight, scale, bias, residual)[0]
    bare = Operation(operation.convolution, None, None, operation.layout, operation.kernel)
    if residual is None or (
        isinstance(residual, Tensor)
        and residual.dtype == x.dtype
        and tuple(residual.shape) == output_shape(bare, x, weight.shape)
    ):
        return run_adapting(operation, x, weight, scale, bias, residual)
    y = activate(run_adapting(bare, x, weight, scale, bias) + residual, operation.activation)
    return y if operation.pool is None else F.max_pool2d(y, *operation.pool)
