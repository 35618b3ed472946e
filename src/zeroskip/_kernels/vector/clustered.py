"""Configurations and launcher of clustered.cu, the kernel for a few tokens and long vectors."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig
from zeroskip._kernels.lookahead import lookahead_bytes
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, groups_of

_DEPTH = 64


@dataclass(frozen=True)
class Clustered(KernelConfig):
    length: int
    """V."""
    tiles: int
    """Runs of eight tokens."""
    splits: int
    """Blocks that share out a group's kept columns."""
    stages: int = 4

    constants = ("LENGTH", "TILES", "STAGES")

    @property
    def shared_bytes(self) -> int:
        inputs, sums = 8 * self.tiles * (4 * self.length + 16), 32 * self.length * self.tiles
        return self.stages * _DEPTH * 2 * self.length + inputs + sums + 8

    def guess_microseconds(self, load: Load) -> float:
        """The busiest multiprocessor reads its share of the weight. Scattered stores add to that."""
        is_linear = load.problem.x.shape[2:] == (1, 1) and load.problem.is_pointwise
        fits = load.positions <= 8 * self.tiles and (self.tiles == 1 or load.positions > 4 * self.tiles)
        if not (is_linear and fits and load.problem.convolution.groups == 1):
            return math.inf
        group_bytes, blocks = 2 * self.length * load.kept, load.busiest(load.groups * self.splits)
        reading = blocks * group_bytes / self.splits / 6e4
        scattered = 0 if load.outputs_are_adjacent else load.groups * self.length * load.positions
        return 1.5 + 0.1 * blocks + reading + scattered / 6e4

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups, gpu = groups_of(problem, weight), problem.target
        grid = Grid(len(groups.rows) * self.splits, 2 * self.length, self.shared_bytes, self.splits)
        resident = min(grid.blocks, gpu.shared_bytes // self.shared_bytes * gpu.multiprocessors)
        lookahead = lookahead_bytes(resident, 2 * self.length * _DEPTH)
        return self.step(problem, grid, *groups.fields(problem), lookahead, self.splits)


def clustered_configs(length: int) -> list[Clustered]:
    splits = [count for count in (1, 2, 4, 8) if 16 * count <= length and length >= 64]
    return [Clustered(length, tiles, count) for tiles in (1, 2, 4) for count in splits]
