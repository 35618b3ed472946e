"""Gets the model that a file is loaded into, and makes sure that the file can fill all of it."""

import contextlib
import gc
import logging
import threading
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from zeroskip._errors import ZeroskipError
from zeroskip._model.offload import device_hooks
from zeroskip._model.tensors import live_masks

# An RNN keeps `_flat_weights` in step with its parameters.
_FILLED = ("_parameters", "_buffers", "_modules", "_flat_weights")


def model_to_fill(given: Any) -> nn.Module:
    model = given if isinstance(given, nn.Module) else _build(given)
    for name, module in model.named_modules():
        if any(hook.offload for hook in device_hooks(module)):
            raise ZeroskipError(
                f"a device_map offloads {name!r}, and would fetch its old weights on every call. Build the "
                "model without one, and pass `device`."
            )
    if name := _left_on_meta(model):
        raise ZeroskipError(
            f"the model's {name!r} is on the meta device, and a file fills only parameters and buffers. "
            "Pass a function that builds the model, with no meta device around it."
        )
    return model


def refresh_normed_weights(model: nn.Module) -> None:
    """The hooks of weight_norm and spectral_norm would leave the old `weight` until the next call."""
    for module in model.modules():
        for hook in _norm_hooks(module):
            arguments = {"do_power_iteration": False} if isinstance(hook, SpectralNorm) else {}
            setattr(module, hook.name, hook.compute_weight(module, **arguments).detach())


def _build(factory: Any) -> nn.Module:
    """Without memory for its parameters, unless it reads them, moves them or follows their device."""
    if not callable(factory):
        raise ZeroskipError(
            f"it needs a model, or a function that builds one, not a {type(factory).__name__}."
        )
    model = None
    with contextlib.suppress(Exception), _parameters_on_meta():  # A fault of its own is raised again below.
        model = factory()
    if not isinstance(model, nn.Module) or _left_on_meta(model):
        model = factory()
    if not isinstance(model, nn.Module):
        raise ZeroskipError(
            f"the factory returned a {type(model).__name__}. It must return a torch.nn.Module."
        )
    return model


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers and other tensors stay real, since a file cannot restore those that are plain attributes."""
    thread = threading.get_ident()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(on_meta):
        yield


def _left_on_meta(model: nn.Module) -> str | None:
    """An attribute that holds a meta tensor or the meta device, at any depth, and that no file fills."""
    seen = {id(module) for module in model.modules()}
    for prefix, module in model.named_modules():
        computed = [*live_masks(module), *(hook.name for hook in _norm_hooks(module))]
        for name, value in vars(module).items():
            if name not in _FILLED and name not in computed and _reaches_meta(value, seen):
                return f"{prefix}.{name}".lstrip(".")
    return None


def _reaches_meta(root: Any, seen: set[int]) -> bool:
    pending = [root]
    while pending:
        kind = type(value := pending.pop())
        if id(value) in seen or issubclass(kind, type | ModuleType | logging.Logger):
            continue
        seen.add(id(value))
        if issubclass(kind, Tensor | torch.device):
            if getattr(value, "device", value).type == "meta":
                return True
        elif kind is FunctionType:  # Its globals lead to the whole program.
            pending += [value.__closure__, value.__defaults__]
        elif not str(kind.__module__).startswith(("zeroskip.", "torch._")):  # Compilers trace on meta.
            pending += gc.get_referents(value)
    return False


def _norm_hooks(module: nn.Module) -> list[Any]:
    hooks = module._forward_pre_hooks.values()
    return [hook for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)]
