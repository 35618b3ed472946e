"""Configurations and launcher of stem.cu."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, divisor_bytes, layer_bytes, persistent_blocks
from zeroskip._kernels.layout import ALIGNMENT, round_up
from zeroskip._kernels.problem import NO_POOL, Pair, Problem, Step

MOST_CHANNELS, MOST_TAPS, MOST_FILTERS = 4, 52, 256

_WARP_FILTERS, _WARP_PIXELS, _STEP_TAPS = 32, 16, 4
# A tile's pixels before the pool.
_TILE_PIXELS = (256, 128, 64)
_WIDEST_TILE = 64


@dataclass(frozen=True)
class Stem(KernelConfig):
    rows: int
    columns: int
    """Of a tile of y."""

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"STEPS": _steps(problem)}

    def unpooled(self, problem: Problem) -> Pair:
        size, stride, _ = problem.pool or NO_POOL
        return (self.rows - 1) * stride + size, (self.columns - 1) * stride + size

    def patch(self, problem: Problem) -> Pair:
        stride, _, dilation, _ = problem.convolution
        axes = zip(self.unpooled(problem), stride, dilation, problem.filter, strict=True)
        rows, columns = ((size - 1) * step + spacing * (taps - 1) + 1 for size, step, spacing, taps in axes)
        return rows, columns

    def tiles(self, problem: Problem) -> Pair:
        """Down and across one sample."""
        return math.ceil(problem.y.shape[2] / self.rows), math.ceil(problem.y.shape[3] / self.columns)

    def pixels(self, problem: Problem) -> int:
        return round_up(math.prod(self.unpooled(problem)), _WARP_PIXELS)

    def shared_bytes(self, problem: Problem) -> int:
        pitch = _filter_warps(problem) * _WARP_FILTERS + ALIGNMENT
        return 2 * (self.pixels(problem) * pitch + math.prod(self.patch(problem)) * MOST_CHANNELS)

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        filter_warps, (down, across) = _filter_warps(problem), self.tiles(problem)
        warps, shared = filter_warps * max(1, 4 // filter_warps), self.shared_bytes(problem)
        by_registers = (12 if _steps(problem) > 4 else 20) // warps
        resident = max(1, min(by_registers, problem.target.shared_bytes // (shared + 1024)))
        tiles = problem.y.shape[0] * down * across
        rows, columns = zip(
            (self.rows, self.columns), self.unpooled(problem), self.patch(problem), strict=True
        )
        return self.step(
            problem,
            Grid(persistent_blocks(problem, tiles, resident), 32 * warps, shared),
            weight.derive("stem", lambda: fragments(weight)),
            layer_bytes(problem),
            *(filter_warps, tiles, *problem.unpooled_shape[2:], *(problem.pool or NO_POOL), *rows),
            divisor_bytes(*columns, problem.y.shape[1] // ALIGNMENT, across, down),
        )


def stem_configs(problem: Problem) -> list[Stem]:
    """For each size of tile, the shape that computes and loads the fewest pixels twice or in vain."""
    size, stride, _ = problem.pool or NO_POOL
    _, _, height, width = problem.y.shape

    def tallest(pixels: int, columns: int) -> Stem:
        most = max(1, (pixels // ((columns - 1) * stride + size) - size) // stride + 1)
        return Stem(math.ceil(height / math.ceil(height / most)), columns)

    def work(config: Stem) -> int:
        rows, columns = config.patch(problem)
        # A row of the patch starts in the middle of a sector of x.
        return math.prod(config.tiles(problem)) * (4 * config.pixels(problem) + rows * (columns + 8))

    configs = []
    for pixels in _TILE_PIXELS:
        shapes = [tallest(pixels, columns) for columns in range(1, min(width, _WIDEST_TILE) + 1)]
        small = [each for each in shapes if each.pixels(problem) <= pixels]
        fitting = [each for each in small if each.shared_bytes(problem) <= problem.target.shared_bytes]
        configs += [min(fitting, key=work)] if fitting else []
    return list(dict.fromkeys(configs))


def fragments(weight: StoredWeight) -> Tensor:
    """mma's first operands, in which a lane has all the channels of one tap, of four adjacent filters."""
    filters, channels, *_ = weight.shape
    values = weight.to_matrix().view(filters, -1, channels)
    spare_taps = -values.shape[1] % _STEP_TAPS
    values = F.pad(values, (0, MOST_CHANNELS - channels, 0, spare_taps, 0, -filters % _WARP_FILTERS))
    # From [warp, g, m, half, step, q, pair of channels, 2] to [warp, step, m, g, q, pair, half, 2].
    split = values.reshape(len(values) // _WARP_FILTERS, 8, 2, 2, -1, _STEP_TAPS, 2, 2)
    return split.permute(0, 4, 2, 1, 5, 6, 3, 7).contiguous()


def _steps(problem: Problem) -> int:
    return math.ceil(math.prod(problem.filter) / _STEP_TAPS)


def _filter_warps(problem: Problem) -> int:
    return math.ceil(problem.y.shape[1] / _WARP_FILTERS)
