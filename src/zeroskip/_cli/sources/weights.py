"""Puts a checkpoint's weights into a model, or says how the two differ."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint import read_checkpoint
from zeroskip._model.layers import find_layers, resolve_masks


def classifier_with_weights(build: Callable[..., nn.Module], path: Path) -> nn.Module:
    """Builds the model with as many classes as the checkpoint has, since fine-tuning changes that."""
    state, model = read_checkpoint(path), build()
    state = _without_wrapper(state, model)
    head = find_layers(model)[-1]
    stored = state.get(f"{head.name}.weight")
    if stored is not None and stored.shape[1:] == head.weight.shape[1:] and len(stored) != len(head.weight):
        model = build(num_classes=len(stored))
    _load(model, state, path)
    return model


def load_weights(model: nn.Module, path: Path) -> None:
    resolve_masks(model)
    _load(model, _without_wrapper(read_checkpoint(path), model), path)


def mismatch(
    path: Path, missing: Collection[str], unexpected: Collection[str], reshaped: Collection[str]
) -> ZeroskipError:
    sets = {"tensors are missing": missing, "are not the model's": unexpected, "have another shape": reshaped}
    faults = [f"{len(names)} {what}, such as {min(names)}" for what, names in sets.items() if names]
    return ZeroskipError(
        f"{path} does not fit this model: {'; '.join(faults)}. Name the architecture that it was saved from."
    )


def _without_wrapper(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A training framework keeps the model in an attribute, whose name starts every key."""
    first = next(iter(model.state_dict()), "")
    prefixes = [name.removesuffix(first) for name in state if name.endswith(f".{first}")]
    if first in state or not prefixes:
        return state
    prefix = min(prefixes, key=len)
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _load(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    # A file may hold a tied weight under only one of its names.
    filled = {id(own[name]) for name in state if name in own}
    missing = [x for x in own if id(own[x]) not in filled and not x.endswith("num_batches_tracked")]
    unexpected = [name for name in state if name not in own]
    reshaped = [
        f"{name}, {list(state[name].shape)} for {list(own[name].shape)}"
        for name in state
        if name in own and state[name].shape != own[name].shape
    ]
    if missing or unexpected or reshaped:
        raise mismatch(path, missing, unexpected, reshaped)
    model.load_state_dict(state, strict=False)
