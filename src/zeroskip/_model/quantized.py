"""What `quantize` leaves in a model. Its weights stay ordinary parameters, which hold rounded values."""

import torch
from torch import Tensor

from zeroskip._model.layers import Layer
from zeroskip._model.rounding import Quantization, dtype_of, on_grid

_QUANTIZED = "_zeroskip_quantized"

_library = torch.library.Library("zeroskip", "FRAGMENT")


def quantization_of(layer: Layer) -> Quantization | None:
    """Of a layer that is not packed, on its device. A packed weight holds its own."""
    found = vars(layer.module).get(_QUANTIZED, {}).get(layer.attribute)
    if found is None:
        return None
    device = layer.parameter.device
    return Quantization(
        found.precision, found.scales.to(device), found.input_scales.to(device), found.is_static
    )


def attach(layer: Layer, quantization: Quantization) -> None:
    """From now on the layer computes the rounded arithmetic. The weight's values are left as they are."""
    vars(layer.module).setdefault(_QUANTIZED, {})[layer.attribute] = quantization


def detach(layer: Layer) -> None:
    """The layer computes in floating point again."""
    vars(layer.module).get(_QUANTIZED, {}).pop(layer.attribute, None)


def _round_map(x: Tensor, scale_bits: Tensor, key: str) -> Tensor:
    """A feature map on the grid of these channel scales, whose `rounding_key` is `key`.

    The scales are float32 viewed as int32, which `Module.to` does not cast. It is one op, so that a captured
    graph shows where a map that an addition reads may stay in eight bits.
    """
    scales = scale_bits.view(torch.float32)[:, None, None]
    return (on_grid(x.float() / scales, dtype_of(key.split()[0])) * scales).to(x.dtype)  # type: ignore[arg-type]


_library.define("round_map(Tensor x, Tensor scale_bits, str key) -> Tensor")
_library.impl("round_map", _round_map, "CompositeImplicitAutograd")
