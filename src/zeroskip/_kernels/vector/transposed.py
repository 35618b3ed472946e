"""Configurations and launcher of transposed.cu, the kernel for short vectors and many positions."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import layer_variant
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Load, group_step, groups_of
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")

_STAGES = 4


@dataclass(frozen=True)
class Transposed:
    length: int
    """V."""
    share: int
    """Groups in one warp."""
    warps: int
    tile: int
    """Positions in a block."""
    depth: int
    """Columns of the weight, kept or not, in a stage."""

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

    def variant(self, problem: Problem) -> Variant:
        return layer_variant(
            _SOURCE,
            problem,
            LENGTH=self.length,
            SHARE=self.share,
            WARPS=self.warps,
            PANELS=self.tile // 64,
            DEPTH=self.depth,
        )

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        groups = groups_of(problem, weight)
        conv_groups = problem.convolution.groups
        blocks = conv_groups * math.ceil(len(groups.rows) // conv_groups / (self.share * self.warps))
        return group_step(
            self.variant(problem),
            problem,
            groups,
            blocks=blocks * math.ceil(problem.y.positions / self.tile),
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes,
        )


def transposed_configs(length: int) -> list[Transposed]:
    shapes = [(1 if length == 32 else 2, 16, 64, 256), (1, 8, 64, 128)]
    return [Transposed(length, *shape) for shape in shapes] if length <= 32 else []
