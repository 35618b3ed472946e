"""What `zeroskip optimize` reports. A speed-up is never shown without the agreement beside it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from zeroskip._bench.race import Race
from zeroskip._compare import Comparison
from zeroskip._graph.explanation import Explanation
from zeroskip._pruning._summary import PruneReport
from zeroskip._report import Report, format_bytes

_REMEDIES = """\
- With calibration data only, prune less: --pattern 2:4, or unstructured, or a lower
  --sparsity with --budget, or --pattern auto --speedup 1.2.
- With training data, fine-tune it, and pass its state dict as --weights with no --pattern:
    model = zs.to_dense(zs.load(FILE, build_model)).float()
    zs.finetune(model, batches, teacher=dense)"""
_ADVICE = {
    "good": "",
    "fair": f"The loss is noticeable: check the model on your own task. To win it back:\n{_REMEDIES}",
    "poor": f"Do not use this model as it is: it often answers differently from the dense one.\n{_REMEDIES}",
}
_NOT_JUDGED = (
    "Agreement with the dense model was not measured, and pruning without data can ruin a model. Pass "
    "--calibration, which both repairs and judges it."
)


@dataclass(repr=False)
class Optimization(Report):
    model: str
    output: str
    batch: int
    dtype: str
    pruning: PruneReport | None
    """None if the model came pruned."""
    explanation: Explanation
    speed: Race
    file_bytes: int
    comparison: Comparison | None
    judged_on: str | None

    def __post_init__(self) -> None:
        if self.comparison is not None:
            self.comparison = replace(self.comparison, advice=_ADVICE[self.comparison.verdict])

    def to_dict(self) -> dict[str, Any]:
        agreement = self.comparison and self.comparison.agreement
        return {"speedup": self.speed.speedup, "agreement": agreement, **super().to_dict()}

    def parts(self) -> Iterator[RenderableType]:
        yield replace(self.explanation, model_microseconds=None)
        if self.pruning is not None and self.comparison is not None:  # With no data, the summary warns.
            yield from self.pruning.notes
        yield ""
        yield self.speed
        yield ""
        yield from self._summary()

    def _summary(self) -> Iterator[RenderableType]:
        dense_bytes, speedup = self.explanation.dense_bytes, self.speed.speedup
        slower = ": no gain on this device" if speedup <= 1 else ""
        yield Text(f"{self.model}, batch {self.batch}, {self.dtype}", style="bold")
        yield f"Speed:     {speedup:.2f}x the fastest dense run above{slower}"
        yield (
            f"Size:      {format_bytes(self.file_bytes)} in {self.output}, "
            f"{self.file_bytes / dense_bytes:.0%} of the dense {format_bytes(dense_bytes)}"
        )
        if self.comparison is not None:
            yield from self._agreement(self.comparison)
        elif self.pruning is not None:
            yield Text(_NOT_JUDGED, style="bold red")
        else:
            yield "Agreement: nothing more was pruned, so the results are those of the given weights"

    def _agreement(self, comparison: Comparison) -> Iterator[RenderableType]:
        figure = f"relative error {comparison.relative_error:.3g}"
        if comparison.agreement is not None:
            figure = f"{comparison.agreement:.1%} (KL divergence {comparison.kl_divergence:.3g})"
        reference = "the dense model" if self.pruning else "the given weights"
        yield f"Agreement: {comparison.verdict}, {figure} against {reference}, on {self.judged_on}"
        if comparison.advice:
            yield Text(comparison.advice, style="bold red" if comparison.verdict == "poor" else "yellow")
