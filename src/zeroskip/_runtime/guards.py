"""Skips Dynamo's guards on a model's modules for as long as none of them has changed.

Those guards take longer than a sparse ResNet-50 at batch 1. The versions of the modules' dicts tell far
sooner that they would pass again.
"""

import re
from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._runtime.subclass import likeness_check

_version = torch._C._dynamo.guards.dict_version

_REGISTRY = r"_(modules|parameters|buffers|(for|back)ward_(pre_)?hooks\w*)"
_MODULE = r"L\['function'\]\.__self__(\._modules\['[^']*'\])*"
_NAMESPACE = re.compile(rf"{_MODULE}\.__dict__")
_WATCHED = re.compile(
    rf"{_MODULE}(\.__dict__|\.{_REGISTRY}|\._(parameters|buffers)\['[^']*'\])?"
    rf"|list\(dict\.keys\({_MODULE}\._modules\)\)\[\d+\]"
)


class _Snapshot:
    """Of the modules' types, attributes, hooks and children, and of their tensors but for the values."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        spaces = list(map(vars, self._modules))
        names = [name for name in set().union(*spaces) if re.fullmatch(_REGISTRY, name)]
        registries = [each[name] for each in spaces for name in names if isinstance(each.get(name), dict)]
        self._dicts = [*spaces, *filter(None, registries)]
        self._empty = [each for each in registries if not each]
        # By their places, so that a tensor that was replaced is not kept alive.
        places = [(each, name) for each in registries for name in each if isinstance(each[name], Tensor)]
        self._owners, self._names = [each for each, _ in places], [name for _, name in places]
        tensors = self._tensors()
        self._subclassed = [i for i, each in enumerate(tensors) if type(each) not in (Tensor, nn.Parameter)]
        has_strides = all(each.layout == torch.strided and not each.is_nested for each in tensors)
        self._are_alike = likeness_check(*tensors) if has_strides else lambda *_: False
        self._versions, self._state = list(map(_version, self._dicts)), self._other_state(tensors)

    def holds(self) -> bool:
        if list(map(_version, self._dicts)) != self._versions or any(self._empty):
            return False
        tensors = self._tensors()
        return self._are_alike(*tensors) and self._other_state(tensors) == self._state

    def _tensors(self) -> list[Tensor]:
        return list(map(getitem, self._owners, self._names))

    def _other_state(self, tensors: list[Tensor]) -> list[Any]:
        subclassed = map(tensors.__getitem__, self._subclassed)
        return [*map(type, self._modules), *map(_version, map(vars, subclassed))]


class Watch:
    """Belongs to one model."""

    def __init__(self) -> None:
        self._known: tuple[_Snapshot, object] | None = None
        self._misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def token(self, model: nn.Module) -> object | None:
        """The same object for as long as the model is unchanged, or None."""
        if (known := self._known) is not None and known[0].holds():
            self._misses = 0
            return known[1]
        self._misses += 1
        # A model that changes in every call must not pay for a snapshot in each.
        self._known = known = (_Snapshot(model), object()) if self._misses.bit_count() == 1 else None
        return known and known[1]


def shorten(guards: Any) -> None:
    """In place, for a new trace of a function that has the locals `function` and `watch`."""
    full, passed = guards.root, list[object]([None])

    def passes(frame: dict[str, Any]) -> bool:
        token = frame["watch"] and frame["watch"].token(frame["function"].__self__)
        if token is not None and token is passed[0]:
            return True
        passed[0] = None
        if verdict := full.check(frame):
            passed[0] = token
        return verdict

    needed = set(_unwatched(full))
    guards.root = full.clone_manager(lambda each: each.get_source() in needed)
    guards.root.add_lambda_guard(passes, ["the modules are as they were"], None)


def _unwatched(manager: Any, is_attribute: bool = False) -> Iterator[str]:
    """The sources of the values that a snapshot does not vouch for, and of all on the way to them."""
    source, is_compared = manager.get_source(), manager.has_object_aliasing_guard()
    is_constant = is_attribute and manager.is_guarded_value_immutable()
    children = manager.get_child_managers()
    if hasattr(manager, "get_key_value_managers"):
        children += [each for pair in manager.get_key_value_managers().values() for each in pair if each]
    are_attributes = is_constant or bool(_NAMESPACE.fullmatch(source))
    below = [found for child in children for found in _unwatched(child, are_attributes)]
    if below or is_compared or not (is_constant or _WATCHED.fullmatch(source)):
        yield source
        yield from below
