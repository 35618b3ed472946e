"""Times whole models: eager, and under torch.compile with freezing, the strongest dense baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

from zeroskip._bench.environment import device_name
from zeroskip._bench.timing import cudnn_search
from zeroskip._model.batches import example_arguments, map_tensors, model_device, tensors_in
from zeroskip._model.copies import copy_model
from zeroskip._report import Report, format_microseconds, table
from zeroskip._runtime.graphs import as_graph
from zeroskip._runtime.rivals import freezing
from zeroskip._runtime.timer import Call, race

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
    graph = as_graph(partial(call, model, static), device)
    inputs = list(zip(tensors_in(static), tensors_in(example), strict=True))
    outputs = list(tensors_in(graph()))

    def replay(owner: object = model) -> list[Tensor]:  # The graph does not keep the weights alive.
        for inside, given in inputs:
            inside.copy_(given)
        graph()
        return [each.clone() for each in outputs]

    return replay


@dataclass(repr=False)
class Race(Report):
    device: str
    timer: str
    microseconds: float
    dense_microseconds: dict[str, float]
    """By how the dense model was run."""
    notes: list[str]

    @property
    def speedup(self) -> float:
        """Over the fastest way to run the dense model."""
        return min(self.dense_microseconds.values()) / self.microseconds

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "speedup": self.speedup}

    def parts(self) -> Iterator[RenderableType]:
        rows = [("accelerated", format_microseconds(self.microseconds), "")]
        for name, time in self.dense_microseconds.items():
            rows.append((name, format_microseconds(time), f"{time / self.microseconds:.2f}x"))
        figures = "Time", "Speed-up over it"
        yield table(("Whole model", *figures), rows, right=figures)
        yield f"One batch on {self.device}, timed by {self.timer}."
        yield from self.notes


def race_dense(dense: nn.Module, fast: Any, example: Any, *, as_graphs: bool, with_compiler: bool) -> Race:
    """Every model is timed the same way, and the dense one in its faster layout."""
    device, rivals, notes = model_device(dense), [], []
    with cudnn_search(True):
        model, converted = channels_last(dense, example)
        forms = [(dense, example)] if model is dense else [(dense, example), (model, converted)]
        if not with_compiler:
            notes.append(
                "Part of any gain is fusion, which torch.compile gives a dense model too: see --compile."
            )
        else:
            try:
                rivals.append((compiled(model, converted), converted))
            except Exception as error:  # It fails on some models and machines, and the other figures stand.
                notes.append(f"torch.compile failed on the dense model: {type(error).__name__}.")
        runs = [(fast, example), *forms, *rivals]
        try:
            ours, *theirs = race_models(runs, device, device_time=as_graphs)
        except RuntimeError:  # The model waits for the GPU, which no graph can hold.
            as_graphs = False
            ours, *theirs = race_models(runs, device, device_time=False)
    times = {"dense PyTorch, unfused": min(theirs[: len(forms)])}
    if rivals:
        times["dense, torch.compile with freezing"] = theirs[-1]
    return Race(device_name(device), "CUDA-graph replay" if as_graphs else "the clock", ours, times, notes)
