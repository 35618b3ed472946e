"""Configurations and launcher of banded.cu, which runs short vectors on Hopper's sparse tensor cores."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, divisor_bytes, layer_bytes, persistent_blocks
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load
from zeroskip._kernels.vector.schedule import SHORTEST_VECTOR
from zeroskip._kernels.vector.slices import BAND_ROWS, SLICE, STAGE_SLICES, TEAM_ROWS, TEAMS, slices_of
from zeroskip._runtime.gpu import hopper_shared_bytes

_DEPTH = SLICE * STAGE_SLICES
_PATCH_BYTES = 8 * 144


@dataclass(frozen=True)
class Banded(KernelConfig):
    length: int
    """V."""
    tile: int
    """Positions in a block."""
    stages: int

    constants = ("TILE", "STAGES", "ROOM")

    @property
    def room(self) -> int:
        """The bytes that a stage has for its weights."""
        return (hopper_shared_bytes(1) - self._other_bytes) // (
            1024 * self.stages
        ) * 1024 - 2 * self.tile * _DEPTH

    @property
    def _other_bytes(self) -> int:
        """The patches, a row of zeros and the barriers."""
        return 4 * TEAMS * _PATCH_BYTES + 128 + 16 * self.stages

    def guess_microseconds(self, load: Load) -> float:
        """A launch, then each tile's products, stages and stores. Above 30% kept, quads stay partly empty."""

        def used(rows: int) -> float:
            return 1 - float((1 - load.kept / load.columns) ** max(1, rows / self.length))

        crowded = used(SHORTEST_VECTOR) * load.columns
        stages = math.ceil(max(1, used(BAND_ROWS) * load.columns, 3.5 * crowded) / _DEPTH)
        products = TEAMS * max(used(TEAM_ROWS) * load.columns, 3.2 * crowded) / SLICE
        bands = math.ceil(load.groups * self.length / BAND_ROWS)
        tiles = load.busiest(bands * math.ceil(load.positions / self.tile))
        return 2 + tiles * (products * (self.tile + 48) / 3500 + 0.24 * stages + self.tile / 110)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"TEAMS": TEAMS, "PRODUCERS": 1, "DEPTH": _DEPTH}

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        schedule = slices_of(weight, self.room)
        bands = len(schedule.rows)
        blocks = persistent_blocks(problem, bands * math.ceil(problem.y.positions / self.tile), 1)
        grid = Grid(
            blocks, 128 * (TEAMS + 1), self.stages * (2 * self.tile * _DEPTH + self.room) + self._other_bytes
        )
        return self.step(
            problem, grid, *schedule, layer_bytes(problem), divisor_bytes(bands), schedule.stages.shape[1]
        )


def banded_configs(length: int) -> list[Banded]:
    return [Banded(length, 128, 4), Banded(length, 64, 5)] if length <= 32 else []
