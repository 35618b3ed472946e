"""Configurations and launcher of warp.cu, the mma.sp kernel. It takes every layer."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from zeroskip._formats import TwoFourWeight
from zeroskip._kernels.cuda import cuda_step, layer_bytes, layer_variant
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, aligned_staging, prepare_staged
from zeroskip._kernels.two_four.channels_last import channels_last_staging, has_channel_runs
from zeroskip._kernels.two_four.weight import tile_rows, weight_bytes, weight_tensors
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True)
class Warp:
    rows: int
    width: int
    """Of a block's tile, in positions."""
    row_warps: int
    column_warps: int
    splits: int
    """Warps that share out the steps."""
    stages: int
    gathers: bool = False
    """Whether x is feature-major, and not channels-last."""

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps * self.splits

    @property
    def shared_bytes(self) -> int:
        depth = 64 * self.splits
        x_bytes = depth * (2 * self.width | 16) if self.gathers else self.width * (2 * depth | 16)
        stage_bytes = self.rows * (depth + 16 + 8 * self.splits) + x_bytes
        return max(self.stages * stage_bytes, 4 * self.splits * self.rows * (self.width + 1))

    def staging(self, problem: Problem) -> Staging:
        if self.gathers:
            staging = aligned_staging(problem, allow_short_run=True)
        else:
            staging = channels_last_staging(problem)
        keeps_batch = staging.x is None or staging.x.shape == problem.x.shape
        return Staging(staging.x) if keeps_batch and problem.pool is None else staging

    def variant(self, problem: Problem) -> Variant:
        return layer_variant(
            _SOURCE,
            problem,
            ROW_TILES=self.rows // self.row_warps // 16,
            COLUMN_TILES=self.width // self.column_warps // 8,
            ROW_WARPS=self.row_warps,
            COLUMN_WARPS=self.column_warps,
            SPLITS=self.splits,
            STAGES=self.stages,
            GATHERS=self.gathers,
        )

    def variants(self, problem: Problem) -> list[Variant]:
        return [self.variant(problem)]

    def prepare(self, problem: Problem, weight: TwoFourWeight) -> Step:
        return prepare_staged(problem, self.staging(problem), partial(self._prepare, weight))

    def _prepare(self, weight: TwoFourWeight, problem: Problem) -> Step:
        tensors = weight_tensors(weight, gathers=self.gathers)
        rows = tile_rows(problem, weight, self.rows)
        row_tiles = math.ceil(weight.shape[0] / rows)
        along_rows = problem.y.strides[1] == 1
        tiling = lay_out(rows, row_tiles, along_rows, _has_whole_runs(problem, rows, along_rows))
        return cuda_step(
            self.variant(problem),
            problem.device,
            blocks=row_tiles * math.ceil(problem.y.positions / self.width),
            threads=self.threads,
            tensors=tensors,
            fixed=weight_bytes(problem, weight) + layer_bytes(problem) + tiling,
            shared_bytes=self.shared_bytes,
        )


def _has_whole_runs(problem: Problem, rows: int, along_rows: bool) -> bool:
    """Whether the kernel can write y, and read the residual, 16 bytes at a time."""
    if along_rows:
        return rows % ALIGNMENT == problem.y.shape[1] % ALIGNMENT == 0 and all(
            map(has_channel_runs, problem.outputs)
        )
    in_runs = aligned_staging(problem, allow_short_run=False).y is None
    return in_runs and (problem.x.strides[0] == 1 or problem.y.shape[2:] == (1, 1))
