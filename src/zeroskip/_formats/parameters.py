"""Puts a packed weight in the user's own module, which then saves and loads the dense model's state dict."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._formats.base import StoredWeight
from zeroskip._formats.packing import in_form
from zeroskip._formats.tensor import UNTUNED, PackedWeight, Tuning, describe, set_data
from zeroskip._formats.unpacked import Unpacked, refuse_change
from zeroskip._model.layers import layer_kind


def packed_weight(module: nn.Module) -> PackedWeight | None:
    weight = module._parameters.get("weight")
    return weight if isinstance(weight, PackedWeight) else None


def why_unpackable(module: nn.Module) -> str | None:
    """Why a layer's weight cannot be swapped for a packed one, or None."""
    weight = module._parameters.get("weight")
    if weight is None:
        return "its weight is computed on every call"
    is_ordinary = type(weight.data) in (Tensor, PackedWeight) and weight.layout == torch.strided
    if not (is_ordinary and weight.is_floating_point()):
        return "its weight is not an ordinary floating-point tensor"
    return None if weight.numel() else "its weight is empty"


def pack_layer(module: nn.Module, stored: StoredWeight, tuning: Tuning = UNTUNED) -> None:
    # It keeps the dense weight's strides, since they steer the layout of a convolution's output.
    strides = (
        torch.empty_like(module.get_parameter("weight"), device="meta").stride()
        if len(stored.shape) == 4
        else None
    )
    is_transposed = layer_kind(module) == "gpt2_conv1d"
    weight = PackedWeight(
        stored, description=describe(stored, tuning), is_transposed=is_transposed, strides=strides
    )
    module.weight = nn.Parameter(weight, requires_grad=False)
    if _give_dense not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_give_dense)
        module.register_load_state_dict_pre_hook(_take_dense)
        vars(module)["_apply"] = _FreshApply(module)


def unpack_layer(module: nn.Module) -> None:
    """Does nothing to a module that was never packed."""
    if (weight := packed_weight(module)) is not None:
        module.weight = nn.Parameter(weight.to_dense(), requires_grad=False)
    if isinstance(vars(module).get("_apply"), _FreshApply):
        del vars(module)["_apply"]
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_give_dense, _take_dense):
                del hooks[key]


class _FreshApply:
    """`Module.to` swaps such a parameter, and refuses if a compiler still has a weak reference to it."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FreshApply, (self._module(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if (weight := packed_weight(module)) is not None and weakref.getweakrefs(weight):
            module.weight = nn.Parameter(weight, requires_grad=False)
        return type(module)._apply(module, *args, **kwargs)


def _repack(old: PackedWeight, dense: Tensor) -> None:
    stored = in_form(dense.t() if old.is_transposed else dense, "sparse" if old.stored.is_sparse else "dense")
    stored.saves_memory = old.stored.saves_memory
    set_data(old, old.like(stored))


def _give_dense(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    weight, key = packed_weight(module), f"{prefix}weight"
    # With keep_vars the caller asked for the parameter itself.
    if weight is None or state.get(key, weight) is weight:
        return
    with torch.inference_mode(False):
        dense, owner, known = weight.to_dense(), weakref.ref(module), [weight.stored.serial]

    def write_back() -> None:
        if (layer := owner()) is not None and (now := packed_weight(layer)) is not None:
            if now.stored.serial != known[0]:
                refuse_change()
            _repack(now, dense)
            known[0] = now.stored.serial

    state[key] = Unpacked.of(dense, write_back, state[key])


def _take_dense(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    weight, new = packed_weight(module), state.get(f"{prefix}weight")
    if weight is not None and isinstance(new, Tensor) and new.shape == weight.shape:
        dense = new.to_dense() if isinstance(new, PackedWeight) else new
        _repack(weight, dense if metadata.get("assign_to_params_buffers") else dense.to(weight))
        state[f"{prefix}weight"] = weight
