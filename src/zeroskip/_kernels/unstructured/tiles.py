"""Where an input tile lies in shared memory, and which lane reads which cell: the tables of tiled.cu.

A plane holds one channel of the tile. Its cells are ordered so that an output's cell plus a tap's offset is
the input that the two meet at, whatever the stride and the dilation.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from zeroskip._kernels.problem import Pair

Triple = tuple[int, int, int]
"""Samples, rows and columns."""
Place = tuple[int, int, int, int]
"""The same from the corner of a tile, and an index in shared memory."""

FARTHEST_PLACE = 2**15 - 1


class Axis(NamedTuple):
    inputs: tuple[int, ...]
    """For each cell along the axis, its input's distance from the corner."""
    taps: tuple[int, ...]
    """The cell that each tap meets at the first output. Each later output is one further."""


@lru_cache(maxsize=4096)
def axis_of(outputs: int, taps: int, stride: int, dilation: int) -> Axis:
    """Taps that are a whole number of strides apart share a run of cells, as far as they overlap."""
    inputs: list[int] = []
    places = {}
    for reach in sorted(range(0, taps * dilation, dilation), key=lambda reach: (reach % stride, reach)):
        places[reach] = inputs.index(reach) if reach in inputs else len(inputs)
        del inputs[places[reach] :]
        inputs += range(reach, reach + outputs * stride, stride)
    return Axis(tuple(inputs), tuple(places[tap * dilation] for tap in range(taps)))


@dataclass(frozen=True)
class Tiling:
    """All that the tables and the lists' offsets depend on."""

    tile: Triple
    rows: Axis
    columns: Axis
    wide: int
    """Samples in a cell."""
    lanes: int
    loads: int
    samples_run_fastest: bool
    output_order: Triple
    """The axes of y, slowest first."""
    stores_cells: bool = False
    """Whether an output is a whole cell."""
    may_pad: bool = True
    """The rows of a plane, against bank conflicts."""

    @property
    def phase_lanes(self) -> int:
        """The lanes whose cells shared memory reads at once."""
        return min(self.lanes, 32 if self.wide == 1 else 8)


class Tables(NamedTuple):
    cells: list[Place]
    outputs: list[Place]
    slots: list[int]
    tap_offsets: tuple[int, ...]
    plane: int
    """Cells from one channel to the next."""


MOST_ROW_PADDING = 3


@lru_cache(maxsize=256)
def tables_of(tiling: Tiling) -> Tables:
    samples, height, width = tiling.tile
    sizes = (samples // tiling.wide, len(tiling.rows.inputs), len(tiling.columns.inputs))
    outputs = list(itertools.product(range(sizes[0]), range(height), range(width)))

    def pitches(padding: int) -> Triple:
        if tiling.samples_run_fastest:
            return 1, sizes[2] * sizes[0] + padding, sizes[0]
        return sizes[1] * (sizes[2] + padding), sizes[2] + padding, 1

    def dealt(padding: int) -> tuple[int, int, list[list[int]]]:
        conflicts, phases = _deal([_dot(output, pitches(padding)) for output in outputs], tiling)
        return conflicts, padding, phases

    _, padding, phases = min(map(dealt, range(MOST_ROW_PADDING + 1 if height > 1 and tiling.may_pad else 1)))
    pitch, size = pitches(padding), tiling.phase_lanes
    # A spare lane repeats its neighbour's cell, which costs nothing.
    slots = [cell for phase in phases for cell in (phase + phase[:1] * size + [0] * size)[:size]]
    slot_of = {cell: size * number + i for number, phase in enumerate(phases) for i, cell in enumerate(phase)}
    cells = [
        (u * tiling.wide, tiling.rows.inputs[r], tiling.columns.inputs[c], _dot((u, r, c), pitch))
        for u, r, c in itertools.product(*map(range, sizes))
    ]
    cells.sort(key=lambda cell: cell[3])
    places = [
        (u * tiling.wide + i, r, c, slot_of[_dot((u, r, c), pitch)] * tiling.wide + i)
        for u, r, c in outputs
        for i in range(1 if tiling.stores_cells else tiling.wide)
    ]
    places.sort(key=lambda place: [place[axis] for axis in tiling.output_order])
    taps = [_dot((0, r, c), pitch) for r in tiling.rows.taps for c in tiling.columns.taps]
    # Where each lane has a list of its own, an odd plane spreads the channels over the banks.
    plane = (cells[-1][3] + 1) | (tiling.lanes == 1)
    return Tables(cells, places, slots, tuple(taps), plane)


def _dot(place: Triple, pitch: Triple) -> int:
    return place[0] * pitch[0] + place[1] * pitch[1] + place[2] * pitch[2]


def _deal(cells: list[int], tiling: Tiling) -> tuple[int, list[list[int]]]:
    """Shares out the outputs' cells among the sets of lanes that load at once, and counts the conflicts."""
    size = tiling.phase_lanes
    phases: list[list[int]] = [[] for _ in range(tiling.lanes * tiling.loads // size)]
    taken, left_over = [0] * size, []
    for cell in sorted(cells):
        if taken[cell % size] < len(phases):
            phases[taken[cell % size]].append(cell)
            taken[cell % size] += 1
        else:
            left_over.append(cell)
    for cell in left_over:
        next(phase for phase in reversed(phases) if len(phase) < size).append(cell)
    return len(left_over), phases


def tile_shapes(batch: int, image: Pair, capacity: int) -> Iterator[Triple]:
    """Shapes of at most `capacity` cells that cut the outputs into equal parts. `batch` is in cells."""
    height, width = image
    depths = {min(batch, capacity)} if image == (1, 1) else {min(batch, capacity, 2**i) for i in range(7)}
    for depth in sorted(depths):
        room = capacity // depth
        fewest = math.ceil(width / room)
        widths = {math.ceil(width / (fewest * parts)) for parts in (1, 2, 3, 4, 8)}
        for tile_width in sorted(widths):
            yield depth, math.ceil(height / math.ceil(height / (room // tile_width))), tile_width
