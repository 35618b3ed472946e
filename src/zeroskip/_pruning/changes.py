"""New values for a model's tensors. The model gets all of them, or none."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.layers import Layer
from zeroskip._model.offload import offloaded_tensors
from zeroskip._model.tensors import current_tensor, live_masks, normed_tensors, write_tensor
from zeroskip._pruning.dataflow import Feeders
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.stepping import changed


@dataclass
class Changes:
    values: dict[int, Tensor] = field(default_factory=dict)
    """On the host, by the id of the tensor that each replaces."""
    writer: "Writer | None" = None
    """Where nothing reads the old values again, it takes the new ones at once, so that none are held."""
    reorderings: list[tuple[Layer, Feeders, Tensor]] = field(default_factory=list)

    def put(self, tensor: Tensor, value: Tensor, name: str) -> None:
        value = check_finite(value.to(tensor.dtype), name)
        if self.writer is None or not self.writer.write_now(tensor, value):
            self.values[id(tensor)] = value.cpu()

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
                self.values[id(vector)] = self.current(vector)[order].cpu()

    def join_parts(self, stage: Stage) -> None:
        """Ends the fit: afterwards the changes are to whole tensors."""
        for key, slices in stage.slices.items():
            if (value := changed(stage, stage.tensors[key], self.values)) is not stage.tensors[key]:
                self.values[key] = value.cpu()
            for each in slices:
                self.values.pop(id(each), None)


class Writer:
    """Changes a model, and undoes it all if its `with` block fails. The old values wait on the host."""

    def __init__(self, model: nn.Module):
        self._undo = ExitStack()
        self._model, self._offloaded, self._names = model, offloaded_tensors(model), _names_by_id(model)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._undo.pop_all()
        self._undo.close()

    def write_now(self, tensor: Tensor, value: Tensor) -> bool:
        """Only where the tensor is a plain, untied parameter of the model, which its twin sees change."""
        names = self._names.get(id(tensor), [])
        if len(names) != 1 or names[0] in self._offloaded:
            return False
        if live_masks(module := self._owner(names[0])[0]) or normed_tensors(module):
            return False
        self._write(names[0], value)
        return True

    def write_all(self, values: dict[int, Tensor], twin: nn.Module) -> None:
        """`values` is used up. `twin` is the model, or its copy with plain tensors."""
        names = _names_by_id(twin)
        for key in list(values):
            value = values.pop(key)
            for name in names[key]:
                self._write(name, value)

    def _write(self, name: str, value: Tensor) -> None:
        if place := self._offloaded.get(name):
            self._undo.callback(setattr, place.hook, "weights_map", place.hook.weights_map)
            place.write(value)
        else:
            owner = self._owner(name)
            self._undo.callback(write_tensor, *owner, _host_copy(current_tensor(*owner)))
            write_tensor(*owner, value)

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._model.get_submodule(path), attribute


def _host_copy(tensor: Tensor) -> Tensor:
    """By way of pinned memory: the driver would fault the fresh pages in on one thread."""
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.to("cpu", copy=True)


def _names_by_id(model: nn.Module) -> dict[int, list[str]]:
    names = defaultdict(list)
    for listing in (model.named_parameters, model.named_buffers):
        for name, tensor in listing(remove_duplicate=False):
            names[id(tensor)].append(name)
    return names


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
