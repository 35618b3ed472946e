"""Configurations and launcher of direct.cu, the kernel for few positions or awkward strides."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import layer_variant
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, group_step, groups_of
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True)
class Direct:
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

    def variant(self, problem: Problem) -> Variant:
        return layer_variant(
            _SOURCE,
            problem,
            LENGTH=self.length,
            ROWS=self.rows,
            TILES=self.tiles,
            SPLITS=self.splits,
            TEAMS=self.teams,
        )

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight)
        return group_step(
            self.variant(problem),
            problem,
            groups,
            blocks=len(groups.rows) * self._parts * math.ceil(problem.y.positions / self.tile),
            threads=32 * self.splits * self.teams,
            shared_bytes=4 * self.splits * self.rows * (self.tile | 8),
        )


@dataclass(frozen=True)
class StagedDirect:
    """The same kernel with feature-major copies. Single elements of y are costly to scatter."""

    product: Direct
    transposes_input: bool

    def guess_microseconds(self, load: Load) -> float:
        return self.product.guess_microseconds(load)

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        return self.product.prepare(problem, weight)


def direct_configs(length: int) -> list[Direct]:
    shapes = [(64, 1, 8, 1), (64, 2, 8, 1), (32, 4, 4, 1), (32, 1, 16, 1), (32, 2, 16, 1), (32, 1, 2, 4)]
    if length <= 32:  # Groups are many, so each needs fewer warps.
        shapes.append((32, 1, 4, 1))
    return [Direct(length, min(rows, max(length, 16)), *rest) for rows, *rest in shapes]
