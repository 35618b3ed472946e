"""What a file says of a model's structure, so that it is never loaded into another."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from zeroskip._model.layers import Layer, find_layers, layer_kind

OURS = "_zeroskip_"
"""Starts the names of what zeroskip adds to a module, such as the scales that a file keeps apart."""


class Slot(NamedTuple):
    """A place in a module that holds a tensor."""

    module: nn.Module
    attribute: str
    role: str
    """"parameter", "buffer" or "non_persistent"."""

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def tensor_slots(model: nn.Module) -> dict[str, Slot]:
    """Under every name: a shared module or tensor is listed once for each."""
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not name.startswith(OURS):
                slots[f"{prefix}.{name}" if prefix else name] = Slot(module, name, _role(module, name))
    return slots


def layers_by_tensor(model: nn.Module) -> dict[str, Layer]:
    """By every name that the weight has in `tensor_slots`."""
    layers = {(layer.module, layer.attribute): layer for layer in find_layers(model)}
    return {name: layers[slot[:2]] for name, slot in tensor_slots(model).items() if slot[:2] in layers}


def _role(module: nn.Module, name: str) -> str:
    if name in module._parameters:
        return "parameter"
    return "non_persistent" if name in module._non_persistent_buffers_set else "buffer"


def describe_layers(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {name: _describe(module) for name, module in model.named_modules() if layer_kind(module)}


def _describe(layer: nn.Module) -> dict[str, Any]:
    description: dict[str, Any] = {"class": type(layer).__name__.removeprefix("Parametrized")}
    if isinstance(layer, nn.modules.conv._ConvNd):
        for name in ("stride", "padding", "dilation", "groups", "padding_mode"):
            value = getattr(layer, name)
            description[name] = [int(each) for each in value] if isinstance(value, tuple | list) else value
    return description
