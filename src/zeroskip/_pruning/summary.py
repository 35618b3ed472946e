"""The report of `prune`, and the judging on held-out data behind it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.compare import Comparison, Tally
from zeroskip._model.layers import Layer
from zeroskip._progress import track
from zeroskip._pruning.dataflow import Dataflow, Marker
from zeroskip._pruning.samples import real_rows
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.stepping import Run
from zeroskip._report import Report, table


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    pattern: str
    """"dense" for a layer that was not pruned."""
    sparsity: float
    error: float | None
    """Relative to the dense model, on held-out data, after the layer's BatchNorm and residual."""
    reason: str
    """Why it was left dense, or what was special about it."""


@dataclass(repr=False)
class PruneReport(Report):
    layers: list[PrunedLayer]
    method: str
    sparsity: float
    """The share of zeros among all the model's parameters."""
    layer_sparsity: float
    """The same among the weights of `layers`, without embeddings, biases and norms."""
    multiplies_saved: float | None
    """The share of those layers' multiplies that meet a zero weight. It needs calibration data."""
    speedup: float | None
    """With "auto", what the pruned model measured over the fused dense one."""
    agreement: float | None
    comparison: Comparison | None
    """With the dense model, on calibration data that was kept out of the fit."""
    skipped: dict[str, str]
    """Weight matrices outside the layers, each with the reason."""
    notes: list[str]

    def parts(self) -> Iterator[RenderableType]:
        rows = [
            (x.name, x.pattern, f"{x.sparsity:.1%}", "" if x.error is None else f"{x.error:.3f}", x.reason)
            for x in self.layers
        ]
        yield table(("layer", "pattern", "sparsity", "error", "note"), rows, right=("sparsity", "error"))
        pruned = sum(layer.pattern != "dense" for layer in self.layers)
        saved = (
            "" if self.multiplies_saved is None else f" and {self.multiplies_saved:.1%} of their multiplies"
        )
        yield ""
        yield (
            f"Pruned {pruned} of {len(self.layers)} layers ({self.method}): "
            f"{self.sparsity:.1%} of the whole model is zero. "
            f"That is {self.layer_sparsity:.1%} of the layers' weights{saved}."
        )
        if self.speedup is not None:
            yield f"On a batch of median size it measures {self.speedup:.2f}x over the fused dense model."
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"Left dense, {reason}: {', '.join(names[:3])}{more}."
        yield from self.notes
        if self.comparison is not None:
            yield "On calibration data that was kept out of the fit:"
            yield self.comparison


def _without_padding(values: Tensor, batch: Any) -> Tensor:
    rows = real_rows(values, batch)
    return (values if rows is None else values.flatten(0, -2)[rows.to(values.device)]).float()


def judge(
    stage: Stage, flow: Dataflow, batches: Sequence[Any], changes: Mapping[int, Tensor]
) -> tuple[Comparison | None, dict[Layer, float]]:
    """Runs the dense and the pruned model side by side. Outputs that do not pair up get no comparison."""
    running = [layer for layer in stage.layers if layer in flow.calls]
    ends = {flow.tail(layer).end or flow.calls[layer][0].mark: layer for layer in running}
    errors: dict[Layer, float] = defaultdict(float)
    sizes: dict[Layer, float] = defaultdict(float)
    tally, is_comparable = Tally(stage.model), True
    for batch in track(batches, "Judging"):
        with tally.pairing.watching(), Run(stage, batch, {}) as dense, Run(stage, batch, changes) as pruned:
            marker = Marker()
            for first, second in zip(dense.operations(), pruned.operations(), strict=False):
                if (first.name, first.site) != (second.name, second.site):
                    break  # The model routes its data, and the two have parted ways.
                if layer := ends.get(marker.see(first)):
                    wanted, got = (_without_padding(run.execute(), batch) for run in (dense, pruned))
                    if wanted.shape == got.shape:
                        errors[layer] += float((got - wanted).square().sum())
                        sizes[layer] += float(wanted.square().sum())
            outputs = dense.finish(), pruned.finish()
        try:
            if is_comparable:
                tally.add(batch, *outputs)
        except ZeroskipError:
            is_comparable = False
    comparison = tally.result() if is_comparable and tally.outputs else None
    return comparison, {layer: math.sqrt(errors[layer] / size) for layer, size in sizes.items() if size > 0}
