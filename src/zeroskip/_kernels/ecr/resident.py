"""Configurations and launcher of resident.cu, the kernel for pointwise layers with few positions."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from zeroskip._kernels.cuda import KernelConfig
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.output_tile import CLOCKS, SUMS_PADDING, Tiling, cluster_sizes, usable_multiprocessors
from zeroskip._kernels.problem import Problem, Step

SHAPES = (1, 2, 4)
_CHUNK, _STEP, _MOST_FILTERS = 256, 8, 128


@dataclass(frozen=True)
class Resident(KernelConfig):
    shape: int
    """Runs of 128 bytes in a block's row of weights."""
    pixels: int
    splits: int
    """Ranges of channels for each pixel."""
    warps: int
    cluster: int
    """Blocks that share out the channels."""

    def tiling(self, problem: Problem) -> Tiling:
        return Tiling(problem, 1, self.pixels, 128 * self.shape // problem.dtype.itemsize, self.cluster)

    def shared_bytes(self, problem: Problem) -> int:
        channels, _, input_pitch, list_size = self._sizes(problem)
        sums = self.splits * (self.tiling(problem).filters + SUMS_PADDING)
        weights = 128 * self.shape * (1 + channels)
        return weights + 8 * self.warps * list_size + 4 * self.pixels * (sums + input_pitch)

    def guess_microseconds(self, problem: Problem, density: float) -> float:
        """A launch, the busiest multiprocessor's work, and each wave's waits. From timings on an H200.

        The first two terms of the result are microseconds, and the other constants clocks.
        """
        gpu, channels, items = problem.target, self._sizes(problem)[0], self.pixels * self.splits
        blocks = self.tiling(problem).busiest
        by_registers = (32 if self.shape < 4 else 21) // self.warps
        resident = max(1, min(by_registers, gpu.shared_bytes // self.shared_bytes(problem)))
        waves, weights = math.ceil(blocks / resident), channels * self.shape
        busy = weights * (0.79 + self.pixels * (density + 0.02)) + 24 * items * self.shape + 27 * self.warps
        waiting = 6 * math.ceil(items / self.warps) * channels / self.splits
        # Without room beside the kernel before it, the copy of the weights is not hidden.
        waiting += 0.62 * weights * (2 * blocks > resident)
        cycles = blocks * busy + waves * waiting + 1730 * (waves - 1)
        return 1.94 + 0.1 * (self.cluster > 1) + cycles / CLOCKS

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"RUNS": self.shape}

    def prepare(self, problem: Problem, weight: Tensor) -> Step:
        tiling, fields = self.tiling(problem), (weight.shape[-1], self.splits, *self._sizes(problem))
        grid = tiling.grid(self.warps, self.shared_bytes(problem))
        return self.step(problem, grid, weight, tiling.to_bytes(), *fields)

    def _sizes(self, problem: Problem) -> tuple[int, int, int, int]:
        """Channels of a block and of a split, words of a pixel's inputs, and entries of a list."""
        channels = math.ceil(problem.group_channels / self.cluster)
        in_split = math.ceil(channels / self.splits)
        # A warp stores a few channels of each pixel at once, and the padding gives each its own bank.
        input_pitch = round_up(channels, 32) + (math.ceil(32 / self.pixels) | 1)
        return channels, in_split, input_pitch, round_up(min(in_split, _CHUNK), 2) + 2 * _STEP


def resident_configs(problem: Problem) -> Iterator[Resident]:
    if not problem.is_pointwise or problem.pool is not None or problem.y.shape[2] > 1:
        return
    gpu, width = problem.target, problem.y.shape[3]
    for shape, cluster in itertools.product(SHAPES, cluster_sizes(gpu)):
        filters = 128 * shape // problem.dtype.itemsize
        if shape > 1 and filters >= min(2 * problem.group_filters, 2 * _MOST_FILTERS):
            continue
        in_one_tile = Resident(shape, width, 1, 1, cluster).tiling(problem).blocks
        tiles = {max(1, waves * usable_multiprocessors(gpu, cluster) // in_one_tile) for waves in (1, 2)}
        for pixels, splits in itertools.product({math.ceil(width / each) for each in tiles}, (1, 2, 4)):
            items = pixels * splits
            if problem.group_channels < 32 * (splits * cluster - 1) or (splits > 1 and items > 32):
                continue
            for warps in {math.ceil(items / math.ceil(items / most)) for most in (8, 16)}:
                config = Resident(shape, pixels, splits, warps, cluster)
                if pixels <= 32 * warps and config.shared_bytes(problem) <= gpu.shared_bytes:
                    yield config
