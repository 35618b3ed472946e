"""Lists the ways in which tiled.cu could run a layer, and guesses the time of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from zeroskip._kernels.tetris.tiled import Mapping, Tiled, merged_groups, tile_axes, tile_counts
from zeroskip._kernels.tetris.tiles import MOST_ROW_PADDING, Triple, tile_shapes
from zeroskip._kernels.tetris.work import Work

_SCALAR = [
    (32, 2, 1),
    (32, 4, 1),
    (32, 4, 4),
    (32, 7, 1),
    (32, 7, 2),
    (32, 7, 4),
    (1, 1, 1),
    (1, 7, 1),
    (1, 14, 1),
    (1, 28, 1),
]
_FLOAT = [
    (8, 13, 1),
    (8, 7, 2),
    (8, 7, 1),
    (8, 4, 1),
    (8, 2, 1),
    (8, 1, 1),
    (32, 2, 8),
    (32, 1, 4),
    (32, 4, 4),
    (1, 1, 1),
    (1, 7, 1),
]
_HALF = [
    (32, 2, 4),
    (32, 1, 8),
    (32, 1, 2),
    (16, 2, 4),
    (8, 7, 1),
    (8, 4, 2),
    (8, 2, 1),
    (8, 1, 1),
    (1, 1, 1),
    (1, 2, 1),
]

_SHAPES_TRIED = 4


def mappings(dtype: torch.dtype) -> list[Mapping]:
    vectors = _FLOAT if dtype == torch.float32 else _HALF
    return [*(Mapping(False, *each) for each in _SCALAR), *(Mapping(True, *each) for each in vectors)]


class Shape(NamedTuple):
    """A tile with the sizes that follow from it."""

    tiles: int
    cells: int
    tile: Triple
    plane: int
    """At most."""


def tiled_configs(work: Work, mapping: Mapping) -> Iterator[Tiled]:
    problem = work.problem
    if mapping.vector and problem.x.shape[0] == 1:
        return
    for shape in _best_shapes(work, mapping):
        for warps in (16, 8, 4):
            for splits in (2**i for i in range((warps * mapping.lists).bit_length())):
                config = Tiled(mapping, shape.tile, warps, splits, 1)
                if splits > 1 and work.columns * work.density < 4 * splits:
                    break
                yield from _with_stages(work, config, shape)
                blocks = shape.tiles * work.rows / config.filters
                if blocks > 2 * work.gpu.multiprocessors and config.filters <= work.rows:
                    break


def _shape_of(work: Work, mapping: Mapping, tile: Triple) -> Shape:
    rows, columns = (len(axis.inputs) for axis in tile_axes(work.problem, tile))
    depth = tile[0] // mapping.wide(work.problem.dtype)
    padding = MOST_ROW_PADDING if tile[1] > 1 else 0
    tiles = math.prod(tile_counts(work.problem, tile))
    return Shape(
        tiles, depth * rows * columns, tile, depth * rows * (columns + padding) + (mapping.lanes == 1)
    )


def _best_shapes(work: Work, mapping: Mapping) -> list[Shape]:
    batch, _, height, width = work.problem.unpooled_shape
    wide = mapping.wide(work.problem.dtype)
    tiles = tile_shapes(math.ceil(batch / wide), (height, width), mapping.lanes * mapping.loads)
    shapes = {_shape_of(work, mapping, (depth * wide, rows, columns)) for depth, rows, columns in tiles}
    # A cell costs about a tenth as much to load as an output to compute.
    in_order = sorted(shapes, key=lambda s: (s.tiles * (10 * mapping.lanes * mapping.loads + s.cells), s))
    return in_order[:_SHAPES_TRIED]


def _with_stages(work: Work, config: Tiled, shape: Shape) -> Iterator[Tiled]:
    """With stages that fill shared memory, and with stages that leave room for a second block."""
    problem, mapping = work.problem, config.mapping
    taps, itemsize = math.prod(problem.filter), problem.dtype.itemsize
    lists, merged = config.filters * config.splits, merged_groups(problem, config.filters)
    planes, channels = shape.plane * mapping.cell_bytes, work.columns // taps * merged
    fixed = 16 * (lists + config.warps * mapping.passes + 34)
    densest = planes + fixed + 2 * itemsize * lists * math.ceil(taps / config.splits)
    if config.shared_bytes(problem.dtype, densest) > work.gpu.shared_bytes:
        return
    nonzeros = config.filters * taps * work.density / merged * (1.3 if mapping.lanes == 32 else 1.6)
    counts = set()
    for room in (work.gpu.shared_bytes, work.gpu.shared_bytes // 2 - 1024):
        most = (room / 2 - 8 * config.filters - fixed) // (planes + 2 * itemsize * nonzeros)
        counts.add(math.ceil(channels / max(most, 1)))
    for stages in sorted(counts):
        yield replace(config, stage_channels=math.ceil(channels / stages))


def guess_microseconds(config: Tiled, work: Work) -> float:
    problem, mapping = work.problem, config.mapping
    shape, taps = _shape_of(work, mapping, config.tile), math.prod(problem.filter)
    merged = merged_groups(problem, config.filters)
    parts = problem.convolution.groups // merged
    filter_blocks = parts * math.ceil(work.rows / parts / config.filters)
    filters, channels = work.rows / filter_blocks, work.columns // taps * merged
    stages = math.ceil(channels / config.stage_channels)
    in_turn = math.ceil(filter_blocks * shape.tiles / work.gpu.multiprocessors)
    wide, itemsize = mapping.wide(problem.dtype), problem.dtype.itemsize

    nonzeros = filters * work.columns * work.density
    length = work.columns * work.density / stages / config.splits
    in_step = max(1, mapping.lists // config.splits)
    padding = 1 + (math.sqrt(math.log(in_step) * length * config.splits) / config.splits + 1) / length
    walks = max(nonzeros / mapping.lists, length * stages)
    wavefronts = walks * (mapping.loads * mapping.cell_bytes / 4 * (2 if mapping.lanes == 1 else 1) + 0.5)
    instructions = mapping.loads * (2 + wide * (2 if wide == 8 else 1)) + 8
    issue = walks * padding * instructions / 3.4
    latency = mapping.passes * length * stages * padding * (45 + 1.2 * instructions)
    copies = channels * shape.cells / 32 * (4 if mapping.vector else 3)
    loaded = (channels * shape.cells * wide + 2 * nonzeros * padding) * itemsize / 36
    loaded = max(loaded, work.rows * work.columns * work.density * padding * 2 * itemsize / 1600 / in_turn)
    outputs = math.prod(config.tile) * config.filters / 32 * (5 + config.splits)
    resident = min(in_turn, 2 if config.warps < 16 or mapping.passes * mapping.loads * wide <= 16 else 1)
    busy = _overlapped(
        wavefronts + copies, issue + copies, latency / resident, loaded, stages * 1300 / resident
    )
    return 1.5 + in_turn * (busy + outputs + (loaded / stages + 150 * stages + 2200) / resident) / 1850


def _overlapped(*times: float) -> float:
    return float(sum(time**4 for time in times) ** 0.25)
