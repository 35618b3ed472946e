"""Configurations and launcher of direct.cu, the kernel for few positions or awkward strides."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroskip._kernels.cuda import variant_for
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Groups, Load, group_step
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
        warps = load.busiest(load.tiles(self.tile) * self._parts) * self.splits * self.teams
        steps = max(1, math.ceil(load.kept / (32 * self.splits)))
        gathers = self.tiles * (1 if load.positions_are_adjacent else min(load.positions, 8) / 4)
        outputs = self.rows * self.tiles / self.splits
        issue = warps * (0.04 + 0.001 * outputs + steps * (0.012 + 0.012 * gathers + 0.0002 * self.rows))
        return 1.4 + issue + 0.25 * steps * math.ceil(warps / 16)

    def variant(self, problem: Problem) -> Variant:
        return variant_for(
            _SOURCE,
            problem.dtype,
            problem.activation,
            LENGTH=self.length,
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
            blocks=len(groups.rows) * self._parts * math.ceil(problem.y.positions / self.tile),
            threads=32 * self.splits * self.teams,
            shared_bytes=4 * self.splits * self.rows * (self.tile | 8),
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
    return list(dict.fromkeys(Direct(length, min(rows, max(length, 16)), *rest) for rows, *rest in shapes))
