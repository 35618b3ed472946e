"""Configurations and launcher of direct.cu, the kernel for layers with few outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import LARGEST_FILTER, Grid, divisor_bytes, layer_bytes
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging
from zeroskip._kernels.unstructured.bitmask import SEGMENT, bitmask_fields
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work, lane_staging

LOADS = (1, 2, 4)
_MOST_WARPS = 32


@dataclass(frozen=True)
class Direct(UnstructuredConfig):
    loads: int
    """Positions in one lane."""
    filters: int
    """In one block."""
    splits: int
    """Warps that share out a filter's columns."""

    constants = ("LOADS",)

    def blocks(self, problem: Problem) -> int:
        tiles = math.ceil(math.prod(problem.unpooled_shape) / problem.y.shape[1] / (32 * self.loads))
        return math.ceil(problem.y.shape[1] / self.filters) * tiles

    def staging(self, problem: Problem) -> Staging:
        return lane_staging(problem)

    def guess_microseconds(self, work: Work) -> float:
        """A launch, then issue slots beside each wave's latency. From timings on an H100.

        Constants are microseconds for a warp, a segment or a nonzero, and a window's addresses add a fifth.
        """
        warps, blocks = self.filters * self.splits, self.blocks(work.problem)
        in_turn = math.ceil(blocks / work.gpu.multiprocessors)
        segments = math.ceil(work.columns / SEGMENT / self.splits)
        nonzeros = min(segments * SEGMENT, work.columns) * work.density
        issue = in_turn * warps * (0.05 + 0.01 * segments + (nonzeros + 8) * (0.0008 + 0.0014 * self.loads))
        waves = math.ceil(in_turn / (_MOST_WARPS // warps))
        latency = waves * (1.2 + nonzeros * 0.03 * max(1, self.loads / 2))
        return 1.2 + math.hypot(issue, latency) * (1 if work.problem.is_pointwise else 1.2)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        rows, warps = weight.shape[0], self.filters * self.splits
        divisors = divisor_bytes(self.splits, math.ceil(rows / self.filters), problem.group_filters)
        grid = Grid(self.blocks(problem), 32 * warps, 512 * warps)
        return self.step(problem, grid, *bitmask_fields(weight), layer_bytes(problem), divisors)


def direct_configs(work: Work) -> Iterator[Direct]:
    if max(work.problem.filter) > LARGEST_FILTER:
        return
    segments = math.ceil(work.columns / SEGMENT)
    # Only counts of warps that shorten the longest share.
    shares = {math.ceil(segments / splits) for splits in (1, 2, 3, 4, 6, 8, 12, 16)}
    for loads in LOADS:
        for splits in sorted(math.ceil(segments / share) for share in shares):
            for filters in (1, 2, 4, 8, 16, 32):
                if 8 <= filters * splits <= _MOST_WARPS and (loads == 1 or 16 * loads < work.positions):
                    yield Direct(loads, filters, splits)
