"""What `zeroskip optimize` reports. A speed-up is never shown without the loss beside it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from zeroskip._bench.whole import Race
from zeroskip._cli.page import Headline
from zeroskip._graph.explanation import Explanation
from zeroskip._model.compare import Comparison
from zeroskip._model.intervals import CONFIDENCE
from zeroskip._model.scores import Score
from zeroskip._optimize.report import SearchReport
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
    "--data, which both repairs and judges it."
)


@dataclass(repr=False)
class Optimization(Report):
    model: str
    output: str
    batch: int
    dtype: str
    search: SearchReport | None
    pruning: PruneReport | None
    """None after a search, and if the model came pruned or is only quantized."""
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
        found = super().to_dict()
        judge = found["search"]["chosen"] if self.search else found["comparison"]
        return {
            "speedup": self.speed.speedup,
            "agreement": agreement,
            "score": judge and judge["score"],
            **found,
        }

    @property
    def _score(self) -> Score | None:
        """Unless it would only repeat the agreement."""
        if self.search is not None:
            return self.search.chosen.score
        score = self.comparison.score if self.comparison else None
        return score if score and score.name in ("top-1", "perplexity") else None

    @property
    def title(self) -> str:
        recipe = self.search.chosen if self.search else self.quantization
        rounded = f" and {recipe.precision}" if recipe and recipe.precision else ""
        return f"{self.model}, batch {self.batch}, {self.dtype}{rounded}"

    @property
    def _is_changed(self) -> bool:
        return self.pruning is not None or self.quantization is not None

    def parts(self) -> Iterator[RenderableType]:
        yield from self._layers()
        yield from ("", self.search) if self.search else ()
        yield from ("", self.speed, "", Text(self.title, style="bold"))
        for label, figure, detail in self.headlines():
            yield f"{label + ':':10} {figure} {detail}"
        yield from self._warnings()

    def sections(self) -> dict[str, Iterator[RenderableType]]:
        first = {"Recipes": self.search.parts()} if self.search else {"": self._warnings()}
        return {**first, "Whole model": iter([self.speed]), "Layers": self._layers()}

    def headlines(self) -> list[Headline]:
        dense_bytes, speedup = self.explanation.dense_bytes, self.speed.speedup
        slower = ": no gain on this device" if speedup <= 1 else ""
        share = f"{self.file_bytes / dense_bytes:.0%} of the dense {format_bytes(dense_bytes)}"
        return [
            Headline("Speed", f"{speedup:.2f}x", f"the fastest dense run{slower}"),
            Headline("Size", format_bytes(self.file_bytes), f"in {self.output}, {share}"),
            *([] if self._score is None else [_score_headline(self._score)]),
            *([] if self.search else [Headline("Agreement", *self._agreement())]),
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
            return "unknown", "without --data"
        reference = "the dense model" if self._is_changed else "the given weights"
        against = f"against {reference}, on {self.judged_on}"
        return comparison.verdict, f"at {comparison.figure()}, {against}"

    def _warnings(self) -> Iterator[RenderableType]:
        comparison = self.comparison
        if comparison is None and self._is_changed:
            yield Text(_NOT_JUDGED.format("pruning" if self.pruning else "quantizing"), style="bold red")
        elif comparison is not None:
            yield from comparison.remarks()


def _score_headline(score: Score) -> Headline:
    detail = f"against {score.reference:.2f} dense, on {score.samples:,} samples: "
    detail += f"a drop of {score.drop:.2f} {score.unit}"
    if score.interval is not None:
        detail += f" ({CONFIDENCE:.0%} interval {score.interval[0]:.2f} to {score.interval[1]:.2f})"
    return Headline(score.name.capitalize(), f"{score.value:.2f}", detail)
