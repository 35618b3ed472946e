"""New values for a model's tensors. The model itself is untouched until all of them are ready."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.layers import Layer, live_masks, resolve_masks
from zeroskip._pruning.dataflow import Feeders


@dataclass
class Changes:
    values: dict[int, Tensor] = field(default_factory=dict)
    """By the id of the tensor that each replaces."""
    reorderings: list[tuple[Layer, Feeders, Tensor]] = field(default_factory=list)

    def put(self, tensor: Tensor, value: Tensor, name: str) -> None:
        self.values[id(tensor)] = check_finite(value.to(tensor.device, tensor.dtype), name)

    def put_weight(self, layer: Layer, weight: Tensor) -> None:
        self.put(layer.module.get_parameter("weight"), layer.oriented(weight), layer.name)

    def current(self, tensor: Tensor) -> Tensor:
        return self.values.get(id(tensor), tensor).detach()

    def weight(self, layer: Layer) -> Tensor:
        if not layer.is_plain:
            return layer.weight
        return layer.oriented(self.current(layer.module.get_parameter("weight")))

    def reorder_channels(self) -> None:
        """Moves channels to the places that their masks were chosen for. The model computes the same."""
        for layer, feeders, channels in self.reorderings:
            order = channels.cpu()
            self.put_weight(layer, self.weight(layer)[:, order])
            for feeder in feeders.layers:
                self.put_weight(feeder, self.weight(feeder)[order])
            for vector in feeders.vectors:
                self.values[id(vector)] = self.current(vector)[order]

    def apply(self, model: nn.Module, twin: nn.Module) -> None:
        """Writes into the model's own tensors, so that optimizers and ties keep working.

        `twin` is what the changes were made for: the model, or its copy without live masks.
        """
        for name, tensor in list(itertools.chain(twin.named_parameters(), twin.named_buffers())):
            if id(tensor) in self.values:
                owner, _, attribute = name.rpartition(".")
                module = model.get_submodule(owner)
                if attribute in live_masks(module):
                    resolve_masks(module)
                stored = getattr(module, attribute)
                with torch.inference_mode(stored.is_inference()), torch.no_grad():
                    stored.copy_(self.values[id(tensor)])


def check_finite(values: Tensor, name: str) -> Tensor:
    if not values.isfinite().all():
        raise ZeroskipError(
            f"the calibration data gives NaN or infinity at layer {name!r}. Check that it is scaled as in "
            "training, or prune the model in float32."
        )
    return values
