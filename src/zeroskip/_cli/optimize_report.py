"""What `zeroskip optimize` reports. A speed-up is never shown without the agreement beside it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from zeroskip._bench.whole import Race
from zeroskip._cli.page import Headline
from zeroskip._graph.explanation import Explanation
from zeroskip._model.compare import Comparison
from zeroskip._pruning.quantize_report import QuantizeReport
from zeroskip._pruning.summary import PruneReport
from zeroskip._report import Report, format_bytes

_PRUNE_LESS = "\n- Prune to fewer zeros: with a lower --sparsity or --speedup, or more layers in --exclude."
_ROUND_LESS = "\n- Round less: with more --samples, more layers in --exclude, or --precision int8-weights."
_FINETUNE = """
- With training data, fine-tune it, zs.save it, and pass that as --weights with no --pattern or --precision:
    model = zs.to_dense(zs.load(FILE, build_model)).float()
    zs.finetune(model, batches, {})"""
_ROUNDING = (
    "Nothing was pruned, so rounding is the cause. Try --dtype float32, or weights that are not quantized."
)
_NOT_JUDGED = (
    "Agreement with the dense model was not measured, and {} without data can ruin a model. Pass "
    "--calibration, which both repairs and judges it."
)


@dataclass(repr=False)
class Optimization(Report):
    model: str
    output: str
    batch: int
    dtype: str
    pruning: PruneReport | None
    """None if the model came pruned, or is only quantized."""
    quantization: QuantizeReport | None
    explanation: Explanation
    speed: Race
    file_bytes: int
    comparison: Comparison | None
    judged_on: str | None

    def __post_init__(self) -> None:
        if self.comparison is not None:
            remedies = (_PRUNE_LESS, _FINETUNE) if self.pruning else (_ROUNDING, "")
            if self.quantization:
                remedies = (_PRUNE_LESS * bool(self.pruning) + _ROUND_LESS, _FINETUNE)
            self.comparison = replace(self.comparison, advice=self.comparison.advise(*remedies))

    def to_dict(self) -> dict[str, Any]:
        agreement = self.comparison and self.comparison.agreement
        return {"speedup": self.speed.speedup, "agreement": agreement, **super().to_dict()}

    @property
    def title(self) -> str:
        rounded = f" and {self.quantization.precision}" if self.quantization else ""
        return f"{self.model}, batch {self.batch}, {self.dtype}{rounded}"

    @property
    def _is_changed(self) -> bool:
        return self.pruning is not None or self.quantization is not None

    def parts(self) -> Iterator[RenderableType]:
        yield from (*self._layers(), "", self.speed, "", Text(self.title, style="bold"))
        for label, figure, detail in self.headlines():
            yield f"{label + ':':11}{figure} {detail}"
        yield from self._warnings()

    def sections(self) -> dict[str, Iterator[RenderableType]]:
        return {"": self._warnings(), "Whole model": iter([self.speed]), "Layers": self._layers()}

    def headlines(self) -> list[Headline]:
        dense_bytes, speedup = self.explanation.dense_bytes, self.speed.speedup
        slower = ": no gain on this device" if speedup <= 1 else ""
        share = f"{self.file_bytes / dense_bytes:.0%} of the dense {format_bytes(dense_bytes)}"
        return [
            Headline("Speed", f"{speedup:.2f}x", f"the fastest dense run{slower}"),
            Headline("Size", format_bytes(self.file_bytes), f"in {self.output}, {share}"),
            Headline("Agreement", *self._agreement()),
        ]

    def _layers(self) -> Iterator[RenderableType]:
        yield replace(self.explanation, model_microseconds=None)
        if self.pruning is not None and self.comparison is not None:  # With no data, the summary warns.
            yield from self.pruning.notes
        if (rounded := self.quantization) is not None:
            count = sum(layer.precision != "float" for layer in rounded.layers)
            yield (
                f"Quantized {count} of {len(rounded.layers)} layers to {rounded.precision} "
                f"({rounded.method}), which hold {rounded.share:.1%} of the layers' weights."
            )

    def _agreement(self) -> tuple[str, str]:
        comparison = self.comparison
        if comparison is None and not self._is_changed:
            return "unchanged", "from the given weights, since nothing more was pruned"
        if comparison is None:
            return "unknown", "without --calibration"
        reference = "the dense model" if self._is_changed else "the given weights"
        against = f"against {reference}, on {self.judged_on}"
        return comparison.verdict, f"at {comparison.figure()}, {against}"

    def _warnings(self) -> Iterator[RenderableType]:
        comparison = self.comparison
        if comparison is None and self._is_changed:
            yield Text(_NOT_JUDGED.format("pruning" if self.pruning else "quantizing"), style="bold red")
        elif comparison is not None:
            yield from comparison.remarks()
