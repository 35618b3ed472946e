"""How a model differs from the one that its library builds: replaced layers, and changed numbers."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations as _class_of

from zeroskip._errors import ZeroskipError
from zeroskip._io.libraries.arguments import check_plain, is_numeric, refused, with_tuples
from zeroskip._io.libraries.settings import HOOKS, differing_settings, foreign_code, tensor_shapes

_LAYERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.Identity, nn.Flatten),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm),
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
        *(nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax, nn.Dropout, nn.Dropout2d),
        *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    )
}


def find_changes(model: nn.Module, rebuilt: nn.Module) -> dict[str, dict[str, Any]]:
    """What `apply_changes` needs to turn `rebuilt` into `model`. Raises where a file could not say it."""
    replaced: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    twins: dict[nn.Module, nn.Module] = {}

    def visit(path: str, ours: Any, theirs: Any) -> None:
        if ours is None and theirs is None:
            return
        where = f"its module {path!r}" if path else "it"
        if ours is not None and (code := foreign_code(ours)):
            raise ZeroskipError(f"{where} has {code}")
        cause = _other_structure(ours, theirs)
        if not cause and tensor_shapes(ours) and twins.setdefault(theirs, ours) is not ours:
            cause = "is shared with another in the library's model"
        if not cause:
            differing = differing_settings(ours, theirs)
            fixed = [name for name, pair in differing.items() if not is_numeric(pair)]
            if not fixed:
                if differing:
                    settings[path] = {name: pair[0] for name, pair in differing.items()}
                for name in _children(ours) | _children(theirs):
                    visit(f"{path}.{name}".lstrip("."), ours._modules.get(name), theirs._modules.get(name))
                return
            if HOOKS in fixed:
                raise ZeroskipError(f"{where} has a forward hook")
            cause = f"has another {fixed[0]} than the library gives it"
        if not (path and _is_describable(ours)):
            raise ZeroskipError(f"{where} {cause}")
        replaced[path] = _describe(ours)

    visit("", model, rebuilt)
    return {"replaced": replaced, "settings": settings}


def apply_changes(model: nn.Module, changes: Mapping[str, Any]) -> None:
    for path, description in changes.get("replaced", {}).items():
        parent, _, name = path.rpartition(".")
        holder = model.get_submodule(parent)
        if name not in holder._modules and vars(holder).get(name, holder) is not None:
            raise refused("replaced", path)
        setattr(holder, name, _make(description))
    for path, settings in changes.get("settings", {}).items():
        own = vars(model.get_submodule(path))
        for name, value in settings.items():
            if name not in own or not is_numeric([own[name], value]):
                raise refused(name, value)
            own[name] = value if isinstance(own[name], list) else with_tuples(value)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def _other_structure(ours: Any, theirs: Any) -> str | None:
    if ours is None or theirs is None or _class_of(ours) is not _class_of(theirs):
        return f"is a {type(ours).__name__} where the library has a {type(theirs).__name__}"
    if tensor_shapes(ours) != tensor_shapes(theirs):
        return "has other tensors than the library gives it"
    # A module may give way to None, or take its place, as an auxiliary head does.
    names = [
        [name for name in one._modules if name in other._modules or vars(other).get(name, one) is not None]
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    is_ordered = isinstance(ours, nn.Sequential | nn.ModuleDict)
    if names[0] != names[1] if is_ordered else set(names[0]) != set(names[1]):
        return "holds other modules than the library gives it"
    return None


def _is_describable(module: nn.Module | None) -> bool:
    if type(module) is nn.Sequential:
        return all(map(_is_describable, module._modules.values()))
    return module is None or type(module) in _LAYERS.values()


def _describe(module: Any) -> dict[str, Any] | None:
    if module is None:
        return None
    if type(module) is nn.Sequential:
        return {"class": "Sequential", "modules": {name: _describe(x) for name, x in module._modules.items()}}
    names = _argument_names(type(module))
    arguments = {name: vars(module)[name] for name in names if name in vars(module)}
    if "bias" in names and getattr(module, "affine", True):
        arguments["bias"] = module.bias is not None
    return {"class": type(module).__name__, "arguments": arguments}


def _make(description: Any) -> nn.Module | None:
    if description is None:
        return None
    if description["class"] == "Sequential":
        modules: Any = OrderedDict((name, _make(each)) for name, each in description["modules"].items())
        return nn.Sequential(modules)
    if (kind := _LAYERS.get(description["class"])) is None:
        raise refused("class", description["class"])
    check_plain(description["arguments"], _argument_names(kind))
    return kind(**{name: with_tuples(value) for name, value in description["arguments"].items()})


def _argument_names(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind).parameters if name not in ("device", "dtype")]
