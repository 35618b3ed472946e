"""What the search and a given recipe both start from, and what both hand back."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from zeroskip._cli import options
from zeroskip._cli.sources import Source
from zeroskip._pruning.quantize_report import QuantizeReport
from zeroskip._pruning.summary import PruneReport


class Job(NamedTuple):
    name: str
    source: Source
    """With its model on the workload's device."""
    data: Path | None
    labelling: options.Labelling
    workload: options.Workload
    exclude: list[str]
    goal: str
    cuda_graph: bool | None


class Made(NamedTuple):
    dense: nn.Module
    fast: nn.Module
    example: Any
    pruning: PruneReport | None = None
    quantization: QuantizeReport | None = None
    held_out: Any = None
    """Batches on which the result is still to be judged."""
    noun: str = ""
