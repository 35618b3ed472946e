"""The host's half of gathered_input.cuh: how x is viewed and loaded, and where its cells lie."""

import math
from dataclasses import replace
from typing import NamedTuple

from zeroskip._kernels.layout import ALIGNMENT, Strided, round_up
from zeroskip._kernels.problem import Problem

PATCHES = 8
"""In a block. A cell holds one input pixel of each."""


class Axis(NamedTuple):
    """The inputs of a patch along its rows or its columns."""

    cells: int
    unit: int
    """Input pixels from one cell to the next."""
    output_cells: int
    tap_cells: int
    """Cells from one output to the next, and from one tap to the next."""

    @classmethod
    def of(cls, outputs: int, taps: int, stride: int, dilation: int) -> "Axis":
        stride, dilation = stride * (outputs > 1), dilation * (taps > 1)
        unit = math.gcd(stride, dilation) or 1
        cells = ((outputs - 1) * stride + (taps - 1) * dilation) // unit + 1
        return cls(cells, unit, stride // unit, dilation // unit)


class Planes(NamedTuple):
    """A stage of the input in shared memory, counted in cells."""

    rows: Axis
    columns: Axis
    channels: int

    @property
    def cells(self) -> int:
        return self.rows.cells * self.columns.cells

    @property
    def pitch(self) -> int:
        """Odd, so that the columns of a weight spread evenly over the banks."""
        return self.cells | 1

    @property
    def gap(self) -> int:
        """After every 8 planes."""
        return max(1, 64 // self.channels)

    @property
    def zeros_at(self) -> int:
        return round_up(self.channels * self.pitch + self.channels // 8 * self.gap, 8)

    @property
    def end(self) -> int:
        return self.zeros_at + round_up(self.cells + 7, 8)


class Loads(NamedTuple):
    """The adjacent elements that one load of x takes."""

    channels: int
    samples: int

    @classmethod
    def of(cls, problem: Problem) -> "Loads":
        x = problem.x
        if has_runs(x, problem.group_channels, ALIGNMENT):
            return cls(ALIGNMENT, 1)
        return cls(1, math.gcd(PATCHES, x.shape[0], *x.strides[1:]) if x.aligned and x.strides[0] == 1 else 1)


def in_rows(problem: Problem) -> Problem:
    """A pointwise layer with its positions in one row. Where they are adjacent, a few become the batch."""
    problem = problem.in_one_row((0, 2, 3), (2, 3, 0), (2, 3))
    batch, _, height, width = problem.x.shape
    samples = math.gcd(PATCHES, width, problem.x.strides[1])
    if not problem.is_pointwise or problem.pool or (batch, height, problem.x.strides[3]) != (1, 1, 1):
        return problem

    def folded(place: Strided) -> Strided:
        shape, (_, channel, _, column) = (samples, place.shape[1], 1, width // samples), place.strides
        return Strided.of(shape, (column, channel, 0, samples * column), place.aligned)

    residual = problem.residual and folded(problem.residual)
    return replace(problem, x=folded(problem.x), y=folded(problem.y), residual=residual)


def has_runs(place: Strided, channels: int, run: int) -> bool:
    """Whether groups of so many channels come in aligned runs of adjacent ones."""
    return place.is_in_runs(1, run) and channels % run == 0
