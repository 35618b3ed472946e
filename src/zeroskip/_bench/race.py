"""Times a user's accelerated model against the dense model that it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import RenderableType
from torch import nn

from zeroskip._bench.environment import device_name
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import channels_last, compiled, replay_microseconds, wall_microseconds
from zeroskip._graph.explanation import format_microseconds
from zeroskip._model.batches import model_device
from zeroskip._report import Report, table

Timer = Callable[[Any, Any, torch.device], float]


@dataclass(repr=False)
class Race(Report):
    device: str
    timer: str
    microseconds: float
    dense_microseconds: dict[str, float]
    """By how the dense model was run."""
    notes: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        """Over the fastest way to run the dense model."""
        return min(self.dense_microseconds.values()) / self.microseconds

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "speedup": self.speedup}

    def parts(self) -> Iterator[RenderableType]:
        rows = [
            (name, format_microseconds(time), f"{time / self.microseconds:.2f}x")
            for name, time in self.dense_microseconds.items()
        ]
        yield table(
            ("Whole model", "Time", "Speed-up over it"),
            [("accelerated", format_microseconds(self.microseconds), ""), *rows],
            right=("Time", "Speed-up over it"),
        )
        yield f"One batch on {self.device}, timed by {self.timer}."
        yield from self.notes


def race(dense: nn.Module, fast: nn.Module, example: Any, *, as_graphs: bool, with_compiler: bool) -> Race:
    """Every model is timed the same way, and the dense one in its faster layout."""
    with cudnn_search(True):
        if as_graphs:
            try:
                return _race(dense, fast, example, replay_microseconds, with_compiler)
            except RuntimeError:  # The model waits for the GPU, which no graph can hold.
                pass
        return _race(dense, fast, example, wall_microseconds, with_compiler)


def _race(dense: nn.Module, fast: nn.Module, example: Any, timer: Timer, with_compiler: bool) -> Race:
    device = model_device(dense)
    converted = channels_last(dense, example)
    forms = [(dense, example)] if converted[0] is dense else [(dense, example), converted]
    result = Race(
        device_name(device),
        "CUDA-graph replay" if timer is replay_microseconds else "the clock",
        timer(fast, example, device),
        {"dense PyTorch, unfused": min(timer(*form, device) for form in forms)},
    )
    if not with_compiler:
        result.notes.append(
            "Part of any gain is fusion, which torch.compile gives a dense model too: see --compile."
        )
        return result
    try:
        with compiled(*converted) as model:
            result.dense_microseconds["dense, torch.compile with freezing"] = timer(
                model, converted[1], device
            )
    except Exception as error:  # It fails on some models and machines, and the other figures stand.
        result.notes.append(f"torch.compile failed on the dense model: {type(error).__name__}.")
    return result
