"""New values for a model's tensors. The model itself is untouched until all of them are ready."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.layers import Layer
from zeroskip._model.offload import offloaded_tensors
from zeroskip._model.tensors import current_tensor, write_tensor
from zeroskip._pruning.dataflow import Feeders
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.stepping import changed


@dataclass
class Changes:
    values: dict[int, Tensor] = field(default_factory=dict)
    """By the id of the tensor that each replaces."""
    reorderings: list[tuple[Layer, Feeders, Tensor]] = field(default_factory=list)

    def put(self, tensor: Tensor, value: Tensor, name: str) -> None:
        self.values[id(tensor)] = check_finite(value.to(tensor.device, tensor.dtype), name)

    def put_weight(self, layer: Layer, weight: Tensor) -> None:
        self.put(layer.parameter, layer.reshape.to_module(weight), layer.name)

    def current(self, tensor: Tensor) -> Tensor:
        return self.values.get(id(tensor), tensor).detach()

    def weight(self, layer: Layer) -> Tensor:
        return layer.reshape.to_weight(self.current(layer.parameter)) if layer.is_plain else layer.weight

    def reorder_channels(self) -> None:
        """Moves channels to the places that their masks were chosen for. The model computes the same."""
        for layer, feeders, channels in self.reorderings:
            order = channels.cpu()
            self.put_weight(layer, self.weight(layer)[:, order])
            for feeder in feeders.layers:
                self.put_weight(feeder, self.weight(feeder)[order])
            for vector in feeders.vectors:
                self.values[id(vector)] = self.current(vector)[order]

    def join_parts(self, stage: Stage) -> None:
        """Ends the fit: afterwards the changes are to whole tensors."""
        for key, slices in stage.slices.items():
            if (value := changed(stage, stage.tensors[key], self.values)) is not stage.tensors[key]:
                self.values[key] = value
            for each in slices:
                self.values.pop(id(each), None)


def apply_changes(values: dict[int, Tensor], twin: nn.Module, model: nn.Module) -> None:
    """All or none, and `values` is used up. `twin` is the model, or its copy with plain tensors."""
    offloaded, names = offloaded_tensors(model), defaultdict(list)
    for listing in (twin.named_parameters, twin.named_buffers):
        for name, tensor in listing(remove_duplicate=False):
            names[id(tensor)].append(name)
    with ExitStack() as undo:
        for key in list(values):
            value = values.pop(key)
            for name in names[key]:
                if place := offloaded.get(name):
                    undo.callback(setattr, place.hook, "weights_map", place.hook.weights_map)
                    place.write(value)
                    continue
                path, _, attribute = name.rpartition(".")
                module = model.get_submodule(path)
                undo.callback(write_tensor, module, attribute, current_tensor(module, attribute).clone())
                write_tensor(module, attribute, value)
        undo.pop_all()


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A model may advance its buffers as it runs, also in eval mode."""
    kept = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if buffer.layout == torch.strided]
    try:
        yield
    finally:
        for buffer, value in kept:
            if not (buffer.is_meta or torch.equal(buffer, value)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.detach().copy_(value)


def check_finite(values: Tensor, name: str) -> Tensor:
    if not values.isfinite().all():
        raise ZeroskipError(
            f"the calibration data gives NaN or infinity at layer {name!r}. Check that it is scaled as in "
            "training, or convert the model to float32 first."
        )
    return values
