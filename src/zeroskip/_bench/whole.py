"""Times whole models: eager, and under torch.compile with freezing, the strongest dense baseline."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._model.batches import example_arguments, map_tensors, tensors_in
from zeroskip._model.layers import copy_model
from zeroskip._runtime.rivals import freezing
from zeroskip._runtime.timer import Call, captured, race

Run = tuple[Any, Any]
"""A model and its example."""


def call(model: Any, example: Any) -> Any:
    args, kwargs = example_arguments(example)
    return model(*args, **kwargs)


@torch.no_grad()
def race_models(runs: Sequence[Run], device: torch.device, *, device_time: bool) -> list[float]:
    """The microseconds of one forward pass of each."""
    return race([partial(call, *run) for run in runs], device, device_time=device_time)


def channels_last(model: nn.Module, example: Any) -> tuple[nn.Module, Any]:
    """The layout in which the libraries run convolutions best. A model that it breaks is left as it is."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return model, example
    converted = copy_model(model), map_tensors(example, convert)
    for tensor in (*converted[0].parameters(), *converted[0].buffers()):
        tensor.data = convert(tensor.data)
    try:
        with torch.no_grad():
            call(*converted)
    except RuntimeError:  # Such as a `.view` of a feature map.
        return model, example
    return converted


@torch.no_grad()
def compiled(model: nn.Module, example: Any) -> Any:
    """The model under torch.compile with freezing, already compiled for this example without gradients."""
    with freezing():
        result = torch.compile(model, dynamic=False)
        call(result, example)
    return result


@torch.no_grad()
def graphed(model: Any, example: Any, device: torch.device) -> Call:
    """The call as a server would make it: the input is copied into a CUDA graph, and the output cloned."""
    if device.type != "cuda":
        return partial(call, model, example)
    static = map_tensors(example, Tensor.clone)
    graph, output = captured(partial(call, model, static), device)
    inputs = list(zip(tensors_in(static), tensors_in(example), strict=True))
    outputs = list(tensors_in(output))

    def replay(owner: object = model) -> list[Tensor]:  # The graph does not keep the weights alive.
        for inside, given in inputs:
            inside.copy_(given)
        graph.replay()
        return [each.clone() for each in outputs]

    return replay
