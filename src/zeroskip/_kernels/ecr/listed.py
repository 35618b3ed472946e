"""Configurations and launcher of listed.cu, which serves every layer."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from zeroskip._kernels.cuda import KernelConfig, divisor_bytes
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.output_tile import CLOCKS, SUMS_PADDING, Tiling, cluster_sizes, prefetched_bytes
from zeroskip._kernels.problem import Problem, Step

SHAPES = tuple(itertools.product((1, 2, 4, 8), (8, 16, 32)))
"""Pixels and lanes."""
# Values of a chunk that one warp lists. More would take shared memory from L1, which holds the weight.
_WARP_VALUES = 512


@dataclass(frozen=True)
class Listed(KernelConfig):
    pixels: int
    """That share a list."""
    lanes: int
    """That cover a block's filters, with 16 bytes each."""
    teams: int
    """Sets of pixels in a block."""
    splits: int
    """Warps that share out a set's columns."""
    cluster: int
    """Blocks that do."""

    constants = ("PIXELS", "LANES")

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.lanes

    def tiling(self, problem: Problem) -> Tiling:
        tile = _fewest_tiles(problem, self.pixels * self.teams)
        return Tiling(problem, *tile, self._filters(problem), self.cluster)

    def shared_bytes(self, problem: Problem) -> int:
        warps = self.teams * self.splits
        sums = warps * self.pixels * (self._filters(problem) + SUMS_PADDING)
        team_size, list_size = self._sizes(problem)
        return 4 * max(sums, self.teams * team_size + warps * list_size)

    def guess_microseconds(self, problem: Problem, density: float) -> float:
        """A launch, the busiest multiprocessor's work, and each wave's waits. From timings on an H200.

        The last line's constants are microseconds, and the others clocks for one of what they multiply.
        """
        tiling, gpu = self.tiling(problem), problem.target
        blocks, columns = tiling.busiest, self._block_columns(problem)
        sums = self.pixels * tiling.filters // self.lanes
        warps, pixels = self.teams * self.splits, self.pixels * self.teams
        by_registers = (32 if sums <= 8 else 16) // warps
        resident = min(by_registers, max(1, gpu.shared_bytes // self.shared_bytes(problem)))

        def kept(pixels: int) -> float:
            return columns * (1 - (1 - density) ** pixels**0.13)  # Neighbouring pixels share their zeros.

        steps = self.teams * kept(self.pixels) * self.lanes / 32
        product = math.hypot(steps * (1.7 + 0.16 * sums), 0.35 * self.lanes * kept(pixels))
        gathering = columns * (0.67 + pixels * (0.54 if problem.filter == (1, 1) else 0.74))
        epilogue = pixels * tiling.filters * (0.11 * self.splits + 0.36) + 43 * warps
        waiting = 2100 * math.ceil(columns / (self.splits * self._warp_columns(problem))) + 68 * steps / warps
        cycles = blocks * (gathering + product + epilogue) + waiting * math.ceil(blocks / resident)
        return 0.58 + 0.85 * (self.cluster > 1) + cycles / CLOCKS

    def prepare(self, problem: Problem, weight: Tensor) -> Step:
        tiling, (_, channels, taps, pitch) = self.tiling(problem), weight.shape
        grid = tiling.grid(self.teams * self.splits, self.shared_bytes(problem))
        fields = (pitch, prefetched_bytes(problem, weight.nbytes), self.teams.bit_length() - 1, self.splits)
        columns = (channels * taps, self._block_columns(problem), self._warp_columns(problem))
        sizes = (*columns, *self._sizes(problem))
        return self.step(problem, grid, weight, tiling.to_bytes(), *fields, *sizes, divisor_bytes(taps))

    def _filters(self, problem: Problem) -> int:
        return self.lanes * 16 // problem.dtype.itemsize

    def _block_columns(self, problem: Problem) -> int:
        return -(-problem.group_channels * math.prod(problem.filter) // self.cluster)

    def _warp_columns(self, problem: Problem) -> int:
        """In one of the block's chunks, which are of about equal length."""
        columns = -(-self._block_columns(problem) // self.splits)
        return -(-columns // -(-columns * self.pixels // _WARP_VALUES))

    def _sizes(self, problem: Problem) -> tuple[int, int]:
        """Words of a team's windows, padded so that the teams start on different banks, and of a list."""
        columns = self._warp_columns(problem)
        return round_up(self.splits * columns * self.pixels, 32) + 4 * self.pixels, round_up(columns, 32)


@lru_cache(maxsize=1024)
def _fewest_tiles(problem: Problem, pixels: int) -> tuple[int, int]:
    """The rows and columns, of at most `pixels` together, that cover the output in the fewest tiles."""
    shapes = [Tiling(problem, rows, pixels // rows, 8) for rows in range(1, pixels + 1)]
    best = min((each for each in shapes if min(each.pooled) > 0), key=lambda each: each.blocks)
    return best.rows, best.columns


def listed_configs(problem: Problem) -> Iterator[Listed]:
    gpu, columns = problem.target, problem.group_channels * math.prod(problem.filter)
    positions = math.prod(problem.unpooled_shape[2:])
    fewest_pixels = problem.pool.size**2 if problem.pool else 1
    for (pixels, lanes), teams in itertools.product(SHAPES, (1, 2, 4, 8, 16)):
        is_too_wide = lanes > 8 and 8 * lanes // problem.dtype.itemsize >= problem.group_filters
        if is_too_wide or not fewest_pixels <= pixels * teams < 2 * max(positions, fewest_pixels):
            continue
        for warps, cluster in itertools.product((4, 8, 16), cluster_sizes(gpu)):
            splits = warps // teams
            if splits and (cluster == 1 or columns >= 16 * splits * cluster):
                config = Listed(pixels, lanes, teams, splits, cluster)
                if config.shared_bytes(problem) <= gpu.shared_bytes:
                    yield config
