"""Configurations and launcher of masked.cu, the kernel for 3 x 3 filters at stride 1."""

import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from zeroskip._kernels.cuda import cuda_step, divisor_bytes, variant_for
from zeroskip._kernels.output_tile import (
    Tiling,
    busiest,
    cluster_sizes,
    gpu_for,
    group_channels,
    group_filters,
    prefetched_bytes,
)
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")
_SUMS_PADDING = 8


class Patch(NamedTuple):
    """What one warp sums."""

    rows: int
    columns: int
    run: int
    """Filters a lane."""
    warps: int
    """As many as a multiprocessor has registers for."""
    group: int


SHAPES = tuple(
    Patch(*shape, group)
    for shape in (
        (7, 7, 2, 12),
        (4, 7, 4, 8),
        (2, 14, 4, 8),
        (4, 14, 2, 8),
        (4, 7, 2, 16),
        (4, 4, 4, 12),
        (2, 14, 2, 16),
        (7, 7, 1, 16),
        (4, 7, 1, 24),
        (2, 7, 1, 32),
    )
    for group in (1, 4)
)


@dataclass(frozen=True)
class Masked:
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
        return 4 * self._warps * self.shape.rows * self.shape.columns * (32 * self.shape.run + _SUMS_PADDING)

    def guess_microseconds(self, problem: Problem, density: float) -> float:
        rows, columns, run, warps, _ = self.shape
        blocks = busiest(gpu_for(problem), self.tiling(problem).blocks, self.cluster)
        resident = min(blocks, warps // self._warps)
        patch, outputs = (rows + 2) * (columns + 2), rows * columns * run
        issue = 70 + 9 * run + 1.8 * patch + 9 * outputs * (density if run > 1 else (1 + density) / 2)
        traffic = 9 * 128 * run / math.prod(self.teams) / 9
        channels = -(-group_channels(problem) // (self.splits * self.cluster))
        sharing = resident * self._warps / 4
        channel = math.hypot(max(issue, traffic) * sharing, max(issue + 10 * patch, 500))
        finishing = 32 * outputs * math.prod(self.teams) * (self.splits / 16 + 0.2 + 0.3 * (self.cluster > 1))
        waves = -(-blocks // resident)
        return (
            1.5 + 0.6 * (self.cluster > 1) + (waves * (1200 + channels * channel) + blocks * finishing) / 1750
        )

    def variant(self, problem: Problem) -> Variant:
        constants = {name.upper(): value for name, value in self.shape._asdict().items()}
        return variant_for(_SOURCE, problem.dtype, problem.activation, **constants)

    def prepare(self, problem: Problem, weight: Tensor) -> Step:
        tiling = self.tiling(problem)
        fields = struct.pack("3i", weight.shape[-1], prefetched_bytes(problem, weight.nbytes), self.splits)
        divisors = divisor_bytes(math.prod(self.teams)) + divisor_bytes(self.teams[1])
        return cuda_step(
            self.variant(problem),
            problem.device,
            blocks=tiling.blocks,
            threads=32 * self._warps,
            fixed=tiling.to_bytes() + fields + divisors,
            tensors=[weight],
            shared_bytes=self.shared_bytes(problem),
            cluster=self.cluster,
        )


def masked_configs(problem: Problem) -> Iterator[Masked]:
    stride, _, dilation, _ = problem.convolution
    if (problem.filter, stride, dilation) != ((3, 3), (1, 1), (1, 1)):
        return
    gpu = gpu_for(problem)
    for shape, teams in itertools.product(SHAPES, ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1))):
        is_too_wide = shape.run > 1 and 16 * shape.run >= group_filters(problem)
        if is_too_wide or min(Masked(shape, teams, 1, 1).tiling(problem).pooled) < 1:
            continue
        for warps in {4, shape.warps // 2, shape.warps}:
            splits = warps // math.prod(teams)
            for cluster in cluster_sizes(gpu) if splits and warps % math.prod(teams) == 0 else ():
                config = Masked(shape, teams, splits, cluster)
                if (
                    splits * cluster <= group_channels(problem)
                    and config.shared_bytes(problem) <= gpu.shared_bytes
                ):
                    yield config
