"""Puts a checkpoint's weights into a model, or says how the two differ."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint import are_equal, read_checkpoint
from zeroskip._model.layers import find_layers
from zeroskip._model.tensors import resolve_masks


def classifier_with_weights(build: Callable[..., nn.Module], path: Path) -> nn.Module:
    """Builds the model with as many classes as the checkpoint has, since fine-tuning changes that."""
    state, model = read_checkpoint(path), build()
    state = without_wrapper(state, model, path)
    head = find_layers(model)[-1]
    stored = state.get(f"{head.name}.weight")
    if stored is not None and stored.shape[1:] == head.weight.shape[1:] and len(stored) != len(head.weight):
        model = build(num_classes=len(stored))
    _load(model, state, path)
    return model


def load_weights(model: nn.Module, path: Path) -> None:
    resolve_masks(model)
    _load(model, without_wrapper(read_checkpoint(path), model, path), path)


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
    own = model.state_dict().keys()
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


def _load(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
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
    model.load_state_dict(state, strict=False)
