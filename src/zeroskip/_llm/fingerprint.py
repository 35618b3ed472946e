"""Tells whether a model is as it was recorded, and whether a recording can stand for its Python at all."""

import sys
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from zeroskip._formats import PackedWeight
from zeroskip._graph.capture import CapturedForward
from zeroskip._llm.errors import Unsupported

# Their modules compute from their tensors and settings alone. Other code may read or change anything.
_LIBRARIES = ("torch", "transformers", "kernels", "peft")
_LOOP_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_BOOKKEEPING = {*vars(nn.Module()), "_output_capturing_hooks_installed", "_is_hf_initialized", "forward"}
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def fingerprint(model: nn.Module) -> tuple[list[Any], torch.device]:
    """Equal for as long as a recording holds, and the device. Plain tensors may change their values."""
    marks: list[Any] = [torch.backends.cuda.matmul.fp32_precision]
    classes, configs, devices = dict[type, None](), {}, set()
    for module in (waiting := [model]):
        attributes, children = vars(module), module._modules
        _check_hooks(module)
        waiting += [child for child in children.values() if child is not None]
        marks.append((type(module), *children))
        classes[type(module)] = None
        for name in attributes.keys() - _BOOKKEEPING:
            if isinstance(value := attributes[name], transformers.PretrainedConfig):
                configs[id(value)] = value
            elif (mark := _mark(value)) is not None:
                marks.append((name, mark))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if isinstance(tensor, PackedWeight):
                devices.add(tensor.stored.device)
                marks.append((tensor.stored.serial, tensor.description))
            elif tensor is not None:
                devices.add(tensor.device)
                marks.append((type(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise Unsupported("its tensors are not all on the CPU or on one NVIDIA GPU")
    for name in _LOOP_METHODS:
        _check_library(getattr(model, name), name)
    return [*marks, *(repr(vars(each)) for each in configs.values()), *map(_code_of, classes)], device


def _check_hooks(module: nn.Module) -> None:
    if module.training:
        raise Unsupported("it is in training mode")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        # transformers leaves those behind that once collected hidden states.
        if getattr(hook, "__name__", "") != "output_capturing_hook":
            raise Unsupported(f"its {type(module).__name__} has a hook, which must run for every token")
    forward = vars(module).get("forward")
    if (forward.previous if isinstance(forward, CapturedForward) else forward) is not None:
        raise Unsupported(f"its {type(module).__name__} has a replaced forward, as a device_map gives it")


def _check_library(function: Any, name: str) -> None:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.partition(".")[0] not in _LIBRARIES:
        raise Unsupported(f"it has a {name} of its own, which must run for every token")
    if hasattr(function, "__wrapped__"):
        _check_library(function.__wrapped__, name)


def _code_of(kind: Any) -> list[Any]:
    """The functions of the class, and those beside it that they may call."""
    _check_library(kind.forward, f"{kind.__name__}.forward")
    is_torch = kind.__module__.startswith("torch.")
    beside = () if is_torch else vars(sys.modules.get(kind.__module__, kind)).values()
    return [kind.forward, *(each for each in (*vars(kind).values(), *beside) if type(each) is FunctionType)]


def _mark(value: Any) -> Any:
    """None for an object that is no setting. A tensor that is not registered cannot be recorded."""
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if type(value) in (list, tuple, set, dict):
        return [*map(_mark, value.items() if isinstance(value, dict) else value)]
    return id(value) if callable(value) and not isinstance(value, Tensor) else None
