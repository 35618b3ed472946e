"""Puts a model back as it was if accelerating it in place fails, without holding its large weights."""

import gc
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from zeroskip._formats import QuantizedWeight, StoredWeight, in_form, store
from zeroskip._formats.parameters import pack_layer, packed_weight
from zeroskip._model.layers import Layer


class _Released:
    """All of a parameter but its values, which the layer's later weight still has."""

    def __init__(self, layer: Layer, lost: StoredWeight | None) -> None:
        old, packed = layer.parameter, packed_weight(layer)
        self.layer, self._old, self._lost = layer, weakref.ref(old), lost
        self._place, self._grad = (old.shape, old.stride()), old.grad
        self._attributes = dict(vars(old)) if packed is None else {}
        self._packing = None
        if packed is not None:
            own = packed.stored
            rounding = own.quantization if isinstance(own, QuantizedWeight) else None
            self._packing = own.is_sparse, rounding, own.saves_memory, packed.tuning

    def restore(self, later: Tensor) -> None:
        layer = self.layer
        if (old := self._old()) is not None:
            layer.module._parameters[layer.attribute] = old  # type: ignore[assignment]
            return
        new = nn.Parameter(torch.empty_strided(*self._place, dtype=later.dtype, device=later.device))
        new.copy_(later.to_dense()).grad = self._grad
        vars(new).update(self._attributes)
        layer.module._parameters[layer.attribute] = new
        if self._lost is not None:
            lost = self._lost.to(new.device).to_dense()
            layer.weight.copy_(lost.where(lost != 0, layer.weight))
        if self._packing is not None:
            is_sparse, rounding, saves_memory, tuning = self._packing
            stored = in_form(layer.weight, "sparse" if is_sparse else "dense", rounding)
            stored.saves_memory = saves_memory
            pack_layer(layer, stored, tuning)


class Snapshot:
    """Of each module's class and attributes, with the contents of those that are dicts or sets."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._classes = model, {module: type(module) for module in model.modules()}
        self._trains = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        tables = [each for module in self._classes for each in (vars(module), *vars(module).values())]
        self._tables = {id(x): (x, x.copy()) for x in tables if type(x) in (dict, OrderedDict, set)}
        self._released: list[_Released] = []

    def release(self, layer: Layer, stored: StoredWeight | None) -> None:
        """Lets the layer's parameter be freed, once `stored` or the same values take its place."""
        parameters = self._tables[id(layer.module._parameters)][1]
        if parameters.get(layer.attribute) is not layer.parameter:  # A live mask hid more than it holds.
            return
        lost = None
        # Eight bits lose a weight that lies between their steps, as after training through the rounding.
        is_rounded = isinstance(stored, QuantizedWeight) and packed_weight(layer) is None
        if stored is not None and is_rounded and (differs := stored.to_dense() != layer.weight).any():
            lost = store(layer.weight * differs, "unstructured").to("cpu")
        self._released.append(_Released(layer, lost))
        parameters[layer.attribute] = None

    def restore(self, error: BaseException) -> None:
        if (
            self._released
        ):  # The frames that failed hold packed weights, and a lack of memory is a likely cause.
            for each in _with_causes(error):
                traceback.clear_frames(each.__traceback__)
            gc.collect()
        later = [each.layer.parameter for each in self._released]
        for module, kind in self._classes.items():
            module.__class__ = kind
        for table, contents in self._tables.values():
            table.clear()
            table.update(contents)
        while later:
            self._released.pop().restore(later.pop())
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(self._trains[name])


def _with_causes(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__
    return errors


@contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    try:
        yield snapshot
    except BaseException as error:
        snapshot.restore(error)
        raise
