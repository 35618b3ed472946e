"""Times a user's accelerated model against the dense model that it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType
from torch import nn

from zeroskip._bench.environment import device_name
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import channels_last, compiled, race_models
from zeroskip._model.batches import model_device
from zeroskip._report import Report, format_microseconds, table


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


def race_dense(
    dense: nn.Module, fast: nn.Module, example: Any, *, as_graphs: bool, with_compiler: bool
) -> Race:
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
