"""Configurations and launcher of gathered.cu, the kernel for many positions that needs no Hopper."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, groups_of

_MOST_STAGES = 5
_ROW_BYTES = 12
_SHORTEST_PIECE = 8

_SHAPES_BY_LENGTH = {
    8: [(256, 64, 16, 4), (128, 32, 32, 4)],
    16: [(128, 32, 32, 4), (64, 32, 64, 3)],
    32: [(256, 64, 16, 3), (128, 32, 32, 3), (64, 32, 64, 3)],
    64: [(256, 64, 32, 2), (128, 32, 32, 3), (64, 32, 32, 4), (64, 32, 64, 2)],
    128: [(256, 64, 64, 1), (128, 64, 32, 2), (64, 32, 32, 2)],
}


@dataclass(frozen=True)
class Gathered(KernelConfig):
    length: int
    """V."""
    width: int
    """Positions in a block."""
    warp_width: int
    depth: int
    """Kept columns in a stage."""
    blocks: int
    """Resident on one multiprocessor."""

    constants = ("LENGTH", "WIDTH", "WARP_WIDTH", "DEPTH", "BLOCKS")
    run = ALIGNMENT

    @property
    def _stage_bytes(self) -> int:
        return 2 * self.depth * (self.width + max(self.length, _SHORTEST_PIECE))

    def stages(self, problem: Problem) -> int:
        room = problem.target.shared_bytes_of(self.blocks) - _ROW_BYTES * self.length
        return min(_MOST_STAGES, room // self._stage_bytes)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"STAGES": self.stages(problem)}

    def guess_microseconds(self, load: Load) -> float:
        """A launch, each tile's steps and stores, and a latency that resident blocks share."""
        tiles, steps = load.busiest(load.tiles(self.width)), math.ceil(load.kept / self.depth)
        work = steps * self._stage_bytes / 9e4 + self.width * self.length / 9e3
        return 2.5 + tiles * work + math.ceil(tiles / self.blocks) * (1 + steps * (0.12 + 0.002 * self.depth))

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight)
        tiles = len(groups.rows) * math.ceil(problem.y.positions / self.width)
        warps = math.ceil(self.length / 64) * self.width // self.warp_width
        grid = Grid(tiles, 32 * warps, self.stages(problem) * self._stage_bytes + _ROW_BYTES * self.length)
        return self.step(problem, grid, *groups.fields(problem, batch_first=True))


def gathered_configs(length: int) -> list[Gathered]:
    return [Gathered(length, *shape) for shape in _SHAPES_BY_LENGTH[max(length, _SHORTEST_PIECE)]]
