"""Which modules of a model are Linear or Conv2d layers, and what their weights really are."""

import copy
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod

from zeroskip._errors import ZeroskipError

LayerKind = Literal["linear", "conv2d", "gpt2_conv1d"]
Model = TypeVar("Model", bound=nn.Module)


def layer_kind(module: nn.Module) -> LayerKind | None:
    """What kind of layer `module` is, subclasses included, or None."""
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Conv2d):
        return "conv2d"
    # By name, so that transformers need not be imported.
    if hasattr(module, "nf") and any(base.__name__ == "Conv1D" for base in type(module).__mro__):
        return "gpt2_conv1d"
    return None


@dataclass(frozen=True)
class Layer:
    """A Linear, a Conv2d or a GPT-2 Conv1D, under its name in the model."""

    name: str
    module: nn.Module
    kind: LayerKind

    @property
    def weight(self) -> Tensor:
        """[out, in] or [out, in / groups, height, width], detached, with live masks applied.

        For a plain layer this is a view: writing to it changes the layer.
        """
        return self.oriented(current_tensor(self.module, "weight"))

    @property
    def bias(self) -> Tensor | None:
        return None if self.module.bias is None else current_tensor(self.module, "bias")

    @property
    def groups(self) -> int:
        return self.module.groups if isinstance(self.module, nn.Conv2d) else 1

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.module, nn.Conv2d) and 1 < self.module.groups == self.module.in_channels

    @property
    def is_plain(self) -> bool:
        """Whether the weight is an ordinary parameter, not computed by a hook or a parametrization."""
        return self.module._parameters.get("weight") is not None

    @property
    def is_transposed(self) -> bool:
        """GPT-2's Conv1D stores [in, out]."""
        return self.kind == "gpt2_conv1d"

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turns a weight between the stored orientation and [out, in]."""
        return tensor.t() if self.is_transposed else tensor


def check_model(model: object, name: str = "the model") -> None:
    if not isinstance(model, nn.Module):
        raise ZeroskipError(f"{name} must be a torch.nn.Module, not a {type(model).__name__}.")


def find_layers(model: nn.Module) -> list[Layer]:
    """The model's layers in the order of definition. One that is registered twice is listed once."""
    check_model(model)
    return [Layer(name, each, kind) for name, each in model.named_modules() if (kind := layer_kind(each))]


def leading_embedding(model: nn.Module) -> nn.Embedding | None:
    """The embedding that is defined before the model's first layer, if there is one."""
    first = next(each for each in model.modules() if layer_kind(each) or isinstance(each, nn.Embedding))
    return first if isinstance(first, nn.Embedding) else None


def tied_weights(model: nn.Module) -> dict[str, str]:
    """For each layer that shares its weight's memory with another module, that other tensor's name."""
    holders: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            holders[_memory(parameter)].append((module, name))
    tied = {}
    for layer in find_layers(model):
        own, memory = set(layer.module.modules()), _memory(_stored_weight(layer.module))
        if others := [name for module, name in holders[memory] if module not in own]:
            tied[layer.name] = others[0]
    return tied


def current_tensor(module: nn.Module, name: str) -> Tensor:
    """The value that the module's next call would use, detached.

    Under torch.nn.utils.prune the attribute itself is stale after a load, an optimizer step or `.to()`.
    """
    if name in _hooked_masks(module).values():
        original = getattr(module, f"{name}_orig").detach()
        mask = getattr(module, f"{name}_mask").to(original.dtype)
        return torch.where(mask != 0, original * mask, 0)
    with torch.no_grad():
        return getattr(module, name).detach()


def live_masks(module: nn.Module) -> list[str]:
    """The module's tensors that torch.nn.utils.prune or torch.ao.pruning masks on every call."""
    return [*_hooked_masks(module).values(), *_parametrized_masks(module)]


def resolve_masks(model: nn.Module) -> None:
    """Turns every live mask into a plain parameter that holds zeros, in place.

    The parameter is a new one, so an embedding that was tied to a masked head keeps its values.
    """
    for module in list(model.modules()):
        for key, name in _hooked_masks(module).items():
            value = nn.Parameter(current_tensor(module, name), getattr(module, f"{name}_orig").requires_grad)
            del module._forward_pre_hooks[key]
            for stale in (name, f"{name}_orig", f"{name}_mask"):
                delattr(module, stale)
            module.register_parameter(name, value)
        if names := _parametrized_masks(module):
            _resolve_parametrized(module, names)


def without_live_masks(model: nn.Module) -> nn.Module:
    """The model itself, or a copy around the same tensors in which every live mask is resolved."""
    if any(live_masks(module) for module in model.modules()):
        model = copy_model(model, share_tensors=True)
        resolve_masks(model)
    return model


def copy_model(model: Model, *, share_tensors: bool = False, share_weights: bool = False) -> Model:
    """A deep copy that also works under torch.nn.utils.prune, where `copy.deepcopy` raises.

    With `share_tensors` the copy has new modules around the same parameters and buffers. With
    `share_weights` only the memory of its matrices is shared, so running it leaves `model` as it was.
    """
    memo: dict[int, object] = {
        id(value): value.detach()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    if share_tensors:
        memo.update({id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())})
    for weight in model.parameters() if share_weights else ():
        if type(weight) is nn.Parameter and weight.ndim > 1:
            memo[id(weight)] = nn.Parameter(weight.data, weight.requires_grad and not weight.is_inference())
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ZeroskipError(
            f"{type(model).__name__} cannot be copied: {error}. Keep open files and locks outside it."
        ) from error


def _hooked_masks(module: nn.Module) -> dict[int, str]:
    hooks = module._forward_pre_hooks.items()
    return {key: hook._tensor_name for key, hook in hooks if isinstance(hook, BasePruningMethod)}


def _parametrizations(module: Any) -> Any:
    return module.parametrizations if parametrize.is_parametrized(module) else {}


def _parametrized_masks(module: nn.Module) -> list[str]:
    found = _parametrizations(module)
    return [name for name in found if any(type(step).__name__ == "FakeSparsity" for step in found[name])]


def _resolve_parametrized(module: nn.Module, names: list[str]) -> None:
    # A deep copy shares its generated class with the original, and PyTorch's own removal edits that class.
    generated = type(module)
    module.__class__ = type(generated.__name__, generated.__bases__, dict(vars(generated)))
    for name in names:
        steps = _parametrizations(module)[name]
        trains = any(parameter.requires_grad for parameter in steps.parameters())
        value = nn.Parameter(current_tensor(module, name).clone(), trains)
        if steps.is_tensor:
            steps.original = value
        parametrize.remove_parametrizations(module, name, leave_parametrized=not steps.is_tensor)


def _stored_weight(module: nn.Module) -> Tensor:
    if "weight" in _hooked_masks(module).values():
        return module.get_parameter("weight_orig")
    if "weight" in (parametrized := _parametrizations(module)):
        return next(parametrized["weight"].parameters())
    return getattr(module, "weight")  # noqa: B009


def _memory(tensor: Tensor) -> object:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_sparse or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr()
