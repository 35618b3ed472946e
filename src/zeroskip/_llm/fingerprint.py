"""Tells whether a model is as it was recorded, and whether a recording can stand for its Python at all."""

import sys
from functools import partial
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from zeroskip._formats import PackedWeight
from zeroskip._graph.capture import CapturedForward
from zeroskip._graph.record import DECISIONS, RECORD
from zeroskip._llm.attention import has_hub_kernel
from zeroskip._llm.errors import Unsupported

# Their modules compute from their tensors and settings alone. Other code may read or change anything.
_LIBRARIES = ("torch", "transformers", "kernels", "peft")
_LOOP_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_BOOKKEEPING = {*vars(nn.Module()), "forward", "_apply", DECISIONS, RECORD}
_BOOKKEEPING |= {"_output_capturing_hooks_installed", "_is_hf_initialized"}
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def fingerprint(model: nn.Module) -> tuple[list[Any], torch.device]:
    """Equal for as long as a recording holds, and the device. Plain tensors may change their values."""
    marks: list[Any] = [torch.backends.cuda.matmul.fp32_precision]
    classes, configs, devices = dict[type, None](), {}, set()
    for module in (waiting := [model]):
        attributes, children = vars(module), module._modules
        _check_hooks(module)
        waiting += [child for child in children.values() if child is not None]
        marks.append((type(module), module.training, *children))
        classes[type(module)] = None
        for name in attributes.keys() - _BOOKKEEPING:
            if isinstance(value := attributes[name], _CONSTANTS):
                marks.append((name, value))
            elif isinstance(value, transformers.PretrainedConfig):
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
        method = getattr(model, name)  # PEFT puts its prompts in by a method of its own model.
        _check_library(method if getattr(method, "__self__", None) is model else None, name)
    for config in configs.values():
        if (name := config._attn_implementation) in ALL_ATTENTION_FUNCTIONS:
            _check_library(ALL_ATTENTION_FUNCTIONS[name], f"attention, {name!r},")
    return [*marks, *(repr(vars(each)) for each in configs.values()), *map(_code_of, classes)], device


def _check_hooks(module: nn.Module) -> None:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        # transformers leaves those behind that once collected hidden states.
        if getattr(hook, "__name__", "") != "output_capturing_hook":
            raise Unsupported(f"its {type(module).__name__} has a hook, which must run for every token")
    forward = None if has_hub_kernel(module) else vars(module).get("forward")
    if (forward.previous if isinstance(forward, CapturedForward) else forward) is not None:
        raise Unsupported(f"its {type(module).__name__} has a replaced forward, as a device_map gives it")


def _check_library(function: Any, name: str) -> None:
    function = function.func if isinstance(function, partial) else function
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.partition(".")[0] not in _LIBRARIES:
        raise Unsupported(f"its {name} is not a library's own, and must run for every token")
    if hasattr(function, "__wrapped__"):
        _check_library(function.__wrapped__, name)


def _code_of(kind: Any) -> list[Any]:
    """The functions of the class, and those beside it that they may call."""
    home = sys.modules.get(kind.__module__, kind)
    beside = {} if kind.__module__.startswith("torch.") else vars(home)
    for name in ("forward", "__call__"):
        _check_library(getattr(kind, name), f"{kind.__name__}.{name}")
    if attention := beside.get("eager_attention_forward"):
        _check_library(attention, "eager attention")
    members = *vars(kind).values(), *beside.values()
    return [kind.forward, *(each for each in members if type(each) is FunctionType)]


def _mark(value: Any) -> Any:
    """None for an object that is no setting. A tensor that is not registered cannot be recorded."""
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if type(value) in (list, tuple, set, dict):
        return [*map(_mark, value.items() if isinstance(value, dict) else value)]
    return id(value) if callable(value) and not isinstance(value, Tensor) else None
