"""The weight's order for one_token.h, and its launch.

A band is as many rows as a vector has lanes, and in each step every row of it takes one load of the input.
The kernel first copies the input into a table. For a paired weight the table goes on with the columns in
further orders, 0 2 4 .. 1 3 5 .., then 0 3 6 .. 1 4 7 .., and so on for as long as it fits the L1 cache.
Any two columns that are close then lie side by side somewhere, and one load brings both.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._formats.grouping import kept_columns
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.slices import in_parts, slice_rows
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.native import instruction_set

_MOST_FEATURES = 2**16 - 2
_TABLE_FLOATS = 6200
_WIDEST_GAP = 8
# The sorted bands are dealt into this many hands, so that every thread gets long ones and short ones.
_HANDS = 8


class Bands(NamedTuple):
    """The fields of the same names in layer.h."""

    share: int
    paired: bool
    orders: Tensor
    output_rows: Tensor
    starts: Tensor
    places: Tensor
    values: Tensor


@dataclass(frozen=True)
class OneToken:
    @staticmethod
    def fits(problem: Problem) -> bool:
        is_product = problem.is_pointwise and problem.convolution.groups == 1
        return is_product and problem.x.positions == 1 and problem.x.shape[1] <= _MOST_FEATURES

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        lanes = instruction_set().lanes
        bands = weight.derive(("cpu bands", lanes), lambda: _arrange(weight, lanes))
        count = len(bands.output_rows)
        work = (bands.places.numel() + bands.values.numel() / 4) / count + lanes
        return library.native_step(
            "run_one_token",
            library.OneToken,
            x=problem.x,
            y=problem.y,
            residual=problem.residual,
            features=problem.x.shape[1],
            activation=library.ACTIVATIONS.index(problem.activation),
            reordered=len(bands.orders),
            bands=count,
            grain=math.ceil(library.LEAST_WORK / work),
            **bands._asdict(),
        )


def _arrange(weight: StoredWeight, lanes: int) -> Bands:
    matrix = weight.to_matrix()
    mask, features = matrix != 0, matrix.shape[1]
    kept = int(mask.count_nonzero())
    widest_gap = max(1, min(_WIDEST_GAP, _TABLE_FLOATS // features))
    # Two values for each load, of which the second is a zero unless the next column is close.
    paired_values = 2 * kept / (2 - (1 - kept / mask.numel()) ** widest_gap)

    options = [slice_rows(weight, 1, share)[0] for share in (1, 4, lanes)]
    # Gathering one input costs about as much as streaming two values.
    costs = [int(kept_columns(mask, rows).count_nonzero()) * (rows.shape[1] + 2) for rows in options]
    paired = 2 * paired_values < min(costs)
    rows = options[0 if paired else costs.index(min(costs))]
    return _in_bands(matrix, rows.where(rows >= 0, rows[:, :1]), lanes, widest_gap if paired else 0)


def _in_bands(matrix: Tensor, rows: Tensor, lanes: int, widest_gap: int) -> Bands:
    """A lane that is left over repeats another of its band. With no gap allowed, nothing is paired."""
    share, features, paired = rows.shape[1], matrix.shape[1], widest_gap > 0
    mask, (orders, table_places) = matrix != 0, _orders(features, widest_gap, lanes)

    def entries(some: Tensor) -> tuple[Tensor, ...]:
        owner, column = kept_columns(mask, some).nonzero(as_tuple=True)
        values = matrix[some[owner], column[:, None]].float()
        if paired:
            owner, column, gap, values = _pair_up(owner, column, values[:, 0], widest_gap)
            column = table_places[gap - 1, column]
        return owner.bincount(minlength=len(some)), column.int(), values

    counts, column, values = in_parts(entries, rows, share * features)
    column, values = F.pad(column, (0, 1), value=features), F.pad(values, (0, 0, 0, 1))

    # A band is as long as its longest slice, so slices of like length go together.
    slices = lanes // share
    order = counts.argsort(stable=True)
    order = torch.cat([order, order[-1:].repeat(-len(order) % slices)]).view(-1, slices)
    order = torch.cat([order[hand::_HANDS] for hand in range(_HANDS)])
    lengths = counts[order].amax(1)
    starts = F.pad(lengths.cumsum(0), (1, 0))
    firsts = counts.cumsum(0) - counts

    def steps(bands: Tensor) -> tuple[Tensor, ...]:
        band = torch.repeat_interleave(longest := counts[bands].amax(1))
        step = (torch.arange(len(band), device="cpu") - (longest.cumsum(0) - longest)[band])[:, None]
        # Padding takes the entry after the last, which is zero times zero.
        entry = (firsts[bands][band] + step).where(step < counts[bands][band], len(column) - 1)
        return column[entry].to(torch.uint16), values[entry]

    output_rows = rows[order].flatten(1).int()
    return Bands(
        share, paired, orders.to(torch.uint16), output_rows, starts, *in_parts(steps, order, lanes * features)
    )


def _orders(features: int, widest_gap: int, lanes: int) -> tuple[Tensor, Tensor]:
    """The columns that follow the input and two zeros in the table, and each column's place for each gap."""
    columns = torch.arange(features, device="cpu")
    orders = [(columns % gap).argsort(stable=True) for gap in range(2, widest_gap + 1)]
    places = [columns, *(order.argsort() + features + 2 + i * features for i, order in enumerate(orders))]
    joined = torch.cat([columns[:0], *orders])
    return F.pad(joined, (0, -len(joined) % lanes)), torch.stack(places)


def _pair_up(row: Tensor, column: Tensor, value: Tensor, widest_gap: int) -> tuple[Tensor, ...]:
    """Joins each entry with the next of its row, if close. Returns row, column, gap and two values."""
    index = torch.arange(len(row), device="cpu")
    gap = F.pad(column.diff(), (0, 1))
    is_close = F.pad(row.diff() == 0, (0, 1)) & (gap <= widest_gap)
    chain_start = index.masked_fill(is_close.roll(1), 0).cummax(0).values
    leads = (index - chain_start) % 2 == 0
    values = torch.stack([value, value.roll(-1).where(is_close, 0)], 1)
    return row[leads], column[leads], gap.where(is_close, 1)[leads], values[leads]
