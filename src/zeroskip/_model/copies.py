"""The one way to copy a model."""

import copy
import itertools
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.offload import device_hooks, offloaded_tensors, remove_device_hooks
from zeroskip._model.tensors import live_masks, normed_tensors, resolve_masks, resolve_weight_norm

Model = TypeVar("Model", bound=nn.Module)


def copy_model(
    model: Model,
    *,
    share_tensors: bool = False,
    share_weights: bool = False,
    values: Mapping[int, Tensor] | None = None,
) -> Model:
    """A deep copy that also works under torch.nn.utils.prune, where `copy.deepcopy` raises.

    With `share_tensors` the copy has new modules around the same parameters and buffers. With
    `share_weights` only the memory of its matrices is shared, so running it leaves `model` as it was.
    `values` replaces tensors, by their id.
    """
    memo: dict[int, object] = {}
    for module in model.modules():
        memo |= {id(x): x.detach() for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf}
        memo |= {id(hook.weights_map): hook.weights_map for hook in device_hooks(module)}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        value = values.get(id(tensor)) if values else None
        if value is None and share_weights and type(tensor) is nn.Parameter and tensor.ndim > 1:
            value = tensor.data
        if value is not None and isinstance(tensor, nn.Parameter):
            memo[id(tensor)] = nn.Parameter(value, tensor.requires_grad and not value.is_inference())
        elif value is not None or share_tensors:
            memo[id(tensor)] = tensor if value is None else value
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ZeroskipError(
            f"{type(model).__name__} cannot be copied: {error}. Keep open files and locks outside it."
        ) from error


def without_live_masks(model: nn.Module) -> nn.Module:
    """The model itself, or a copy around the same tensors in which every live mask is resolved."""
    if any(map(live_masks, model.modules())):
        resolve_masks(model := copy_model(model, share_tensors=True))
    return model


def without_weight_norm(model: nn.Module) -> nn.Module:
    if any(map(normed_tensors, model.modules())):
        resolve_weight_norm(model := copy_model(model, share_tensors=True))
    return model


def without_device_map(model: nn.Module) -> nn.Module:
    """The model itself, or a copy with no hooks that move tensors, and its offloaded ones on the CPU."""
    if any(map(device_hooks, model.modules())):
        tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        places = {name: place for name, place in offloaded_tensors(model).items() if name in tensors}
        values = {id(tensors[name]): place.read().to(tensors[name].dtype) for name, place in places.items()}
        remove_device_hooks(model := copy_model(model, share_tensors=True, values=values))
    return model
