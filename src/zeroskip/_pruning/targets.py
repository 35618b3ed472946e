"""Which layers of a model are pruned, to what, and why the others stay dense."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import check_weight
from zeroskip._model.layers import (
    Layer,
    check_model,
    find_layers,
    leading_embedding,
    live_masks,
    tied_weights,
)
from zeroskip._pruning.masks import Target, check_sparsity, parse_target

Names = str | Iterable[str]
Sparsity = float | Mapping[str, float] | None


@dataclass
class Selection:
    """Every layer of a model is either in `chosen` or has a reason in `left_dense`."""

    layers: list[Layer]
    chosen: list[Layer]
    left_dense: dict[str, str]
    sparsities: dict[str, float]
    """By layer name, where the sparsity was given as a dict."""

    def targets(self, pattern: str, sparsity: Sparsity) -> dict[Layer, Target]:
        if isinstance(sparsity, Mapping):
            return {layer: parse_target(pattern, self.sparsities[layer.name]) for layer in self.chosen}
        return dict.fromkeys(self.chosen, parse_target(pattern, sparsity))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel or torch.compile."""
    check_model(model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def select_layers(
    model: nn.Module, sparsity: Sparsity, exclude: Names, include: Names, call_order: Sequence[str] = ()
) -> Selection:
    """Applies the user's names and the defaults. `call_order`, where known, says what is first and last."""
    layers = find_layers(model)
    if not layers:
        raise ZeroskipError(
            f"{type(model).__name__} has no Linear or Conv2d layer to prune. If it is accelerated, "
            "turn it back with zs.to_dense first."
        )
    excluded = _matching(model, layers, exclude, "exclude")
    included = _matching(model, layers, include, "include")
    sparsities = _by_layer(model, layers, sparsity) if isinstance(sparsity, Mapping) else {}
    defaults = _dense_by_default(model, layers, call_order)
    left_dense = {}
    for layer in layers:
        name = layer.name
        asked_for = name in included or (isinstance(sparsity, Mapping) and name in sparsity)
        if name in excluded:
            left_dense[name] = "excluded"
        elif not layer.is_plain and "weight" not in live_masks(layer.module):
            left_dense[name] = "its weight is computed on every call"
        elif isinstance(sparsity, Mapping) and not sparsities.get(name):
            left_dense[name] = "given no sparsity"
        elif name in defaults and not asked_for:
            left_dense[name] = defaults[name]
        else:
            _check_values(layer)
    chosen = [layer for layer in layers if layer.name not in left_dense]
    return Selection(layers, chosen, left_dense, sparsities)


def _dense_by_default(model: nn.Module, layers: list[Layer], call_order: Sequence[str]) -> dict[str, str]:
    reasons = {layer.name: "depthwise" for layer in layers if layer.is_depthwise}
    # timm's StdConv2d subtracts each filter's mean before use, which fills the zeros in again.
    reasons |= {x.name: "it standardises its weight" for x in layers if "StdConv" in type(x.module).__name__}
    order = list(call_order) or [layer.name for layer in layers]
    if len(layers) > 1:
        reasons[order[-1]] = "last layer"
        if layers[0].kind == "conv2d" or leading_embedding(model) is None:
            reasons[order[0]] = "first layer"
    return reasons | {name: f"tied to {other}" for name, other in tied_weights(model).items()}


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
    """The layers that are named, or lie inside a named module. Names may hold shell wildcards."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = set()
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str):
            raise ZeroskipError(f"{argument} holds a {type(name).__name__}. It takes the names of modules.")
        named = [module for key, module in modules.items() if key == name or fnmatchcase(key, name)]
        if not named:
            close = difflib.get_close_matches(name, [layer.name for layer in layers], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Use a name from model.named_modules()."
            raise ZeroskipError(f"{argument} names {name!r}, which matches nothing in the model. {hint}")
        inside = {part for module in named for part in module.modules()}
        found |= {layer.name for layer in layers if layer.module in inside}
    return found
