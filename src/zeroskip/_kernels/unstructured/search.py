"""Lists the ways in which tiled.cu could run a layer, and guesses the time of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from zeroskip._kernels.ranking import overlapped
from zeroskip._kernels.unstructured.tiled import Mapping, Tiled, merged_groups, tile_axes, tile_counts
from zeroskip._kernels.unstructured.tiles import FARTHEST_PLACE, MOST_ROW_PADDING, Triple, tile_shapes
from zeroskip._kernels.unstructured.work import Work

# The compiled mappings: for each number of lanes, its loads and passes.
_SCALAR = {32: [(2, 1), (4, 1), (4, 4), (7, 1), (7, 2), (7, 4)], 1: [(1, 1), (7, 1), (14, 1), (28, 1)]}
_FLOAT = {
    16: [(7, 2)],
    8: [(7, 2), (7, 1), (4, 1), (2, 1), (1, 1)],
    32: [(7, 2), (2, 4), (1, 4), (4, 4)],
    1: [(1, 1), (7, 1)],
}
_HALF = {32: [(2, 4), (1, 8), (1, 2)], 16: [(2, 4)], 8: [(7, 1), (4, 2), (2, 1), (1, 1)], 1: [(1, 1), (2, 1)]}

_SHAPES_TRIED = 4


def mappings(dtype: torch.dtype) -> list[Mapping]:
    return [
        Mapping(is_vector, lanes, *rest)
        for is_vector, table in ((False, _SCALAR), (True, _FLOAT if dtype == torch.float32 else _HALF))
        for lanes, shapes in table.items()
        for rest in shapes
    ]


class Rates(NamedTuple):
    """Clocks for one of each, from timings on an H200. `launch` is microseconds, the next three factors."""

    launch: float = 1.3
    spread: float = 0.66
    conflicts: float = 1.4
    vector_conflicts: float = 1.2
    read: float = 0.98
    step: float = 0.29
    issue: float = 0.23
    step_latency: float = 8.3
    instruction_latency: float = 2.6
    cell: float = 0.15
    short_run: float = 0.62
    element: float = 0.18
    list_byte: float = 0.01
    memory_byte: float = 0.00022
    first_byte: float = 0.024
    stage: float = 700
    tail: float = 4.6
    output: float = 0.067
    split: float = 0.21
    block: float = 1700


_CLOCKS = 1900
"""In a microsecond."""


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
    plane = depth * rows * (columns + padding) + (mapping.lanes == 1)
    return Shape(tiles, depth * rows * columns, tile, plane)


def _best_shapes(work: Work, mapping: Mapping) -> list[Shape]:
    batch, _, height, width = work.problem.unpooled_shape
    wide = mapping.wide(work.problem.dtype)
    tiles = tile_shapes(math.ceil(batch / wide), (height, width), mapping.lanes * mapping.loads)
    shapes = {_shape_of(work, mapping, (depth * wide, rows, columns)) for depth, rows, columns in tiles}
    # A cell costs about a tenth as much to load as an output to compute.
    in_order = sorted(shapes, key=lambda s: (s.tiles * (10 * mapping.lanes * mapping.loads + s.cells), s))
    return [shape for shape in in_order if _reach(work, shape.tile) <= FARTHEST_PLACE][:_SHAPES_TRIED]


def _reach(work: Work, tile: Triple) -> int:
    return max(max(axis.inputs) for axis in tile_axes(work.problem, tile))


def _with_stages(work: Work, config: Tiled, shape: Shape) -> Iterator[Tiled]:
    """With stages that fill shared memory, and with stages that leave room for a second block."""
    problem, mapping = work.problem, config.mapping
    taps, itemsize = math.prod(problem.filter), problem.dtype.itemsize
    lists, merged = config.filters * config.splits, merged_groups(problem, config.filters)
    planes, channels = shape.plane * mapping.cell_bytes, work.columns // taps * merged
    fixed = 16 * (lists + config.warps * mapping.passes + 34)
    densest = planes + fixed + 2 * itemsize * lists * math.ceil(taps / config.splits)
    places = shape.cells + math.prod(config.tile)
    nonzeros = config.filters * taps * work.density / merged * (1.3 if mapping.lanes == 32 else 1.6)
    for buffers in (2, 3) if work.gpu.is_hopper else (2,):
        config = replace(config, buffers=buffers)
        if config.shared_bytes(problem.dtype, densest, places, channels) > work.gpu.shared_bytes:
            return
        counts = set()
        for room in (work.gpu.shared_bytes, work.gpu.shared_bytes // 2 - 1024):
            room -= 16 * config.filters + 8 * places
            needed = channels * (planes + 2 * itemsize * nonzeros)
            most = (room / buffers - fixed) // (planes + 2 * itemsize * nonzeros)
            counts.add(1 if needed + fixed < room else math.ceil(channels / max(most, 1)))
        for stages in sorted(counts):
            if buffers == 2 or stages > 3:
                yield replace(config, stage_channels=math.ceil(channels / stages))


def guess_microseconds(config: Tiled, work: Work) -> float:
    """From clocks on one multiprocessor. Whatever is busiest sets the time, and the rest add a little."""
    problem, mapping, rates = work.problem, config.mapping, Rates()
    shape, merged = _shape_of(work, mapping, config.tile), merged_groups(problem, config.filters)
    parts = problem.convolution.groups // merged
    filter_blocks = parts * math.ceil(work.rows / parts / config.filters)
    channels, wide = problem.x.shape[1] // parts, mapping.wide(problem.dtype)
    stages = math.ceil(channels / config.stage_channels)
    in_turn = math.ceil(filter_blocks * shape.tiles / work.gpu.multiprocessors)

    # A step is one nonzero of each list that a warp walks.
    kept = work.columns * work.density / stages
    longest = kept + rates.spread * math.sqrt(math.log(max(1, mapping.lists // config.splits)) * kept)
    length = longest / config.splits + 2 / problem.dtype.itemsize
    steps = stages * length * max(1, work.rows / filter_blocks * config.splits / mapping.lists)
    list_bytes = steps * mapping.lists * 2 * problem.dtype.itemsize
    cell_count = channels * shape.cells
    stage_bytes = (cell_count * mapping.cell_bytes + list_bytes) / stages
    held = mapping.passes * mapping.loads * wide
    by_registers = (32 if held <= 16 else 24 if held <= 32 and mapping.loads <= 2 else 16) // config.warps
    by_memory = work.gpu.shared_bytes // (1.1 * min(config.buffers, stages) * stage_bytes)
    resident = max(1, min(in_turn, by_registers, by_memory))

    conflicts = (rates.vector_conflicts if mapping.vector else rates.conflicts) if mapping.lanes == 1 else 1
    run = shape.cells if config.tile[1:] == (1, 1) or not mapping.vector else config.tile[0] / wide
    copies = cell_count * (rates.cell + rates.short_run / run if mapping.vector else rates.element)
    copies *= 0.4 if config.loads_boxes(problem) else 1
    reads = steps * (mapping.loads * mapping.cell_bytes / 4 * conflicts + rates.step) * rates.read
    instructions = mapping.loads * (2 + wide * (2 if wide == 8 else 1)) + 8
    step_latency = rates.step_latency + rates.instruction_latency * instructions
    latency = mapping.passes * length * stages * step_latency
    memory = list_bytes * filter_blocks / in_turn * rates.memory_byte
    busy = overlapped(reads, steps * instructions * rates.issue, latency / resident, memory, power=3)
    meeting = stages * (rates.stage + rates.tail * math.sqrt(length) * instructions)
    meeting *= 1 if config.buffers == 2 else 0.5
    outputs = math.prod(config.tile) * config.filters * (rates.output + rates.split * config.splits)
    alone = (meeting + rates.block + rates.first_byte * stage_bytes) / resident
    return rates.launch + in_turn * (busy + copies + list_bytes * rates.list_byte + outputs + alone) / _CLOCKS
