"""Configurations and launcher of transposed.cu, the kernel for short vectors and many positions."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, groups_of

_STAGES = 4


@dataclass(frozen=True)
class Transposed(KernelConfig):
    length: int
    """V."""
    share: int
    """Groups in one warp."""
    warps: int
    tile: int
    """Positions in a block."""
    depth: int
    """Columns of the weight, kept or not, in a stage."""

    constants = ("LENGTH", "SHARE", "WARPS", "DEPTH")

    @property
    def shared_bytes(self) -> int:
        """The ring, and a row of zeros."""
        return 2 * self.tile * (_STAGES * self.depth + 1)

    def guess_microseconds(self, load: Load) -> float:
        """A launch, then for each position of each block its products, its loads and its stores."""
        groups = self.share * self.warps
        blocks = load.busiest(math.ceil(load.groups / groups) * math.ceil(load.positions / self.tile))
        gathers = (load.kept / 16 + 1) * groups * (2.2e-4 + self.length * 7.4e-6)
        return 2.5 + blocks * self.tile * (gathers + load.columns / 21e3 + groups * self.length / 14e3)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"PANELS": self.tile // 64}

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight)
        conv_groups = problem.convolution.groups
        blocks = conv_groups * math.ceil(len(groups.rows) // conv_groups / (self.share * self.warps))
        grid = Grid(blocks * math.ceil(problem.y.positions / self.tile), 32 * self.warps, self.shared_bytes)
        return self.step(problem, grid, *groups.fields(problem))


def transposed_configs(length: int) -> list[Transposed]:
    shapes = [(1 if length == 32 else 2, 16, 64, 256), (1, 8, 64, 128)]
    return [Transposed(length, *shape) for shape in shapes] if length <= 32 else []
