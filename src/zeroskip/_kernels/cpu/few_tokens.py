"""The weight's order for few_tokens.h, and its launch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._formats.grouping import kept_columns
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.slices import padded_to, slice_rows, stored_values
from zeroskip._kernels.cpu.tiling import LEAST_WORK
from zeroskip._kernels.problem import ACTIVATIONS, Problem, Step
from zeroskip._runtime.native import instruction_set

_MOST_FEATURES = 2**16 - 1


class Bands(NamedTuple):
    """The fields of the same names in layer.h."""

    share: int
    output_rows: Tensor
    starts: Tensor
    columns: Tensor
    values: Tensor


@dataclass(frozen=True)
class FewTokens:
    @staticmethod
    def fits(problem: Problem) -> bool:
        is_product = problem.is_pointwise and problem.convolution.groups == 1
        return is_product and problem.x.shape[2:] == (1, 1) and problem.x.shape[1] <= _MOST_FEATURES

    def prepare(self, problem: Problem, weight: PackedWeight) -> Step:
        lanes = instruction_set().lanes
        bands = weight._derive(("cpu bands", lanes), lambda: _arrange(weight, lanes))
        tokens, features, _, _ = problem.x.shape
        count = len(bands.output_rows)
        work = tokens * (bands.columns.numel() + bands.values.numel() / 4 + 1) / count
        return library.native_step(
            "run_few_tokens",
            library.FewTokens,
            x=problem.x,
            y=problem.y,
            residual=problem.residual,
            tokens=tokens,
            features=features,
            activation=ACTIVATIONS.index(problem.activation),
            bands=count,
            grain=math.ceil(LEAST_WORK / work),
            **bands._asdict(),
        )


def _arrange(weight: PackedWeight, lanes: int) -> Bands:
    matrix = weight._to_matrix()
    mask, features = matrix != 0, matrix.shape[1]
    # Gathering one input costs about as much as streaming two values.
    options = (slice_rows(weight, 1, share)[0] for share in (1, 4, lanes))
    rows = min(options, key=lambda rows: stored_values(mask, rows) * (1 + 2 / rows.shape[1]))
    share, slices = rows.shape[1], lanes // rows.shape[1]

    # A band is as long as its longest slice, so slices of like length go together. Long and short bands
    # then take turns, which gives every thread the same work.
    rows = padded_to(slices, rows)
    kept = kept_columns(mask, rows)
    counts = kept.sum(1)
    order = counts.argsort(stable=True).view(-1, slices)
    order = torch.stack([order, order.flip(0)], 1).flatten(0, 1)[: len(order)].flatten()
    rows, counts = rows[order], counts[order]
    starts = F.pad(counts.view(-1, slices).amax(1).cumsum(0), (1, 0))

    owner, column = kept[order].nonzero(as_tuple=True)
    rank = torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]
    place = (starts[owner // slices] + rank) * slices + owner % slices
    columns = column.new_full((int(starts[-1]) * slices,), features)
    columns[place] = column
    values = matrix.new_zeros(len(columns), share, dtype=torch.float32)
    values[place] = matrix[rows[owner], column[:, None]].float().masked_fill_(rows[owner] < 0, 0)
    return Bands(share, rows.int().view(-1, lanes), starts, columns.to(torch.uint16), values)
