"""The precisions, layers and patterns that are worth trying for a model on its device."""

from collections.abc import Sequence

from torch import Tensor, nn

from zeroskip._formats.patterns import Pattern, parse_pattern
from zeroskip._model.batches import model_device
from zeroskip._model.layers import find_layers
from zeroskip._model.rounding import Precision
from zeroskip._pruning.targets import LAST_LAYER, STEM, select_rounded_layers
from zeroskip._runtime.gpu import gpu_of

_FP8_FROM = (8, 9)
_LARGE_HEAD = {"cpu": 2**16, "cuda": 2**24}
"""Weights. A smaller last layer takes no time to speak of."""
_LEAST_SPARSITY = 0.1
"""Trained weights hold a few zeros of their own, more so in half precision."""


def precisions(model: nn.Module, exclude: Sequence[str], goal: str) -> list[Precision]:
    """The likeliest first. In convs fp8 loses more than int8, and int8-weights gains no time."""
    layers, gpu = select_rounded_layers(model, exclude, ()).chosen, gpu_of(model_device(model))
    if not layers:
        return []
    is_cnn = 2 * sum(x.parameter.numel() for x in layers if x.is_conv) > sum(
        x.parameter.numel() for x in layers
    )
    names: list[Precision] = ["int8"]
    if gpu is not None and gpu.capability >= _FP8_FROM and not is_cnn and goal == "speed":
        names.append("fp8")
    return names if is_cnn and goal == "speed" else [*names, "int8-weights"]


def spared_by_default(model: nn.Module, exclude: Sequence[str]) -> list[str]:
    """The layers that `quantize` leaves alone out of caution, and that cost time here."""
    selection, device = select_rounded_layers(model, exclude, ()), model_device(model).type
    return [
        layer.name
        for layer in selection.layers
        if (reason := selection.left_dense.get(layer.name)) in (STEM, LAST_LAYER)
        and (device == "cpu" if reason == STEM else layer.parameter.numel() >= _LARGE_HEAD.get(device, 0))
    ]


def patterns(model: nn.Module, goal: str, *, is_rounded: bool, trains: bool) -> list[Pattern]:
    """Long vectors have the fastest kernels, but need training."""
    if goal == "memory":
        names = ["unstructured", "2:4"]
    elif model_device(model).type == "cuda":
        names = ["2:4", "unstructured", *["shuffled:64"] * trains]
    else:
        names = ["2:4"] * is_rounded + ["unstructured", "shuffled:4", *["shuffled:16"] * trains]
    return [parse_pattern(name) for name in names]


def pruned_layers(model: nn.Module) -> list[str]:
    return [
        layer.name for layer in find_layers(model) if not layer.weight.is_meta and _is_pruned(layer.weight)
    ]


def _is_pruned(weight: Tensor) -> bool:
    """Training leaves whole filters and channels at zero, which are no pattern."""
    kept = (weight != 0).reshape(*weight.shape[:2], -1)
    by_channel = kept.any(2)
    live = by_channel.any(1).sum() * by_channel.any(0).sum() * kept.shape[2]
    return bool(kept.sum() < (1 - _LEAST_SPARSITY) * live)
