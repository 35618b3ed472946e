"""Configurations and launcher of masked.cu, the kernel for 3 x 3 filters at stride 1 and 1 x 1 ones."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from zeroskip._kernels.cuda import KernelConfig, divisor_bytes
from zeroskip._kernels.output_tile import CLOCKS, SUMS_PADDING, Tiling, cluster_sizes, prefetched_bytes
from zeroskip._kernels.problem import Problem, Step


class Patch(NamedTuple):
    """What one warp sums."""

    rows: int
    columns: int
    run: int
    """Filters a lane."""
    warps: int
    """As many as a multiprocessor has registers for."""
    group: int
    """Pixels that one more branch skips together. 4 pays from about 70% zeros."""
    side: int = 3
    """Of the filter."""
    channels: int = 1
    """In one step."""


SHAPES = (
    Patch(7, 7, 2, 12, 1),
    Patch(1, 14, 8, 12, 1, side=1, channels=2),
    Patch(1, 14, 8, 12, 4, side=1, channels=2),
    Patch(1, 7, 8, 12, 1, side=1, channels=4),
    Patch(4, 7, 2, 16, 1),
    Patch(4, 7, 2, 16, 4),
    Patch(2, 14, 2, 16, 4),
    Patch(4, 4, 4, 12, 1),
    Patch(4, 7, 1, 24, 1),
    Patch(2, 7, 1, 32, 4),
)


@dataclass(frozen=True)
class Masked(KernelConfig):
    shape: Patch
    teams: tuple[int, int]
    """Patches down and across a block."""
    splits: int
    """Warps that share out a patch's channels."""
    cluster: int
    """Blocks that do."""

    @property
    def _warps(self) -> int:
        return math.prod(self.teams) * self.splits

    def tiling(self, problem: Problem) -> Tiling:
        (down, across), shape = self.teams, self.shape
        return Tiling(problem, down * shape.rows, across * shape.columns, 32 * shape.run, self.cluster)

    def shared_bytes(self, problem: Problem) -> int:
        return 4 * self._warps * self.shape.rows * self.shape.columns * (32 * self.shape.run + SUMS_PADDING)

    def guess_microseconds(self, problem: Problem, density: float) -> float:
        """A launch, each warp's steps on 4 schedulers, and each wave's waits. From timings on an H200.

        The last line's constants are microseconds, and the others clocks for one of what they multiply.
        """
        rows, columns, run, warps, group, side, channels = self.shape
        blocks = self.tiling(problem).busiest
        teams, waves = math.prod(self.teams), math.ceil(blocks / (warps // self._warps))
        values, weights = channels * (rows + side - 1) * (columns + side - 1), channels * side**2 * run
        branches = values * (1 if group == 1 else 1.25 - (1 - density) ** group)
        step = math.hypot(100 + 0.5 * branches + weights * rows * columns * density, 7 * weights / teams)
        steps = math.ceil(problem.group_channels / (self.splits * self.cluster * channels))
        epilogue = 32 * run * rows * columns * teams * (0.097 * self.splits + 0.44)
        cycles = blocks * (steps * step * self._warps / 4 + epilogue) + waves * (11 * steps * values + 400)
        return 0.93 + 0.63 * (self.cluster > 1) + cycles / CLOCKS

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {name.upper(): value for name, value in self.shape._asdict().items()}

    def prepare(self, problem: Problem, weight: Tensor) -> Step:
        tiling = self.tiling(problem)
        divisors = divisor_bytes(math.prod(self.teams), self.teams[1])
        fields = (weight.shape[-1], prefetched_bytes(problem, weight.nbytes), self.splits, divisors)
        grid = tiling.grid(self._warps, self.shared_bytes(problem))
        return self.step(problem, grid, weight, tiling.to_bytes(), *fields)


def _suits(shape: Patch, problem: Problem) -> bool:
    stride, _, dilation, _ = problem.convolution
    return (
        problem.filter == (shape.side, shape.side)
        and (shape.side == 1 or stride == dilation == (1, 1))
        and problem.group_channels % shape.channels == 0
        and (shape.run == 1 or 16 * shape.run < problem.group_filters)
    )


def masked_configs(problem: Problem) -> Iterator[Masked]:
    gpu, shapes = problem.target, [shape for shape in SHAPES if _suits(shape, problem)]
    for shape, teams in itertools.product(shapes, ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))):
        if min(Masked(shape, teams, 1, 1).tiling(problem).pooled) < 1:
            continue
        warp_counts = sorted({4, shape.warps // 2, shape.warps})
        for warps, cluster in itertools.product(warp_counts, cluster_sizes(gpu)):
            splits, spare = divmod(warps, math.prod(teams))
            config = Masked(shape, teams, splits, cluster)
            has_work = splits * cluster * shape.channels <= problem.group_channels
            if has_work and not spare and config.shared_bytes(problem) <= gpu.shared_bytes:
                yield config
