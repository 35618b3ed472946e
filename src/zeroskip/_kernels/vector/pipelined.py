"""Configurations and launcher of pipelined.cu, the Hopper kernel for large feature-major layers."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, persistent_blocks
from zeroskip._kernels.layout import ALIGNMENT, Strided
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.ranking import overlapped
from zeroskip._kernels.vector.groups import Load, groups_of
from zeroskip._runtime.arguments import Long
from zeroskip._runtime.gpu import hopper_shared_bytes

_FEWEST_STAGES, _MOST_STAGES = 3, 8
_LINE = 64
"""Positions of half precision in a cache line."""
_ROOM_FOR_L1 = 32 * 1024
"""What a multiprocessor's next smaller share of shared memory adds to L1."""

_SHAPES = [
    (256, 2, 32, 1),
    (256, 2, 16, 1),
    (192, 3, 16, 1),
    (192, 2, 32, 1),
    (128, 2, 64, 1),
    (256, 1, 32, 2),
    (192, 1, 32, 2),
    (128, 1, 64, 2),
    (64, 1, 128, 2),
]
_SHAPES_FOR_128_ROWS = [(256, 1, 32, 1), (192, 1, 64, 1), (128, 1, 64, 1), (64, 1, 128, 1), (64, 1, 64, 2)]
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
        return 2 * self.depth * (self.tile + 64 * self._row_teams)

    def _patch_bytes(self, problem: Problem) -> int:
        sizes = {each.itemsize for each in _output_dtypes(problem)}
        return self.length * self.column_teams * sum(size * self.width + 16 for size in sizes)

    def stages(self, problem: Problem, spare_bytes: int = 0) -> int:
        room = hopper_shared_bytes(self.blocks) - spare_bytes // self.blocks - self._patch_bytes(problem)
        return min(_MOST_STAGES, room // self._stage_bytes)

    def fits(self, problem: Problem) -> bool:
        """Patches of float32 can leave too little room for stages."""
        return self.stages(problem) >= _FEWEST_STAGES

    def _splits_sectors(self, problem: Problem) -> bool:
        """Whether runs of 16 bytes may start in the middle of a sector of 32."""
        is_half_a_sector = self.run * problem.dtype.itemsize == 16
        return is_half_a_sector and math.gcd(*problem.x.strides[1:]) % (2 * self.run) != 0

    def _tile_positions(self, groups: int, positions: int, multiprocessors: int) -> int:
        """Narrower tiles can share the work more evenly. That gains until L2 is the limit."""

        def cost(width: int) -> float:
            strips, overhead = math.ceil(positions / width), 2 * _LINE
            busiest = math.ceil(groups * strips / multiprocessors) * (width + overhead)
            return max(busiest, 1.1 * groups * (positions + overhead * strips) / multiprocessors)

        return self._output_tile if self.pools else min(range(self.tile, self.tile // 2, -_LINE), key=cost)

    def guess_microseconds(self, load: Load) -> float:
        """A launch, and then the busiest multiprocessor's tiles or all the traffic through L2.

        Split sectors and stores of single elements cost more. With a second block there is room for the next
        kernel to set up early.
        """
        problem, positions = load.problem, _padded_positions(load.problem)
        width = self._tile_positions(load.groups, positions, load.multiprocessors)
        strips, steps = math.ceil(positions / width), max(1, math.ceil(load.kept / self.depth))
        gathers = load.kept * (4 if self.pools else 1) * (1.4 if self._splits_sectors(problem) else 1)
        stores = self.length * (1 if _unit(problem) == ALIGNMENT else 1.4)
        step = self.depth * (self.tile * self._row_teams / 270e3 + self.length / 70e3)
        work = steps * step + min(width, positions) * (gathers / 140e3 + stores / 190e3)
        tiles, latency = load.busiest(load.groups * strips), 0.33 + self.width / 280 + 0.11 * steps
        busiest = tiles * work + math.ceil(tiles / self.blocks) * latency
        reads = positions * gathers + strips * load.kept * self.length
        traffic = load.groups * (reads / 6.8e6 + positions * stores / 1.6e6)
        return 1.9 + 0.75 / self.blocks + overlapped(busiest, traffic)

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups, x, y = groups_of(problem, weight, slabs=problem.is_eight_bit), problem.x, problem.y
        count, positions = len(groups.rows), _padded_positions(problem)
        width = self._tile_positions(count, positions, problem.target.multiprocessors)
        strips, splits_sectors = math.ceil(positions / width), self._splits_sectors(problem)
        stages = max(_FEWEST_STAGES, self.stages(problem, _ROOM_FOR_L1 if splits_sectors else 0))
        threads = 128 + 128 * self._row_teams * self.column_teams
        shared_bytes = stages * self._stage_bytes + self._patch_bytes(problem)
        grid = Grid(persistent_blocks(problem, count * strips, self.blocks), threads, shared_bytes)
        in_runs = replace(
            problem,
            x=Strided.of(x.shape, (1, *(stride // self.run for stride in x.strides[1:]))),
            y=y._replace(shape=(x.shape[0], *y.shape[1:])),
        )
        are_tokens = problem.is_pointwise and x.shape[2:] == (1, 1)
        tiling = Long(are_tokens), splits_sectors, stages, width, strips, y.shape[0], _unit(problem)
        return self.step(problem, grid, *groups.fields(in_runs, batch_first=True), *tiling)


@dataclass(frozen=True)
class PipelinedBytes(Pipelined):
    """In eight bits, where a team has all the rows of a group, and four terms for each in its patch."""

    @property
    def _row_teams(self) -> int:
        return 1

    @property
    def _stage_bytes(self) -> int:
        return self.depth * (self.tile + self.length)

    def _patch_bytes(self, problem: Problem) -> int:
        return super()._patch_bytes(problem) + 16 * self.length * self.column_teams

    def _tile_positions(self, groups: int, positions: int, multiprocessors: int) -> int:
        return self.tile

    def other_constants(self, problem: Problem) -> dict[str, int]:
        rectifies = problem.activation == "relu" and problem.output_dtype == torch.int8
        return {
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


def _padded_positions(problem: Problem) -> int:
    """x may have a larger batch than y."""
    return problem.x.shape[0] * problem.y.shape[2] * problem.y.shape[3]


def _unit(problem: Problem) -> int:
    """How many elements of y and the residual the kernel may move at once."""
    samples, outputs = problem.y.shape[0], problem.outputs
    if not all(each.aligned for each in outputs):
        return 1
    pitches = math.gcd(*(each.strides[1] for each in outputs))
    if samples == problem.x.shape[0] and pitches % ALIGNMENT == 0:
        return ALIGNMENT
    return math.gcd(2, samples, pitches)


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
    return [
        replace(config, pools=True)
        for config in pipelined_configs(length)
        if config.width == 256 and config.blocks == 1
    ]
