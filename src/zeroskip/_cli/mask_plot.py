"""Pictures of a model's masks."""

from pathlib import Path

import torch
from torch import Tensor, nn

from zeroskip._cli.options import check_output
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._formats import pack
from zeroskip._graph.inspection import InspectedLayer, Inspection
from zeroskip._layers import find_layers
from zeroskip._patterns import as_matrix

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PANELS = 60
_PANELS_A_ROW = 5
# A corner this large shows single weights, where a scaled-down whole would be an even grey.
_CORNER = 256


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ZeroskipError(f"cannot draw into {path}. Its name must end in {', '.join(_SUFFIXES)}.")
    check_output(path)
    require("matplotlib.figure")


def plot_masks(model: nn.Module, report: Inspection, path: Path) -> None:
    """One panel for each pruned layer, or for an even choice of them if there are many."""
    candidates = [layer for layer in report.layers if layer.pattern != "dense"] or report.layers
    shown = candidates[:: -(-len(candidates) // _MOST_PANELS)]
    weights = {layer.name: layer.weight for layer in find_layers(model)}
    columns = min(_PANELS_A_ROW, len(shown))
    rows = -(-len(shown) // columns)
    figure = require("matplotlib.figure").Figure((max(3 * columns, 8), 3 * rows + 0.6), layout="constrained")
    figure.suptitle(
        f"Kept weights are dark. {len(shown)} of {len(report.layers)} layers, each by its first {_CORNER} "
        "rows and columns.\nThe rows of a shuffled layer are sorted into their groups.",
        fontsize=10,
    )
    for index, layer in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.imshow(
            corner(weights[layer.name], layer).numpy(),
            cmap="Blues",
            vmin=0,
            vmax=1,
            interpolation="none",
            aspect="auto",
        )
        title = (
            f"{layer.name}\n{'x'.join(map(str, layer.shape))}, {layer.pattern}, {layer.sparsity:.0%} zeros"
        )
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.tick_params(labelsize=7)
    figure.savefig(path, dpi=130)


def corner(weight: Tensor, layer: InspectedLayer) -> Tensor:
    kept = as_matrix(weight) != 0
    if layer.pattern.startswith("shuffled"):
        order = pack(weight, layer.pattern)._parts["rows"].flatten()
        kept = kept[order[order >= 0]]
    return kept[:_CORNER, :_CORNER].to("cpu", torch.float32)
