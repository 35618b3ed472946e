"""Configurations and launcher of direct.cu, the kernel for a few positions."""

from dataclasses import dataclass

from zeroskip._kernels.cuda import Grid
from zeroskip._kernels.mma.warp import SumsInSharedMemory
from zeroskip._kernels.mma.weight import STEP_BYTES, scaling_constants
from zeroskip._kernels.problem import Problem


@dataclass(frozen=True)
class Direct(SumsInSharedMemory):
    splits: int
    """Warps that share out the steps."""
    at_once: int
    """Steps that a warp loads before it multiplies."""

    constants = ("SPLITS", "AT_ONCE", "SPARSE", "WARPS")

    @property
    def warps(self) -> int:
        """Resident on one multiprocessor. A large tile needs all the registers that a thread can have."""
        return 8 if self.rows * self.width >= 1024 else 16

    def other_constants(self, problem: Problem) -> dict[str, int]:
        tiles = {"ROW_TILES": self.rows // 16, "COLUMN_TILES": self.width // 8}
        return (
            tiles
            | {"STEP_BYTES": STEP_BYTES, "HAS_TAPS": problem.filter != (1, 1)}
            | scaling_constants(problem)
        )

    def grid(self, problem: Problem, tiles: int) -> Grid:
        return Grid(tiles, 32 * self.splits, 4 * self.splits * self.rows * (self.width + 1))
