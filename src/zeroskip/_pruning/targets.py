"""Which layers of a model are pruned or rounded, and why the others stay as they are."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import check_weight
from zeroskip._model.layers import (
    Layer,
    check_model,
    find_layers,
    leading_embedding,
    memory_key,
    tied_weights,
)
from zeroskip._model.tensors import is_writable
from zeroskip._pruning.masks import Target, check_sparsity, parse_target

Names = str | Iterable[str]
Sparsity = float | Mapping[str, float] | None

_PEFT_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")
_STANDARDISES = "it standardises its weight"
STEM, LAST_LAYER = "a stem", "last layer"
_STEM_CHANNELS = 4
_NARROWEST_GROUP = 16


@dataclass
class Selection:
    """Every layer of a model is either in `chosen` or has a reason in `left_dense`."""

    layers: list[Layer]
    chosen: list[Layer]
    left_dense: dict[str, str]
    sparsities: dict[str, float]
    """By layer name, where the sparsity was given as a dict."""
    excluded: set[str]
    """The names of all the modules inside those that `exclude` names."""

    def in_parts(self, parts: list[Layer]) -> "Selection":
        """The same for `parts`, which have the names of their layers."""
        return replace(self, layers=parts, chosen=[x for x in parts if x.name not in self.left_dense])

    def targets(self, pattern: str, sparsity: Sparsity) -> dict[Layer, Target]:
        if isinstance(sparsity, Mapping):
            return {layer: parse_target(pattern, self.sparsities[layer.name]) for layer in self.chosen}
        return dict.fromkeys(self.chosen, parse_target(pattern, sparsity))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel or torch.compile."""
    check_model(model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def reusable(names: Names) -> Names:
    """Layers are selected more than once, and a generator would be used up."""
    return list(names) if isinstance(names, Iterator) else names


def select_layers(
    model: nn.Module, sparsity: Sparsity, exclude: Names, include: Names, call_order: Sequence[str] = ()
) -> Selection:
    """Applies the user's names and the defaults. `call_order`, where known, says what is first and last."""
    layers = _some_layers(model, "prune")
    return _select(
        model, layers, sparsity, exclude, include, _dense_by_default(model, layers, call_order), {}
    )


def select_rounded_layers(
    model: nn.Module, exclude: Names, include: Names, call_order: Sequence[str] = ()
) -> Selection:
    """The same for `quantize`. A model with nothing else to round has its stem and its head rounded."""
    layers = _some_layers(model, "quantize")
    barred = {x.name: "no eight-bit kernel runs this kind of layer" for x in layers if not x.has_kernels}
    barred |= {x.name: "its weight is computed on every call" for x in layers if not x.is_plain}
    barred |= {x.name: _STANDARDISES for x in layers if _standardises(x)}
    defaults = _dense_by_default(model, layers, call_order, spares_first=False)
    for layer in layers:
        if layer.is_conv and layer.groups > 1 and layer.reshape.shape[0] < _NARROWEST_GROUP * layer.groups:
            defaults.setdefault(layer.name, "its groups are narrow")
        elif layer.is_conv and layer.reshape.shape[1] * layer.groups <= _STEM_CHANNELS:
            defaults.setdefault(layer.name, STEM)
    selection = _select(model, layers, None, exclude, include, defaults, barred)
    if selection.chosen or selection.excluded:
        return selection
    defaults = {name: why for name, why in defaults.items() if why not in (STEM, LAST_LAYER)}
    return _select(model, layers, None, exclude, include, defaults, barred)


def _some_layers(model: nn.Module, verb: str) -> list[Layer]:
    if not (layers := find_layers(model)):
        raise ZeroskipError(
            f"{type(model).__name__} has no layer to {verb}, such as a Linear or a convolution."
        )
    return layers


def _select(
    model: nn.Module,
    layers: list[Layer],
    sparsity: Sparsity,
    exclude: Names,
    include: Names,
    defaults: Mapping[str, str],
    barred: Mapping[str, str],
) -> Selection:
    """`include` overrides the reasons in `defaults`, but not those in `barred`."""
    excluded = _matching(model, layers, exclude, "exclude")
    modules = dict(model.named_modules())
    untouched = {memory_key(x) for name in excluded & modules.keys() for x in modules[name].parameters(False)}
    included = _matching(model, layers, include, "include")
    sparsities = _by_layer(model, layers, sparsity) if isinstance(sparsity, Mapping) else {}
    left_dense = {}
    for layer in layers:
        name = layer.name
        asked_for = name in included or (isinstance(sparsity, Mapping) and name in sparsity)
        if name in excluded:
            left_dense[name] = "excluded"
        elif memory_key(layer.parameter) in untouched:
            left_dense[name] = "tied to an excluded module"
        elif not is_writable(layer.module, layer.attribute):
            left_dense[name] = "its weight is computed on every call"
        elif name in barred:
            left_dense[name] = barred[name]
        elif isinstance(sparsity, Mapping) and not sparsities.get(name):
            left_dense[name] = "given no sparsity"
        elif name in defaults and not asked_for:
            left_dense[name] = defaults[name]
        else:
            _check_values(layer)
    chosen = [layer for layer in layers if layer.name not in left_dense]
    return Selection(layers, chosen, left_dense, sparsities, excluded)


def _dense_by_default(
    model: nn.Module, layers: list[Layer], call_order: Sequence[str], spares_first: bool = True
) -> dict[str, str]:
    reasons = {layer.name: "depthwise" for layer in layers if layer.is_depthwise}
    reasons |= {x.name: _STANDARDISES for x in layers if _standardises(x)}
    adapters = _lora_matrices(model, layers)
    by_name = {layer.name: layer for layer in layers if layer.name not in adapters}
    order = [by_name[name] for name in call_order or by_name if name in by_name]
    if len(by_name) > 1 and order:
        if order[-1].kind not in ("recurrent", "experts"):
            # peft keeps the original beside each copy of a head that it trains.
            head = _PEFT_COPY.sub("", order[-1].name)
            reasons |= {name: LAST_LAYER for name in by_name if _PEFT_COPY.sub("", name) == head}
        is_first = order[0].is_conv or leading_embedding(model) is None
        if spares_first and is_first and order[0].kind != "experts":
            reasons[order[0].name] = "first layer"
    reasons |= dict.fromkeys(adapters, "a LoRA matrix")
    return reasons | {name: f"tied to {other}" for name, other in tied_weights(model).items()}


def _standardises(layer: Layer) -> bool:
    """timm's StdConv2d subtracts each filter's mean before use, which fills the zeros in again."""
    return "StdConv" in type(layer.module).__name__


def _lora_matrices(model: nn.Module, layers: list[Layer]) -> set[str]:
    """By peft's names, or as a pair that narrows and widens again where a name or a class says LoRA."""
    found = {layer.name for layer in layers if re.search(r"(^|\.)lora_[AB](\.|$)", layer.name)}
    siblings = defaultdict(list)
    for layer in layers:
        parent, _, own = layer.name.rpartition(".")
        if (
            "lora"
            in f"{parent.rpartition('.')[2]}.{own}.{type(model.get_submodule(parent)).__name__}".lower()
        ):
            siblings[parent].append(layer)
    for group in siblings.values():
        for down, up in itertools.permutations(group, 2):
            (rank, inputs, *_), (outputs, inner, *_) = down.reshape.shape, up.reshape.shape
            if rank == inner < min(inputs, outputs):
                found |= {down.name, up.name}
    return found


def _check_values(layer: Layer) -> None:
    try:
        check_weight(layer.weight)
    except (ZeroskipError, RuntimeError, ValueError) as error:
        raise ZeroskipError(f"layer {layer.name!r}: {error}") from None
    if not layer.weight.isfinite().all():
        raise ZeroskipError(f"layer {layer.name!r} holds NaN or infinity. Load a sound checkpoint.")


def _by_layer(model: nn.Module, layers: list[Layer], sparsity: Mapping[str, float]) -> dict[str, float]:
    """A layer's own name beats a wildcard or a parent's name. Among those, the later entry wins."""
    shares = {}
    for key, value in sparsity.items():
        try:
            share = check_sparsity(value)
        except ZeroskipError as error:
            raise ZeroskipError(f"sparsity[{key!r}]: {error}") from None
        shares.update(dict.fromkeys(_matching(model, layers, [key], "sparsity"), share))
    return shares | {layer.name: float(sparsity[layer.name]) for layer in layers if layer.name in sparsity}


def _matching(model: nn.Module, layers: list[Layer], names: Names, argument: str) -> set[str]:
    """The layers and modules that are named, or lie inside a named module. Names may hold shell wildcards."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = set()
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str):
            raise ZeroskipError(f"{argument} holds a {type(name).__name__}. It takes the names of modules.")
        named = {
            key for key in (*modules, *(x.name for x in layers)) if key == name or fnmatchcase(key, name)
        }
        if not named:
            close = difflib.get_close_matches(name, [layer.name for layer in layers], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Use a name from model.named_modules()."
            raise ZeroskipError(f"{argument} names {name!r}, which matches nothing in the model. {hint}")
        inside = {part for key in named & modules.keys() for part in modules[key].modules()}
        found |= named | {key for key, module in modules.items() if module in inside}
        found |= {layer.name for layer in layers if layer.module in inside}
    return found
