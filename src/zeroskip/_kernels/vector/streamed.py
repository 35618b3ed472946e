"""Configurations and launcher of streamed.cu, the Hopper kernel for short vectors and many positions."""

import math
from dataclasses import dataclass

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, divisor_bytes, layer_bytes, persistent_blocks
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load
from zeroskip._kernels.vector.schedule import SHORTEST_VECTOR, Shape, schedule_of
from zeroskip._runtime.gpu import hopper_shared_bytes

MOST_TAPS = 31

_MOST_STAGES = 8
_PATCH_BYTES = 32 * 68 * 4

_SHAPES_BY_LENGTH: dict[int, list[tuple[int, ...]]] = {
    32: [(256, 128, 128, 2, 1), (256, 128, 64, 1, 1, 2), (128, 128, 128, 2, 1), (128, 64, 128, 2, 2)],
    16: [(128, 64, 128, 1, 2), (64, 64, 128, 2, 2)],
    8: [(64, 64, 128, 1, 2)],
}


@dataclass(frozen=True)
class Streamed(KernelConfig):
    length: int
    """V."""
    rows: int
    """In a band."""
    tile: int
    """Positions in a block."""
    depth: int
    """Rows of x in a stage."""
    products: int
    """For each group in a stage."""
    blocks: int
    """Resident on one multiprocessor."""
    producers: int = 1
    """Warpgroups that fill the stages. One cannot keep up with the shortest."""

    constants = ("TILE", "TEAMS", "PRODUCERS", "DEPTH", "PRODUCTS", "STAGES", "BLOCKS")

    @property
    def stages(self) -> int:
        room = hopper_shared_bytes(self.blocks) - self.teams * _PATCH_BYTES
        return min(_MOST_STAGES, room // self._stage_bytes)

    @property
    def teams(self) -> int:
        return self.tile // 64

    @property
    def _shape(self) -> Shape:
        return Shape(self.rows // max(self.length, SHORTEST_VECTOR), self.depth, self.products)

    @property
    def _stage_bytes(self) -> int:
        """With its two barriers."""
        product_bytes = 32 * self.rows + 16 * self._shape.groups
        return 2 * self.tile * (self.depth + 8) + self.products * product_bytes + 16

    def guess_microseconds(self, load: Load) -> float:
        """A launch, each tile's clocks of shared memory and its stores, and a wait for each stage.

        Blocks of one team keep shared memory less busy.
        """

        def union(rows: int) -> float:
            return float(load.columns * (1 - (1 - load.kept / load.columns) ** (rows / self.length)))

        groups, columns = self._shape.groups, union(self.rows)
        stages = math.ceil(max(1, union(self.rows // groups) / (16 * self.products), columns / self.depth))
        bands = math.ceil(load.groups * self.length / self.rows)
        tiles = load.busiest(bands * math.ceil(load.positions / self.tile))
        gathers = stages * self.products * self.teams * (groups * 16 + self.rows / 4)
        fill = (2 * columns * self.tile + 32 * stages * self.products * self.rows) / 128
        work = (gathers + fill) / (1400 if self.teams > 1 else 820) + self.rows * self.tile / 2e4
        return 1.3 + tiles * work + math.ceil(tiles / self.blocks) * 0.03 * stages

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"LENGTH": self.rows // self._shape.groups, "GROUPS": self._shape.groups}

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        schedule = schedule_of(weight, self._shape)
        bands = len(schedule.rows)
        blocks = persistent_blocks(problem, bands * math.ceil(problem.y.positions / self.tile), self.blocks)
        shared_bytes = self.stages * self._stage_bytes + self.teams * _PATCH_BYTES
        grid = Grid(blocks, 128 * (self.teams + self.producers), shared_bytes)
        return self.step(
            problem, grid, *schedule, layer_bytes(problem), divisor_bytes(bands), schedule.stages.shape[1]
        )


def streamed_configs(length: int) -> list[Streamed]:
    shapes = _SHAPES_BY_LENGTH.get(max(length, SHORTEST_VECTOR), [])
    return [Streamed(length, *shape) for shape in shapes]
