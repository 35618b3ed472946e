"""Configurations and launcher of pipelined.cu, the Hopper kernel for large feature-major layers."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, persistent_blocks
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, groups_of
from zeroskip._runtime.gpu import hopper_shared_bytes

_FEWEST_STAGES, _MOST_STAGES = 3, 8

_SHAPES = [
    (256, 2, 32, 1),
    (256, 2, 16, 1),
    (128, 4, 32, 1),
    (192, 2, 32, 1),
    (128, 1, 64, 1),
    (128, 1, 64, 2),
    (64, 2, 32, 2),
    (64, 1, 64, 2),
    (64, 1, 32, 4),
]
_SHAPES_FOR_128_ROWS = [(256, 1, 64, 1), (256, 1, 32, 1), (128, 1, 64, 1), (64, 1, 64, 2)]
_BYTE_SHAPES = [
    (256, 2, 32, 1),
    (128, 4, 32, 1),
    (128, 3, 64, 1),
    (128, 3, 32, 1),
    (128, 2, 64, 1),
    (256, 1, 32, 2),
    (128, 1, 64, 2),
    (128, 1, 32, 3),
    (64, 2, 64, 2),
]
_BYTE_SHAPES_FOR_128_ROWS = [(128, 2, 64, 1), (64, 4, 64, 1), (64, 2, 64, 1)]


@dataclass(frozen=True)
class Pipelined(KernelConfig):
    length: int
    """V."""
    width: int
    """Positions of one consumer warpgroup."""
    column_teams: int
    """Consumer warpgroups side by side, which share a stage's weights."""
    depth: int
    """Kept columns in a stage."""
    blocks: int
    """Resident on one multiprocessor."""
    pools: bool = False
    """Whether it fuses a 2 x 2 max pool."""
    run: int = ALIGNMENT
    """Adjacent, aligned positions that one copy gathers."""

    constants = ("LENGTH", "WIDTH", "COLUMN_TEAMS", "DEPTH", "BLOCKS", "POOLS", "RUN")

    @property
    def tile(self) -> int:
        return self.width * self.column_teams

    @property
    def _output_tile(self) -> int:
        return self.tile // 4 if self.pools else self.tile

    @property
    def _row_teams(self) -> int:
        return math.ceil(self.length / 64)

    @property
    def _stage_bytes(self) -> int:
        """With its two barriers."""
        return 2 * self.depth * (self.tile + 64 * self._row_teams) + 16

    def _patch_bytes(self, problem: Problem) -> int:
        sizes = {each.itemsize for each in _output_dtypes(problem)}
        return self.length * self.column_teams * sum(size * self.width + 16 for size in sizes)

    def stages(self, problem: Problem) -> int:
        room = hopper_shared_bytes(self.blocks) - self._patch_bytes(problem)
        return min(_MOST_STAGES, room // self._stage_bytes)

    def fits(self, problem: Problem) -> bool:
        """Patches of float32 can leave too little room for stages."""
        return self.stages(problem) >= _FEWEST_STAGES

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"STAGES": self.stages(problem), "ON_TOKENS": False}

    def guess_microseconds(self, load: Load) -> float:
        """A launch, each tile's steps and stores, and a latency that resident blocks share."""
        tiles, steps = load.busiest(load.tiles(self._output_tile)), max(1, math.ceil(load.kept / self.depth))
        step = 0.045 + self.depth * (self.tile / 46e3 + self.length / 67e3)
        latency = 0.64 + self.width / 450 + steps * (0.022 + 0.016 * self.column_teams)
        work = steps * step + self._output_tile * self.length / 15e3
        return 0.66 + tiles * work + math.ceil(tiles / self.blocks) * latency

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight, slabs=problem.is_eight_bit)
        tiles = len(groups.rows) * math.ceil(problem.y.positions / self._output_tile)
        threads = 128 + 128 * self._row_teams * self.column_teams
        shared_bytes = self.stages(problem) * self._stage_bytes + self._patch_bytes(problem)
        grid = Grid(persistent_blocks(problem, tiles, self.blocks), threads, shared_bytes)
        return self.step(problem, grid, *groups.fields(problem, batch_first=True))


@dataclass(frozen=True)
class PipelinedBytes(Pipelined):
    """In eight bits, where a team has all the rows of a group, and four terms for each in its patch."""

    @property
    def _row_teams(self) -> int:
        return 1

    @property
    def _stage_bytes(self) -> int:
        return self.depth * (self.tile + self.length) + 16

    def _patch_bytes(self, problem: Problem) -> int:
        return super()._patch_bytes(problem) + 16 * self.length * self.column_teams

    def other_constants(self, problem: Problem) -> dict[str, int]:
        rectifies = problem.activation == "relu" and problem.output_dtype == torch.int8
        return super().other_constants(problem) | {
            "ON_TOKENS": problem.is_pointwise and problem.x.shape[2:] == (1, 1),
            "SCALES_SAMPLES": problem.sample_scales > 1,
            "RECTIFIES": rectifies,
        }

    def guess_microseconds(self, load: Load) -> float:
        """The same parts, from timings on an H100. A column costs its copies, weights and products."""
        if not self.fits(load.problem):
            return math.inf
        tiles, steps = load.busiest(load.tiles(self.tile)), max(1, math.ceil(load.kept / self.depth))
        outputs, copies = self.tile * self.length, self.tile / (140e3 if self.run > ALIGNMENT else 97e3)
        step = 0.005 + self.depth * (copies + self.length / 120e3 + outputs / 13e6)
        moved_bytes = sum(each.itemsize for each in _output_dtypes(load.problem))
        work = steps * step + outputs * (0.25 + moved_bytes) / 27e3
        return 2 + tiles * work + math.ceil(tiles / self.blocks) * (0.44 + 0.062 * steps)


def _output_dtypes(problem: Problem) -> list[torch.dtype]:
    return [problem.output_dtype, *([problem.residual_dtype] if problem.residual else [])]


@cache
def pipelined_configs(length: int) -> list[Pipelined]:
    if length < 16:
        return []
    return [Pipelined(length, *shape) for shape in (_SHAPES_FOR_128_ROWS if length == 128 else _SHAPES)]


@cache
def byte_configs(length: int, run: int) -> list[Pipelined]:
    """A warp's stores take at least four matrices of 8 rows by 16 positions."""
    shapes = _BYTE_SHAPES_FOR_128_ROWS if length == 128 else _BYTE_SHAPES
    return [PipelinedBytes(length, *shape, run=run) for shape in shapes if length * shape[0] >= 2048]


def pooling_configs(length: int) -> list[Pipelined]:
    """Narrower ones would leave a warp too little to store."""
    return [replace(config, pools=True) for config in pipelined_configs(length) if config.width == 256]
