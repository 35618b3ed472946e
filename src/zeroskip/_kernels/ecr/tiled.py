"""Configurations and launcher of tiled.cu, the kernel for tensor cores."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.cuda import KernelConfig, divisor_bytes
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.output_tile import CLOCKS, Tiling, cluster_sizes, prefetched_bytes
from zeroskip._kernels.problem import Pair, Problem, Step


class Warp(NamedTuple):
    """What one warp sums."""

    runs: int
    """Of 32 filters."""
    tiles: int
    """Of 8 pixels."""
    loads: int
    """Inputs that each of its threads holds for the next chunk."""


SHAPES = (Warp(1, 4, 32), Warp(1, 7, 32), Warp(2, 7, 32), Warp(2, 7, 48))
_MOST_CHANNELS = 1024  # A warp has a lane for each word of a chunk's mask.
_MOST_FILTERS = 128


class _Memory(NamedTuple):
    """A block's shared memory, in bytes."""

    stage: int
    patch_at: int
    list_at: int
    masks_at: int
    pixel: int
    row: int
    total: int


@dataclass(frozen=True)
class Tiled(KernelConfig):
    shape: Warp
    teams: int
    """Sets of pixels in a block."""
    strips: int
    """Sets of filters."""
    splits: int
    """Warps that share out the list."""
    cluster: int
    """Blocks that share out the channels."""
    chunk: int
    """Channels that are listed together."""

    @property
    def warps(self) -> int:
        return self.teams * self.strips * self.splits

    @property
    def filters(self) -> int:
        return 32 * self.shape.runs * self.strips

    def has_chunks(self, problem: Problem) -> bool:
        return self.chunk < _block_channels(problem, self.cluster)

    def most_warps(self, problem: Problem) -> int:
        """That a multiprocessor has registers for."""
        return 16 if self.shape.runs * self.shape.tiles <= (4 if self.has_chunks(problem) else 8) else 8

    def tiling(self, problem: Problem) -> Tiling:
        return Tiling(problem, *self._tile(problem)[0], self.filters, self.cluster)

    def shared_bytes(self, problem: Problem) -> int:
        return self._memory(problem).total

    def guess_microseconds(self, problem: Problem, density: float) -> float:
        """A launch, the busiest multiprocessor's work, and each wave's waits. From timings on an H200.

        The last line's constants are microseconds, and the others clocks for one of what they multiply.
        `density` does not count, since few channels are zero all over a tile.
        """
        gpu, (tile, patch), (runs, tiles, _) = problem.target, self._tile(problem), self.shape
        tiling, channels = self.tiling(problem), _block_channels(problem, self.cluster)
        resident = min(gpu.shared_bytes // self.shared_bytes(problem), self.most_warps(problem) // self.warps)
        rows, inputs = channels * math.prod(problem.filter), channels * math.prod(patch)
        steps, outputs = math.ceil(rows / (8 * self.splits)), math.prod(tile) * self.filters
        product = 2.4 * steps * self.warps * (4 * runs + tiles)
        busy = product + 1.5 * channels * patch[0] + outputs * (0.11 + 0.105 * self.splits) + 50 * self.warps
        chunks, waves = math.ceil(channels / self.chunk), math.ceil(tiling.busiest / resident)
        waiting = 12.4 * steps * runs * tiles + (inputs + 0.8 * outputs) / self.warps + 1540 * (chunks - 1)
        read = tiling.blocks * (rows * self.filters + inputs) * problem.dtype.itemsize / gpu.multiprocessors
        cycles = tiling.busiest * busy + waves * waiting + 3400 * (waves - 1) + 0.012 * read
        return 1.7 + 0.66 * (self.cluster > 1) + cycles / CLOCKS

    def other_constants(self, problem: Problem) -> dict[str, int]:
        span = _span(problem)
        return {
            "RUNS": self.shape.runs,
            "TILES": self.shape.tiles,
            "HAS_CHUNKS": int(self.has_chunks(problem)),
            "MOST_WARPS": self.most_warps(problem),
            "SPAN": span,
            "ITEMS": _items(self.shape, span),
            "READS_QUADS": int(problem.x.is_in_runs(1, 4) and problem.group_channels % 4 == 0),
        }

    def prepare(self, problem: Problem, weight: Tensor) -> Step:
        tiling, memory, patch = self.tiling(problem), self._memory(problem), self._tile(problem)[1]
        (stride, _, dilation, _), steps, taps = (
            problem.convolution,
            _steps(problem),
            math.prod(problem.filter),
        )
        channels, pitches = _block_channels(problem, self.cluster), (memory.row, memory.pixel)
        prefetched = prefetched_bytes(problem, weight.nbytes) if self.has_chunks(problem) else 0
        word_shift = (min(self.warps, -(-self.chunk // 32)) - 1).bit_length()
        work = (weight.shape[-1], prefetched, channels, self.chunk, taps, self.splits, word_shift)
        row_shift = (self.filters * problem.dtype.itemsize).bit_length() - 1
        jumps = [each[axis] // steps[axis] * pitches[axis] for each in (stride, dilation) for axis in (0, 1)]
        places = (row_shift, *memory[:4], math.prod(patch), *steps, memory.pixel, memory.row, *jumps)
        divisors = divisor_bytes(self.teams, self.strips, taps, -(-math.prod(patch) // 32), patch[1])
        grid = tiling.grid(self.warps, memory.total)
        return self.step(problem, grid, weight, tiling.to_bytes(), *work, *places, divisors)

    def _tile(self, problem: Problem) -> tuple[Pair, Pair]:
        return _tile_and_patch(problem, 8 * self.shape.tiles * self.teams)

    def _memory(self, problem: Problem) -> _Memory:
        (tile, patch), rows = self._tile(problem), self.chunk * math.prod(problem.filter)
        row_bytes = self.filters * problem.dtype.itemsize
        stage = round_up(rows, 2) * row_bytes
        patch_at = row_bytes + stage * (1 + self.has_chunks(problem))
        # With these pitches, any eight pixels that follow each other in the tile are on different banks.
        pixel = 4 * (round_up(self.chunk, 8) + 4)
        row = patch[1] * pixel + (tile[1] - patch[1]) * pixel % 128
        list_at = patch_at + patch[0] * row
        masks_at = list_at + 8 * (rows + 8 * (self.splits + 1))  # The list is read one step ahead.
        sums = 4 * self.splits * math.prod(tile) * self.filters
        return _Memory(stage, patch_at, list_at, masks_at, pixel, row, max(masks_at + 128, sums))


def _span(problem: Problem) -> int:
    return 4 if problem.group_channels <= 8 else 16


def _items(shape: Warp, span: int) -> int:
    return min(shape.loads // span, 4)


def _block_channels(problem: Problem, cluster: int) -> int:
    return round_up(-(-problem.group_channels // cluster), 4)


def _steps(problem: Problem) -> Pair:
    """Between the rows, and the columns, of x that any tap reads."""
    stride, _, dilation, _ = problem.convolution
    rows, columns = (math.gcd(stride[axis], dilation[axis] * (problem.filter[axis] > 1)) for axis in (0, 1))
    return rows, columns


@lru_cache(maxsize=1024)
def _tile_and_patch(problem: Problem, pixels: int) -> tuple[Pair, Pair]:
    """The tile of at most `pixels` that covers the output the fewest times, and then reads the least."""
    (stride, _, dilation, _), steps = problem.convolution, _steps(problem)

    def patch(tile: Pair) -> Pair:
        rows, columns = (
            ((tile[axis] - 1) * stride[axis] + (problem.filter[axis] - 1) * dilation[axis]) // steps[axis] + 1
            for axis in (0, 1)
        )
        return rows, columns

    def evened(tiling: Tiling) -> Pair:
        """As many tiles, and no larger than that needs."""
        pool_stride, sides = problem.pool.stride if problem.pool else 1, (tiling.rows, tiling.columns)
        needed = (-(-problem.y.shape[2 + axis] // tiling.counts[1 - axis]) for axis in (0, 1))
        rows, columns = (
            side - (has - needs) * pool_stride
            for side, has, needs in zip(sides, tiling.pooled, needed, strict=True)
        )
        return rows, columns

    def cost(tiling: Tiling) -> tuple[int, int]:
        rows, columns = patch(evened(tiling))
        return tiling.blocks, rows * (columns + 7)  # A row's ends waste part of a 32-byte sector.

    tilings = [Tiling(problem, rows, pixels // rows, 8) for rows in range(1, min(pixels, 32) + 1)]
    tile = evened(min((each for each in tilings if min(each.pooled) > 0), key=cost))
    return tile, patch(tile)


def has_tensor_cores(problem: Problem) -> bool:
    """Whether the GPU has them, and the problem may use them."""
    is_allowed = problem.dtype != torch.float32 or problem.allow_tf32
    return is_allowed and problem.gpu is not None and problem.gpu.capability >= (8, 0)


def tiled_configs(problem: Problem) -> Iterator[Tiled]:
    if not has_tensor_cores(problem):
        return
    most_filters = min(_MOST_FILTERS, max(32, 2 * problem.group_filters - 1))
    for shape, teams, strips in itertools.product(SHAPES, (1, 2, 4, 8), (1, 2, 4)):
        pixels = 8 * shape.tiles * teams
        if (
            2 * math.prod(_tile_and_patch(problem, pixels)[0]) <= pixels
            or 32 * shape.runs * strips > most_filters
        ):
            continue
        for warps, cluster in itertools.product((4, 8, 16), cluster_sizes(problem.target)):
            channels = _block_channels(problem, cluster)
            has_work = cluster == 1 or (channels >= 16 and (cluster - 1) * channels < problem.group_channels)
            if has_work and warps >= teams * strips:
                yield from _with_chunks(
                    problem, Tiled(shape, teams, strips, warps // (teams * strips), cluster, 0)
                )


def _with_chunks(problem: Problem, config: Tiled) -> Iterator[Tiled]:
    """With the largest chunk that fits, and with the largest that leaves room for a second block."""
    span, channels = _span(problem), _block_channels(problem, config.cluster)
    patch = _tile_and_patch(problem, 8 * config.shape.tiles * config.teams)[1]
    spans = config.warps * _items(config.shape, span) // -(-math.prod(patch) // 32)
    most, room = min(_MOST_CHANNELS, spans * span, round_up(channels, span)), problem.target.shared_bytes
    even = (round_up(-(-channels // count), span) for count in (1, 2, 3, 4, 6, 8, 16))
    for chunk in sorted({*even, span, 2 * span}, reverse=True):
        if chunk > most:
            continue
        config = replace(config, chunk=chunk)
        if config.warps <= config.most_warps(problem) and (size := config.shared_bytes(problem)) <= room:
            yield config
            room = problem.target.shared_bytes // 2 - 1024
            if size <= room:
                return
