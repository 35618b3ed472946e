"""Configurations and launcher of warp.cu, the mma kernel. It takes every layer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from zeroskip._formats import StoredWeight
from zeroskip._kernels.channels_last import channels_last_staging, has_channel_runs
from zeroskip._kernels.cuda import Grid, KernelConfig, layer_bytes
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.mma.weight import (
    STEP_BYTES,
    aligned_values,
    has_scales,
    scaling_constants,
    step_count,
    tile_rows,
    weight_bytes_in_step,
    weight_fields,
)
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, aligned_staging, prepare_staged
from zeroskip._runtime.nvrtc import Variant


@dataclass(frozen=True)
class SumsInSharedMemory(KernelConfig, ABC):
    """A kernel that ends in warp_sums.cuh."""

    rows: int
    width: int
    """Of a block's tile, in positions."""
    gathers: bool = field(default=False, kw_only=True)
    """Whether x is not channels-last: feature-major in half precision, and anything in eight bits."""
    sparse: bool = field(default=True, kw_only=True)

    @abstractmethod
    def grid(self, problem: Problem, tiles: int) -> Grid: ...

    def staging(self, problem: Problem) -> Staging:
        if self.gathers and problem.is_eight_bit:
            staging = channels_last_staging(problem)._replace(x=None)
        elif self.gathers:
            staging = aligned_staging(problem, allow_short_run=True)
        else:
            staging = channels_last_staging(problem)
        keeps_batch = staging.x is None or staging.x.shape == problem.x.shape
        return Staging(staging.x) if keeps_batch and problem.pool is None else staging

    def variants(self, problem: Problem) -> list[Variant]:
        return [self.variant(problem)]

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        return prepare_staged(problem, self.staging(problem), partial(self._prepare, weight))

    def _prepare(self, weight: StoredWeight, problem: Problem) -> Step:
        rows = tile_rows(problem, weight, self.rows)
        row_tiles = math.ceil(weight.shape[0] / rows)
        along_rows = problem.y.strides[1] == 1
        tiling = (rows, row_tiles, along_rows, _has_whole_runs(problem, rows, along_rows))
        grid = self.grid(problem, row_tiles * math.ceil(problem.y.positions / self.width))
        fields = weight_fields(
            problem, weight, aligned_values(weight), step_count(problem, weight), gathers=self.gathers
        )
        return self.step(problem, grid, *fields, layer_bytes(problem), *tiling)


@dataclass(frozen=True)
class Warp(SumsInSharedMemory):
    row_warps: int
    column_warps: int
    splits: int
    """Warps that share out the steps."""
    stages: int

    constants = ("ROW_WARPS", "COLUMN_WARPS", "SPLITS", "STAGES", "GATHERS", "SPARSE")

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps * self.splits

    def shared_bytes(self, problem: Problem) -> int:
        """Without the terms of each row, which take up to 16 more."""
        if self.gathers and not problem.is_eight_bit:
            x_bytes = 64 * self.splits * (2 * self.width | 16)
        else:
            x_bytes = self.width * (STEP_BYTES * self.splits | 16)
        stage_bytes = self.rows * (weight_bytes_in_step(problem, self.sparse) * self.splits + 16) + x_bytes
        return max(self.stages * stage_bytes, 4 * self.splits * self.rows * (self.width + 1))

    def other_constants(self, problem: Problem) -> dict[str, int]:
        rows, columns = self.rows // self.row_warps, self.width // self.column_warps
        tiles = {"ROW_TILES": rows // 16, "COLUMN_TILES": columns // 8}
        return tiles | {"STEP_BYTES": STEP_BYTES} | scaling_constants(problem)

    def grid(self, problem: Problem, tiles: int) -> Grid:
        return Grid(tiles, self.threads, self.shared_bytes(problem))


def _has_whole_runs(problem: Problem, rows: int, along_rows: bool) -> bool:
    """Whether the kernel can write y, and read the residual, 8 elements at a time."""
    if along_rows:
        is_whole = rows % ALIGNMENT == problem.y.shape[1] % ALIGNMENT == 0
        return is_whole and all(map(has_channel_runs, problem.outputs))
    if has_scales(problem):
        return False
    in_runs = aligned_staging(problem, allow_short_run=False).y is None
    return in_runs and (problem.x.strides[0] == 1 or problem.y.shape[2:] == (1, 1))
