"""Configurations and launcher of direct.cu, the kernel for few positions or awkward strides."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, buffer
from zeroskip._kernels.vector.clustered import Clustered
from zeroskip._kernels.vector.groups import Load, groups_of


@dataclass(frozen=True)
class Direct(KernelConfig):
    length: int
    """V."""
    rows: int
    """Of a group, in one block."""
    tiles: int
    """Runs of eight positions in one warp."""
    splits: int
    """Warps that share out the kept columns."""
    teams: int
    """Such sets of warps side by side."""

    constants = ("LENGTH", "ROWS", "TILES", "SPLITS", "TEAMS")

    @property
    def tile(self) -> int:
        return 8 * self.tiles * self.teams

    @property
    def _parts(self) -> int:
        """Blocks that one group's rows take."""
        return math.ceil(self.length / self.rows)

    def guess_microseconds(self, load: Load) -> float:
        """Each wave of 16 warps waits for its loads; issue slots and scattered stores add to that."""
        warps = load.busiest(load.tiles(self.tile) * self._parts) * self.splits * self.teams
        steps = max(1, math.ceil(load.kept / (32 * self.splits)))
        lines = self.tiles if load.positions_are_adjacent else min(load.positions, 8 * self.tiles)
        issue = 0.001 * self.rows * self.tiles / self.splits + steps * (0.011 + lines / 190 + self.rows / 930)
        scattered = 0 if load.outputs_are_adjacent else load.groups * self.length * load.positions
        latency = 0.26 + 1.13 * math.ceil(warps / 16) + steps * (0.16 + 0.18 * self.tiles)
        return latency + warps * issue + scattered / 6e4

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight)
        blocks = len(groups.rows) * self._parts * math.ceil(problem.y.positions / self.tile)
        grid = Grid(blocks, 32 * self.splits * self.teams, 4 * self.splits * self.rows * (self.tile | 8))
        return self.step(problem, grid, *groups.fields(problem))


@dataclass(frozen=True)
class StagedDirect:
    """The same kernel with feature-major copies. Single elements of y are costly to scatter."""

    product: Direct | Clustered
    transposes_input: bool

    def staging(self, problem: Problem) -> Staging:
        x, y = (buffer(shape, "feature_major") for shape in (problem.x.shape, problem.unpooled_shape))
        return Staging(x if self.transposes_input else None, y)

    def guess_microseconds(self, load: Load) -> float:
        return self.product.guess_microseconds(load)

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        return self.product.prepare(problem, weight)


def direct_configs(length: int) -> list[Direct]:
    shapes = [(64, 1, 8, 1), (64, 2, 8, 1), (32, 4, 4, 1), (32, 1, 16, 1), (32, 2, 16, 1), (32, 1, 2, 4)]
    if length <= 32:  # Groups are many, so each needs fewer warps.
        shapes.append((32, 1, 4, 1))
    return [Direct(length, min(rows, max(length, 16)), *rest) for rows, *rest in shapes]
