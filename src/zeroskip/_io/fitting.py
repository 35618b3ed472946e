"""Matches a checkpoint from elsewhere to a model, or says how the two differ."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint import Checkpoint, are_equal
from zeroskip._model.layers import Layer, find_layers, tied_weights
from zeroskip._model.quantized import attach, round_in_parents
from zeroskip._model.tensors import write_tensor


def mismatch(
    path: Path | str, missing: Collection[str], left_over: Collection[str], reshaped: Collection[str]
) -> ZeroskipError:
    sets = {"are missing": missing, "are left over": left_over, "have another shape": reshaped}
    faults = [f"{len(x)} {what}, such as {', '.join(sorted(x)[:3])}" for what, x in sets.items() if x]
    return ZeroskipError(
        f"{path} does not fit this model. Of the tensors, {'; '.join(faults)}. Name the architecture that it "
        "was saved from, or save this model's tensors alone."
    )


def without_wrapper(state: dict[str, Tensor], model: nn.Module, path: Path) -> dict[str, Tensor]:
    """A training framework keeps the model in an attribute, whose name starts its keys. No key is dropped."""
    own = model.state_dict(keep_vars=True).keys()
    fits = Counter(
        name[:start]
        for name in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in own
    )
    best = sorted(prefix for prefix, count in fits.items() if count == max(fits.values()))
    if len(best) > 1 and 2 * fits[best[0]] > len(own):
        raise ZeroskipError(
            f"{path} holds this model {len(best)} times, under {' and '.join(map(repr, best[:4]))}. Save the "
            "one that you mean alone."
        )
    renamed = {name.removeprefix(best[0]): tensor for name, tensor in state.items()} if best else state
    return renamed if len(renamed) == len(state) else state


def check_fit(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    # A file may hold a tied weight under only one of its names.
    filled = {id(own[name]): name for name in state if name in own}
    missing = [x for x in own if id(own[x]) not in filled and not x.endswith("num_batches_tracked")]
    unexpected = [name for name in state if name not in own]
    reshaped = [
        f"{name}, {list(state[name].shape)} for {list(own[name].shape)}"
        for name in state
        if name in own and state[name].shape != own[name].shape
    ]
    if missing or unexpected or reshaped:
        raise mismatch(path, missing, unexpected, reshaped)
    for name, tensor in state.items():
        if (other := filled[id(own[name])]) != name and not are_equal(tensor, state[other]):
            raise ZeroskipError(f"{name} and {other} differ in {path}, and this model ties them. Untie them.")
        if own[name].is_floating_point() and not tensor.is_floating_point() and own[name].requires_grad:
            raise ZeroskipError(f"{name} is {tensor.dtype} in {path}. Save the model dequantized.")


def keep_precision(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Gives the checkpoint's own eight bits to the layers of a model that has loaded its state."""
    checkpoint.rounding.check(model)
    checkpoint.rounding.apply(model)
    tied = tied_weights(model)
    layers = [x for x in find_layers(model) if x.kind == "linear" and x.name not in tied]
    free = {f"{layer.name}.{layer.attribute}".lstrip("."): layer for layer in layers}
    reasons: Counter[str] = Counter()
    for name, stored in checkpoint.quantized.items():
        if isinstance(stored, str):
            reasons[stored] += 1
        elif (layer := _take_holder(free, name, checkpoint.state[name])) is None:
            reasons["only a Linear with a weight of its own keeps its eight bits"] += 1
        else:
            write_tensor(layer.module, layer.attribute, stored.to_dense())
            attach(layer, stored.quantization)
    round_in_parents(model)
    for reason, count in reasons.items():
        total = len(checkpoint.quantized)
        warnings.warn(f"{count} of {total} quantized weights run in floating point: {reason}.", stacklevel=4)


def _take_holder(free: dict[str, Layer], name: str, tensor: Tensor) -> Layer | None:
    """By its values, since a prefix may have been dropped, and transformers renames tensors as it loads."""
    endings = (name.split(".", dots)[-1] for dots in range(name.count(".") + 1))
    for own in chain(filter(free.__contains__, endings), free):
        weight = free[own].weight
        # The first row alone rules most out.
        if weight.shape == tensor.shape and all(
            torch.equal(weight[rows], tensor[rows].to(weight)) for rows in (0, slice(None))
        ):
            return free.pop(own)
    return None
