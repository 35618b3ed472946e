"""Times whole models: eager, and under torch.compile with freezing, the strongest dense baseline."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._model.batches import example_arguments, map_tensors
from zeroskip._model.layers import copy_model
from zeroskip._runtime.timer import microseconds


def call(model: Any, example: Any) -> Any:
    args, kwargs = example_arguments(example)
    return model(*args, **kwargs)


@torch.no_grad()
def replay_microseconds(model: Any, example: Any, device: torch.device) -> float:
    """One forward pass: on a GPU replayed as a CUDA graph, on a CPU by the clock."""
    return microseconds([partial(call, model, example)], device)


@torch.no_grad()
def wall_microseconds(model: Any, example: Any, device: torch.device) -> float:
    """One forward pass by the clock, the host's share included."""

    def finished_call() -> None:
        call(model, example)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return microseconds([finished_call], torch.device("cpu"))


def channels_last(model: nn.Module, example: Any) -> tuple[nn.Module, Any]:
    """The layout in which the libraries run convolutions best. A model that it breaks is left as it is."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return model, example
    converted = copy_model(model)._apply(convert), map_tensors(example, convert)
    try:
        with torch.no_grad():
            call(*converted)
    except RuntimeError:  # Such as a `.view` of a feature map.
        return model, example
    return converted


@contextmanager
def compiled(model: nn.Module, example: Any) -> Iterator[Any]:
    """The model under torch.compile with freezing, already compiled. It is valid inside the block."""
    settings = importlib.import_module("torch._inductor.config")
    torch.compiler.reset()
    with settings.patch(freezing=True), torch.no_grad():
        result = torch.compile(model, dynamic=False)
        call(result, example)
        yield result
