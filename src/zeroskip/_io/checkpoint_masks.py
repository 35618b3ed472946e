"""Applies the masks that pruning libraries save beside the weights, and drops their bookkeeping."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError

State = dict[str, Tensor]

_ASP = re.compile(r"(.*\.|)__(\w+)_mma_(mask|pruned_p)")
_MODELOPT = re.compile(r"(.*\.|)_weight_mask")
_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.(\w+)\.original")


def apply_masks(state: State, sparsifier_masks: Mapping[str, Tensor]) -> State:
    state = dict(state)
    for name in list(state):
        # torch.nn.utils.prune. Spectral norm also saves an `_orig`, with no mask, and is left alone.
        if (own := name.removesuffix("_orig")) != name and f"{own}_mask" in state:
            state[own] = _masked(own, state.pop(name), state.pop(f"{own}_mask"))
        elif found := _PARAMETRIZED.fullmatch(name):
            _resolve_parametrized(state, name, found[1] + found[2], sparsifier_masks)
    for name in list(state):
        if (found := _ASP.fullmatch(name)) and found[3] == "pruned_p":
            del state[name]
        elif found:
            _mask_in_place(state, found[1] + found[2], name)
        elif found := _MODELOPT.fullmatch(name):
            _mask_in_place(state, f"{found[1]}weight", name)
    return state


def _resolve_parametrized(
    state: State, original: str, name: str, sparsifier_masks: Mapping[str, Tensor]
) -> None:
    """torch.ao.pruning. Another parametrization that saves tensors of its own is left alone."""
    prefix = original.removesuffix("original")
    own = [key for key in state if key.startswith(prefix) and key != original]
    if not all(key.endswith(".mask") for key in own):
        return
    masks = [state.pop(key) for key in own] or ([sparsifier_masks[name]] if name in sparsifier_masks else [])
    if not masks:
        raise ZeroskipError(
            f"{name!r} was saved under a parametrization, and its mask was not: the values are unpruned. "
            "Call sparsifier.squash_mask() before saving, or save {'model': model.state_dict(), "
            "'sparsifier': sparsifier.state_dict()}."
        )
    state[name] = state.pop(original)
    for mask in masks:
        state[name] = _masked(name, state[name], mask)


def _mask_in_place(state: State, name: str, mask_name: str) -> None:
    if name not in state:
        raise ZeroskipError(f"it holds the mask {mask_name!r} without {name!r}. Save the whole state dict.")
    state[name] = _masked(name, state[name], state.pop(mask_name))


def _masked(name: str, weight: Tensor, mask: Tensor) -> Tensor:
    if mask.shape != weight.shape:
        raise ZeroskipError(
            f"{name!r} has the shape {list(weight.shape)} and its mask {list(mask.shape)}. It is damaged."
        )
    if not all(_is_computable(tensor.dtype) for tensor in (weight, mask)):
        raise ZeroskipError(
            f"{name!r} is {weight.dtype} and its mask {mask.dtype}. Save them in 16 or 32 bits."
        )
    # A plain product would leave -0.0, and NaN where an infinity was pruned.
    return torch.where(mask != 0, weight * mask.to(weight.dtype), weight.new_zeros(()))


def _is_computable(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize > 1
    return dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
