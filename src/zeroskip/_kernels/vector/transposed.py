"""Configurations and launcher of transposed.cu, the kernel for short vectors and many positions."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroskip._kernels.cuda import variant_for
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.vector.groups import Groups, Load, group_step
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
    rotate: int = 1

    @property
    def shared_bytes(self) -> int:
        """The ring, and a row of zeros."""
        return 2 * self.tile * (_STAGES * self.depth + 1)

    def guess_microseconds(self, load: Load) -> float:
        groups = self.share * self.warps
        blocks = load.busiest(math.ceil(load.groups / groups) * math.ceil(load.positions / self.tile))
        rounds = load.kept / 16 + 1
        gathers = rounds * (0.1 + groups * self.tile * (2.4e-4 + self.length * 6e-6))
        return 1.4 + blocks * (
            1.0 + gathers + load.columns * self.tile / 9e4 + groups * self.length * self.tile / 2e4
        )

    def variant(self, problem: Problem) -> Variant:
        return variant_for(
            _SOURCE,
            problem.dtype,
            problem.activation,
            LENGTH=self.length,
            SHARE=self.share,
            WARPS=self.warps,
            PANELS=self.tile // 64,
            DEPTH=self.depth,
            ROTATE=self.rotate,
        )

    def prepare(self, problem: Problem, groups: Groups) -> Step:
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
    shapes = {
        32: [(1, 16, 64, 256), (1, 8, 128, 128), (2, 8, 64, 256), (1, 8, 64, 128)],
        16: [
            (2, 16, 64, 256),
            (1, 16, 128, 128),
            (4, 8, 64, 256),
            (2, 8, 128, 128),
            (1, 16, 64, 128),
            (1, 8, 64, 128),
        ],
    }.get(
        length,
        [
            (4, 12, 64, 256),
            (2, 16, 64, 256),
            (2, 16, 128, 128),
            (3, 16, 64, 256),
            (2, 16, 64, 128),
            (1, 16, 64, 128),
            (1, 8, 64, 128),
        ],
    )
    return [Transposed(length, *shape, r) for shape in shapes for r in (0, 1, 2)] if length <= 32 else []
