"""Pictures of a model's masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from zeroskip._cli.output import say
from zeroskip._cli.targets import check_output
from zeroskip._extras import require
from zeroskip._formats import store
from zeroskip._formats.patterns import as_matrix
from zeroskip._model.layers import Layer, find_layers
from zeroskip._report import printable

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PANELS = 60
_PANELS_A_ROW = 5
# A corner this large shows single weights, where a scaled-down whole would be an even grey.
_CORNER = 256


class Panel(NamedTuple):
    name: str
    caption: str
    kept: Tensor


def mask_panels(model: nn.Module, reported: Sequence[Any]) -> list[Panel]:
    """One for each pruned layer of a report, or for an even choice of them if there are many."""
    candidates = [layer for layer in reported if layer.pattern != "dense"] or reported
    layers = {layer.name: layer for layer in find_layers(model)}
    shown = candidates[:: max(1, -(-len(candidates) // _MOST_PANELS))]
    return [_panel(layers[each.name], each.pattern, each.sparsity) for each in shown]


def describe_panels(panels: Sequence[Panel]) -> str:
    return (
        f"Kept weights are dark. {len(panels)} layers, each by its first {_CORNER} rows and columns.\n"
        "The rows of a shuffled layer are sorted into their groups."
    )


def check_plot_path(path: Path, inputs: Sequence[Path]) -> None:
    check_output(path, _SUFFIXES, inputs)
    require("matplotlib.figure")


def plot_masks(panels: Sequence[Panel], path: Path) -> None:
    columns = min(_PANELS_A_ROW, len(panels))
    rows = -(-len(panels) // columns)
    figure = require("matplotlib.figure").Figure((max(3 * columns, 8), 3 * rows + 0.6), layout="constrained")
    figure.suptitle(describe_panels(panels), fontsize=10)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.imshow(panel.kept.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.set_title(f"{printable(panel.name)}\n{panel.caption}", fontsize=8, parse_math=False)
        axes.tick_params(labelsize=7)
    figure.savefig(path, dpi=130)
    say(f"Drew the masks into {path}.")


def _panel(layer: Layer, pattern: str, sparsity: float) -> Panel:
    weight = layer.weight.clone()  # Unpacks a packed layer's.
    kept = as_matrix(weight) != 0
    if pattern.startswith("shuffled"):
        order = store(weight, pattern).parts["rows"].flatten()
        kept = kept[order[order >= 0]]
    caption = f"{'x'.join(map(str, weight.shape))}, {pattern}, {sparsity:.0%} zeros"
    return Panel(layer.name or "(the model)", caption, kept[:_CORNER, :_CORNER].to("cpu", copy=True))
