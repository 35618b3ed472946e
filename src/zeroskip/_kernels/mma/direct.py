"""Configurations and launcher of direct.cu, the kernel for a few positions on GPUs other than Hopper."""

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
    ahead: int = 0
    warps: int = 16
    mode: int = 3

    constants = ("SPLITS", "AT_ONCE", "SPARSE", "AHEAD", "WARPS", "MODE")

    def other_constants(self, problem: Problem) -> dict[str, int]:
        tiles = {"ROW_TILES": self.rows // 16, "COLUMN_TILES": self.width // 8}
        return (
            tiles
            | {"STEP_BYTES": STEP_BYTES, "HAS_TAPS": problem.filter != (1, 1)}
            | scaling_constants(problem)
        )

    def grid(self, problem: Problem, tiles: int) -> Grid:
        return Grid(tiles, 32 * self.splits, 4 * self.splits * self.rows * (self.width + 1))
