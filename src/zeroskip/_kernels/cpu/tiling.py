"""The tiled kernel's geometry.

The output's positions are strung into a *line*, which is cut into vectors. A *tile* is a few vectors whose
sums stay in registers. Its input, for one block of channels, is copied into a *panel* that fits the L1
cache. Every tap finds the tile's input there as adjacent, aligned vectors, because the panel holds one
shifted *copy* for each tap that would shift the lanes.

A flat tile's line runs over samples, rows and columns, so each tap has a copy. A stacked tile's line leaves
the rows out, and the tile is several rows tall. A step down is then a whole number of vectors, and all the
taps in one column of the filter share a copy:

    panel of one channel, for a 3 x 3 filter       left   middle  right
    and a tile of four rows                row -1   .       .       .
                                           row  0   .       .       #      # is what the tap in the middle
                                           row  1   .       .       #      of the right column reads
                                           row  2   .       .       #
                                           row  3   .       .       #
                                           row  4   .       .       .
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.arrangement import Blocking, arrange
from zeroskip._kernels.cpu.slices import Slicing
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Pair, Problem, Step
from zeroskip._runtime.native import instruction_set

MOST_VECTORS = 14
MOST_PLACES = 2**16 - 1

# A chunk is written in squares of one vector's width.
_FEWEST_CHUNK_ROWS = 16


class Panel(NamedTuple):
    copy_shifts: list[Pair]
    row_shifts: list[int]
    taps: list[Pair]
    """Each tap's copy, and its first row there."""


def tilings_held(weight: StoredWeight) -> set["Tiling"]:
    """Those for which a Linear's weight has been arranged."""
    return weight.derive("cpu tilings", set)


@dataclass(frozen=True)
class Tiling:
    rows: int
    """One makes the tile flat."""
    vectors: int
    slicing: Slicing
    panel_bytes: int
    chunk_rows: int = 64
    sums_bytes: int = 256 * 1024

    def panel(self, problem: Problem) -> Panel:
        (stride, _), padding, dilation, _ = problem.convolution
        downs, rights = (
            [tap * step - margin for tap in range(taps)]
            for taps, step, margin in zip(problem.filter, dilation, padding, strict=True)
        )
        if self.rows == 1:
            shifts = [(down, right) for down in downs for right in rights]
            return Panel(shifts, [0], [(copy, 0) for copy in range(len(shifts))])
        # In this order the rows that one tap reads are adjacent at any stride.
        needed = {row * stride + down for row in range(self.rows) for down in downs}
        rows = sorted(needed, key=lambda row: (row % stride, row))
        taps = [(copy, rows.index(down)) for down in downs for copy in range(len(rights))]
        return Panel([(0, right) for right in rights], rows, taps)

    def block_channels(self, problem: Problem, panel: Panel) -> int:
        lanes, channels = instruction_set().lanes, problem.group_channels
        channel_bytes = len(panel.copy_shifts) * len(panel.row_shifts) * self.vectors * lanes * 4
        # Adjacent channels are copied in squares.
        unit = lanes if problem.x.strides[1] == 1 and channel_bytes * lanes <= 4 * self.panel_bytes else 1
        fitting = min(max(unit, self.panel_bytes // channel_bytes), MOST_PLACES * lanes * 4 // channel_bytes)
        unit = unit if fitting >= unit else 1
        blocks = math.ceil(channels / (fitting // unit * unit))
        return min(channels, round_up(math.ceil(channels / blocks), unit))

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        problem = problem.in_one_row((2, 3))  # So that fewer vectors break.
        groups, (batch, filters, height, width) = problem.convolution.groups, problem.y.shape
        panel = self.panel(problem)
        block_channels = self.block_channels(problem, panel)
        channel_pitch = len(panel.row_shifts) * self.vectors
        chunk_rows = min(self.chunk_rows, round_up(filters // groups, _FEWEST_CHUNK_ROWS))
        places = (copy * block_channels * channel_pitch + row * self.vectors for copy, row in panel.taps)
        blocking = Blocking(groups, self.slicing, chunk_rows, block_channels, channel_pitch, tuple(places))
        arrangement = weight.derive(("cpu tiles", blocking), lambda: arrange(weight, blocking))
        if len(weight.shape) == 2:
            tilings_held(weight).add(self)

        lanes, size = instruction_set().lanes, self.rows * self.vectors
        chunks = arrangement.output_rows.shape[1]
        line_height, rows = (height, 1) if self.rows == 1 else (1, height)
        turns = math.ceil(chunks / max(1, self.sums_bytes // (chunk_rows * size * lanes * 4)))
        work = size * (len(arrangement.values) + 4 * filters) / (groups * chunks)
        return library.native_step(
            "run_layer",
            library.Layer,
            x=problem.x,
            y=problem.y,
            residual=problem.residual,
            x_span=problem.x.span,
            height=problem.x.shape[2],
            width=problem.x.shape[3],
            stride_y=problem.convolution.stride[0],
            stride_x=problem.convolution.stride[1],
            activation=library.ACTIVATIONS.index(problem.activation),
            batch=batch,
            line_height=line_height,
            line_width=width,
            samples_run_fastest=samples_run_fastest(problem),
            rows=rows,
            tile_rows=self.rows,
            tile_vectors=self.vectors,
            row_tiles=math.ceil(rows / self.rows),
            line_tiles=math.ceil(batch * line_height * width / (lanes * self.vectors)),
            copies=len(panel.copy_shifts),
            panel_rows=len(panel.row_shifts),
            copy_shifts=torch.tensor(panel.copy_shifts, device="cpu"),
            row_shifts=torch.tensor(panel.row_shifts, device="cpu"),
            groups=groups,
            channels=weight.shape[1],
            block_channels=block_channels,
            blocks=math.ceil(weight.shape[1] / block_channels),
            chunk_slices=chunk_rows // self.slicing.share,
            chunks=chunks,
            chunks_at_once=math.ceil(chunks / turns),
            grain=math.ceil(library.LEAST_WORK / work),
            **self.slicing._asdict(),
            **arrangement._asdict(),
        )


def samples_run_fastest(problem: Problem) -> bool:
    """The line follows the output's memory, or the input's where the output is transposed anyway."""
    if problem.y.shape[2:] == (1, 1):
        return True
    return (problem.x if problem.y.strides[1] == 1 else problem.y).strides[0] == 1
