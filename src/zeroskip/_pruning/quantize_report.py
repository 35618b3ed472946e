"""The report of `quantize`."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from zeroskip._model.compare import Comparison
from zeroskip._report import Report, table


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    precision: str
    """"float" for a layer that is not rounded."""
    input: str
    """"static" for a fixed range, "dynamic" for one that each token or image sets, or "float"."""
    error: float | None
    """What the layer's own rounding changes in its product, relative to it, on calibration data."""
    reason: str
    """Why it was left as it is, or what was special about it."""


@dataclass(repr=False)
class QuantizeReport(Report):
    layers: list[QuantizedLayer]
    precision: str
    method: str
    """"nearest" or "second-order"."""
    share: float
    """The share of the layers' weights that is in eight bits."""
    shortcuts: int
    """How many feature maps that additions read are rounded too."""
    agreement: float | None
    comparison: Comparison | None
    """With the model in floating point, on calibration data that was kept out of the fit."""
    notes: list[str]

    def parts(self) -> Iterator[RenderableType]:
        rows = [
            (x.name, x.precision, x.input, "" if x.error is None else f"{x.error:.3f}", x.reason)
            for x in self.layers
        ]
        yield table(("layer", "precision", "input", "error", "note"), rows, right=("error",))
        count = sum(layer.precision != "float" for layer in self.layers)
        yield ""
        yield (
            f"Quantized {count} of {len(self.layers)} layers ({self.precision}, {self.method}), "
            f"which hold {self.share:.1%} of the layers' weights."
        )
        if self.shortcuts:
            yield f"{self.shortcuts} shortcuts are rounded too, so that feature maps can stay in eight bits."
        yield from self.notes
        if self.comparison is not None:
            yield "On calibration data that was kept out of the fit:"
            yield self.comparison
