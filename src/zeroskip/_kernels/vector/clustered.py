"""Configurations and launcher of clustered.cu, the kernel for a few tokens and long vectors."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.streaming import streaming_bytes
from zeroskip._kernels.vector.groups import Load, groups_of

_DEPTH = 64
# Of the blocks of an average multiprocessor.
_ROWS_TO_FILL = 180


@dataclass(frozen=True)
class Clustered(KernelConfig):
    length: int
    """V."""
    tiles: int
    """Runs of eight tokens."""
    splits: int
    """Blocks that share out a group's kept columns."""

    constants = ("LENGTH", "TILES", "STAGES")

    @property
    def stages(self) -> int:
        """Many small blocks leave room for the next layer's. Few that gather much need a longer ring."""
        return 4 if self.splits <= 2 and self.tiles > 1 else 3

    @property
    def shared_bytes(self) -> int:
        inputs, sums = 8 * self.tiles * (4 * self.length + 16), 32 * self.length * self.tiles
        return self.stages * _DEPTH * 2 * self.length + inputs + sums + 8

    def guess_microseconds(self, load: Load) -> float:
        """The busiest multiprocessor reads its share of the weight. Scattered stores add to that."""
        problem = load.problem
        is_linear = problem.x.shape[2:] == (1, 1) and problem.is_pointwise and problem.convolution.groups == 1
        fits = load.positions <= 8 * self.tiles and (self.tiles == 1 or load.positions > 4 * self.tiles)
        if not (is_linear and fits and self.splits == _splits_for(self.length, load)):
            return math.inf
        block_bytes, blocks = (
            2 * self.length * load.kept / self.splits,
            load.busiest(load.groups * self.splits),
        )
        scattered = 0 if load.outputs_are_adjacent else load.groups * self.length * load.positions
        return 1.5 + blocks * (0.1 + block_bytes / 6e4) + scattered / 1.2e5

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups, gpu = groups_of(problem, weight), problem.target
        grid = Grid(len(groups.rows) * self.splits, 2 * self.length, self.shared_bytes, self.splits)
        resident = min(grid.blocks, gpu.shared_bytes // self.shared_bytes * gpu.multiprocessors)
        streaming = streaming_bytes(weight, gpu, resident * 2 * self.length * _DEPTH)
        return self.step(problem, grid, *groups.fields(problem), streaming, self.splits)


def clustered_configs(length: int) -> list[Clustered]:
    return [Clustered(length, tiles, splits) for tiles in (1, 2, 4) for splits in _split_counts(length)]


def _split_counts(length: int) -> list[int]:
    """Each block of a cluster writes the rows of at least one warp."""
    return [count for count in (1, 2, 4, 8) if 16 * count <= length and length >= 64]


def _splits_for(length: int, load: Load) -> int:
    """The fewest that fill the GPU, while a block has two turns. Timed alone, others would look as good."""
    counts = [count for count in _split_counts(length) if count == 1 or load.kept >= 2 * _DEPTH * count]
    wanted = _ROWS_TO_FILL * load.multiprocessors
    return next((count for count in counts if count * load.groups * length >= wanted), counts[-1])
