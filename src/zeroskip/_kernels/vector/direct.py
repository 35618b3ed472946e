"""Configurations and launcher of direct.cu, the kernel for few positions or awkward strides."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroskip._kernels.cuda import variant_for
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Groups, group_step
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True)
class Direct:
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

    def blocks(self, problem: Problem, groups: Groups) -> int:
        return groups.rows.numel() // self.rows * math.ceil(problem.y.positions / self.tile)

    def variant(self, problem: Problem) -> Variant:
        return variant_for(
            _SOURCE,
            problem.dtype,
            problem.activation,
            ROWS=self.rows,
            TILES=self.tiles,
            SPLITS=self.splits,
            TEAMS=self.teams,
        )

    def prepare(self, problem: Problem, groups: Groups) -> Step:
        return group_step(
            self.variant(problem),
            problem,
            groups,
            blocks=self.blocks(problem, groups),
            threads=32 * self.splits * self.teams,
            shared_bytes=4 * self.splits * self.rows * (self.tile + 2),
        )


def direct_configs(length: int) -> list[Direct]:
    shapes = [
        (64, 1, 8, 1),
        (64, 2, 8, 1),
        (64, 1, 16, 1),
        (32, 1, 8, 1),
        (32, 1, 16, 1),
        (32, 2, 8, 1),
        (32, 2, 16, 1),
        (16, 1, 16, 1),
        (16, 2, 16, 1),
        (16, 1, 4, 1),
        (32, 1, 4, 1),
        (32, 1, 2, 4),
        (64, 1, 4, 2),
        (64, 2, 4, 1),
        (64, 1, 2, 2),
        (64, 1, 1, 4),
        (32, 1, 1, 4),
        (64, 4, 4, 1),
        (64, 2, 2, 2),
        (64, 4, 2, 2),
    ]
    return list(dict.fromkeys(Direct(min(rows, length), *rest) for rows, *rest in shapes))
