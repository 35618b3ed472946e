"""Configurations and launcher of tiled.cu."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import Grid, divisor_bytes, layer_bytes
from zeroskip._kernels.layout import Strided, round_up
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, aligned_buffer
from zeroskip._kernels.unstructured.lists import Packing, lists_of
from zeroskip._kernels.unstructured.tiles import Axis, Tables, Tiling, Triple, axis_of, tables_of
from zeroskip._kernels.unstructured.work import UnstructuredConfig, held_configs, lane_staging
from zeroskip._runtime.tensor_map import NO_TENSOR, Extent, TensorMap, box_map

_LONGEST_BOX = 256


class Mapping(NamedTuple):
    """The kernel's compile-time constants, which tiled.cu explains."""

    vector: bool
    lanes: int
    loads: int
    passes: int

    @property
    def lists(self) -> int:
        return 32 // self.lanes

    @property
    def cell_bytes(self) -> int:
        return 16 if self.vector else 4

    def wide(self, dtype: torch.dtype) -> int:
        """Samples in a cell."""
        return 16 // dtype.itemsize if self.vector else 1

    def staging(self, problem: Problem) -> Staging:
        x, staging = problem.x, lane_staging(problem)
        if not self.vector:
            return staging
        fits = x.is_in_runs(0, self.wide(problem.dtype))
        return Staging(None if fits else Strided.of(x.shape, aligned_buffer(x.shape).strides), staging.y)


@dataclass(frozen=True)
class Tiled(UnstructuredConfig):
    mapping: Mapping
    tile: Triple
    warps: int
    splits: int
    stage_channels: int
    """At most: a weight whose lists do not fit gets fewer."""
    buffers: int = 2
    orders_banks: bool = True
    groups_filters: bool = True

    @property
    def filters(self) -> int:
        return self.warps * self.mapping.passes * self.mapping.lists // self.splits

    def staging(self, problem: Problem) -> Staging:
        return self.mapping.staging(problem)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {name.upper(): value for name, value in self.mapping._asdict().items()}

    def loads_boxes(self, problem: Problem) -> bool:
        """Whether Hopper's TMA fetches a stage's planes, in place of the threads."""
        axes = [axis.inputs for axis in tile_axes(problem, self.tile)]
        x = problem.x
        return (
            problem.target.is_hopper
            and self.mapping.vector
            and self.mapping.lanes > 1
            and max(self.tile[0], self.stage_channels, *map(len, axes)) <= _LONGEST_BOX
            and all(inputs == tuple(range(len(inputs))) for inputs in axes)
            and all(stride or size == 1 for size, stride in zip(x.shape, x.strides, strict=True))
        )

    def shared_bytes(self, dtype: torch.dtype, stage_bytes: int, places: int, stages: int) -> int:
        mapping = self.mapping
        pitch = mapping.loads * mapping.lanes * mapping.wide(dtype)
        pitch |= mapping.cell_bytes // 4 if mapping.lanes == 1 else 0
        tables = round_up(16 * self.filters + 32 + 8 * places + 4 * (stages + 1), 128)
        buffers = min(self.buffers, stages) * round_up(stage_bytes, 128)
        return tables + max(buffers, 4 * pitch * self.filters * self.splits)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        tiling = self._tiling(problem)
        tables = tables_of(tiling)
        packing = self._packing(problem, tables)
        places = len(tables.cells) + len(tables.outputs)
        *lists, stage_channels, stage_bytes = weight.derive(
            (packing, self.buffers, places), partial(self._fitting_lists, problem, weight, packing, places)
        )
        stages = (len(lists[1]) - 1) // len(lists[2])
        held_configs(weight, problem).add(self)
        parts, threads = packing.groups // packing.merged, 32 * self.warps
        channels, filter_blocks = problem.x.shape[1] // parts, len(lists[2])
        tiles, cells, outputs = tile_counts(problem, self.tile), len(tables.cells), len(tables.outputs)
        sizes = (channels, stage_channels, stages, tables.plane, stage_bytes, self.buffers)
        teams = (_teams(cells, threads, stage_channels), _teams(outputs, threads, self.filters))
        divisors = divisor_bytes(filter_blocks, filter_blocks // parts, tiles[0], tiles[2], cells, outputs)
        fields = (*self.tile, *sizes, self.splits, self.loads_boxes(problem), tiling.stores_cells, *teams)
        tensors = (*lists, *weight.derive(tiling, partial(_on_device, tables, problem.device)))
        shared_bytes = self.shared_bytes(problem.dtype, stage_bytes, places, stages)
        grid = Grid(filter_blocks * math.prod(tiles), threads, shared_bytes)
        x_map = self._x_map(problem, stage_channels)
        return self.step(problem, grid, *tensors, layer_bytes(problem), *fields, divisors, x_map=x_map)

    def _x_map(self, problem: Problem, stage_channels: int) -> TensorMap | None:
        if not self.loads_boxes(problem):
            return (lambda _: NO_TENSOR) if problem.target.is_hopper and self.mapping.vector else None
        x, (rows, columns) = problem.x, tile_axes(problem, self.tile)
        strides = [x.strides[axis] or self.mapping.wide(problem.dtype) for axis in (3, 2, 1)]
        extent = Extent([x.shape[axis] for axis in (0, 3, 2, 1)], strides, problem.dtype.itemsize)
        box = (self.tile[0], len(columns.inputs), len(rows.inputs), stage_channels)
        return box_map(problem.device, extent, box, swizzle=0)

    def _tiling(self, problem: Problem) -> Tiling:
        mapping = self.mapping
        y_strides = [problem.y.strides[axis] for axis in (0, 2, 3)]
        slowest, middle, fastest = sorted(range(3), key=lambda axis: -y_strides[axis])
        wide = mapping.wide(problem.dtype)
        is_in_cells = problem.y.shape[0] % wide == 0 and all(y.is_in_runs(0, wide) for y in problem.outputs)
        return Tiling(
            self.tile,
            *tile_axes(problem, self.tile),
            wide,
            mapping.lanes,
            mapping.loads,
            samples_run_fastest=mapping.vector or problem.x.strides[0] == 1,
            output_order=(slowest, middle, fastest),
            stores_cells=wide > 1 and is_in_cells,
            may_pad=not self.loads_boxes(problem),
        )

    def _packing(self, problem: Problem, tables: Tables) -> Packing:
        return Packing(
            self.warps,
            self.mapping.passes,
            self.mapping.lists,
            self.splits,
            problem.convolution.groups,
            merged_groups(problem, self.filters),
            self.stage_channels,
            tables.plane,
            tables.tap_offsets,
            self.mapping.cell_bytes,
            self.orders_banks,
            self.groups_filters,
        )

    def _fitting_lists(
        self, problem: Problem, weight: BitmaskWeight, packing: Packing, places: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, int]:
        """The lists, then the channels and the bytes of a stage."""
        while True:
            units, starts, rows, longest_chunk = lists_of(weight, packing)
            planes = round_up(packing.stage_channels * packing.plane * packing.cell_bytes, 16)
            stage_bytes = round_up(planes + 16 * (longest_chunk + packing.lists), 128)
            needed = self.shared_bytes(problem.dtype, stage_bytes, places, (len(starts) - 1) // len(rows))
            excess = needed / problem.target.shared_bytes
            if excess <= 1:
                return units, starts, rows, packing.stage_channels, stage_bytes
            assert packing.stage_channels > 1, "a configuration must fit one fully dense channel"
            packing = replace(packing, stage_channels=max(1, int(0.9 * packing.stage_channels / excess)))


def _on_device(tables: Tables, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    places = torch.tensor(tables.cells + tables.outputs, dtype=torch.int16, device=device)
    return places, torch.tensor(tables.slots, dtype=torch.int32, device=device)


def tile_axes(problem: Problem, tile: Triple) -> tuple[Axis, Axis]:
    stride, _, dilation, _ = problem.convolution
    rows, columns = map(axis_of, tile[1:], problem.filter, stride, dilation)
    return rows, columns


def tile_counts(problem: Problem, tile: Triple) -> list[int]:
    batch, _, height, width = problem.unpooled_shape
    return [math.ceil(size / part) for size, part in zip((batch, height, width), tile, strict=True)]


def merged_groups(problem: Problem, filters: int) -> int:
    """Small groups share a block, as one wider group whose weight is mostly zero."""
    groups = problem.convolution.groups
    most = min(groups, max(1, filters * groups // problem.y.shape[1]))
    return next(count for count in range(most, 0, -1) if groups % count == 0)


def _teams(size: int, threads: int, turns: int) -> int:
    """How many teams of `size` items should share `turns`. Each item costs about three turns to set up."""

    def time(teams: int) -> int:
        return math.ceil(teams * size / threads) * (math.ceil(turns / teams) + 3)

    return min(range(1, min(turns, 3 * threads // size + 1) + 1), key=time)
