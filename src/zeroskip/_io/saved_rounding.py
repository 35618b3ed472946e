"""How a saved model rounds, apart from the values of its weights, and how a model is made to round so."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats.parameters import packed_weight, why_unpackable
from zeroskip._io.architecture import layers_by_tensor
from zeroskip._model.layers import find_layers
from zeroskip._model.quantized import attach, detach, round_in_parents
from zeroskip._model.rounding import Quantization
from zeroskip._model.shortcuts import Shortcut, attach_shortcuts


class Rounding(NamedTuple):
    layers: Mapping[str, Quantization]
    """By the name of the weight."""
    shortcuts: Sequence[Shortcut]

    def check(self, model: nn.Module) -> None:
        layers = layers_by_tensor(model)
        for name, quantization in self.layers.items():
            if (layer := layers.get(name)) is None or not layer.has_kernels or why_unpackable(layer):
                raise ZeroskipError(f"{name!r} is quantized in the file, and this model cannot round it.")
            outputs, inputs = layer.reshape.shape[0], layer.reshape.shape[1] * layer.groups
            rows, channels = len(quantization.scales), len(quantization.input_scales)
            if (rows, channels) != (outputs, inputs):
                raise ZeroskipError(
                    f"{name!r} has scales for {rows} outputs and {channels} inputs in the file, and the "
                    f"layer has {outputs} and {inputs}."
                )
        modules = dict(model.named_modules(remove_duplicate=False))
        if lacking := [each.path for each in self.shortcuts if each.path not in modules]:
            raise ZeroskipError(f"the file rounds a feature map at {lacking[0]!r}, which the model lacks.")

    def apply(self, model: nn.Module) -> None:
        """It takes the place of the model's own. A packed weight keeps what it holds."""
        for layer in find_layers(model):
            detach(layer)
        layers = layers_by_tensor(model)
        for name, quantization in self.layers.items():
            if packed_weight(layers[name]) is None:
                attach(layers[name], quantization)
        attach_shortcuts(model, self.shortcuts)
        round_in_parents(model)


NO_ROUNDING = Rounding({}, ())
