"""Configurations and launcher of scatter.cu."""

import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import cuda_step, divisor_bytes, variant_for
from zeroskip._kernels.layout import round_up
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
from zeroskip._kernels.scnn.lists import MOST_PLANES, lists_of, phases, reach
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")

WORDS = (1, 2, 3, 5)
"""The sizes of patch that are compiled, in units of 32 pixels."""
_LONGEST_REACH, _MOST_PHASES = 9, 16
# Of shared memory: the spare words, the exponents, and the end of the last list.
_OTHER_WORDS = 36


@dataclass(frozen=True)
class Scatter:
    rows: int
    columns: int
    filters: int
    warps: int
    cluster: int
    is_fixed_point: bool = True
    is_alone: bool = False

    def tiling(self, problem: Problem) -> Tiling:
        return Tiling(problem, self.rows, self.columns, self.filters, self.cluster)

    def patch(self, problem: Problem) -> tuple[int, int]:
        rows, columns = reach(problem)
        return self.rows + rows, self.columns + columns

    def fits(self, problem: Problem) -> bool:
        return (
            min(self.tiling(problem).pooled) > 0
            and math.prod(self.patch(problem)) <= 32 * WORDS[-1]
            and self._chunk(problem) >= min(self._block_planes(problem), 8)
        )

    def guess_microseconds(self, problem: Problem, density: float, weight_density: float) -> float:
        blocks = busiest(gpu_for(problem), self.tiling(problem).blocks, self.cluster)
        planes, patch = self._block_planes(problem), math.prod(self.patch(problem))
        size, chunks = self.rows * self.columns * self.filters, -(-planes // self._chunk(problem))
        taps = math.prod(problem.filter) / math.prod(phases(problem))
        load = weight_density * taps * min(self.filters, group_filters(problem)) / 32
        nonzeros = density * (patch + self.rows * self.columns) / 2
        scattering = nonzeros * (load + 2 * math.sqrt(load) + 2) * (1.3 if self.is_fixed_point else 2)
        busy = planes * (scattering + 25 + 8 * math.ceil(patch / 32)) + size * 0.15 * chunks
        finishing = size * (0.2 + 0.3 * (self.cluster > 1))
        waiting = chunks * (1500 + self._chunk(problem) / self.warps * (300 + 20 * nonzeros))
        resident = min(
            blocks, 32 // self.warps, max(1, gpu_for(problem).shared_bytes // self.shared_bytes(problem))
        )
        return 1.5 + 0.6 * (self.cluster > 1) + blocks * (busy + finishing + waiting / resident) / 1750

    def variant(self, problem: Problem) -> Variant:
        words = next(each for each in WORDS if 32 * each >= math.prod(self.patch(problem)))
        return variant_for(_SOURCE, problem.dtype, problem.activation, WORDS=words)

    def prepare(self, problem: Problem, weight: BitmaskWeight) -> Step:
        *tensors, suits_fixed_point = lists = lists_of(problem, weight, self.filters)
        if self.is_fixed_point and not suits_fixed_point:
            return replace(self, is_fixed_point=False).prepare(problem, weight)
        tiling, patch = self.tiling(problem), self.patch(problem)
        fields = struct.pack(
            "9i",
            self.filters.bit_length() - 1,
            _planes(problem),
            self._block_planes(problem),
            self._chunk(problem),
            math.prod(patch),
            self._list_size(problem),
            self._copies(problem),
            self.is_fixed_point,
            prefetched_bytes(problem, lists.values.nbytes) // problem.dtype.itemsize,
        )
        divisors = (patch[1], math.prod(phases(problem)), phases(problem)[1])
        return cuda_step(
            self.variant(problem),
            problem.device,
            blocks=tiling.blocks,
            threads=32 * self.warps,
            fixed=tiling.to_bytes() + fields + b"".join(map(divisor_bytes, divisors)),
            tensors=tensors,
            shared_bytes=self.shared_bytes(problem),
            cluster=self.cluster,
        )

    @property
    def _tile_bytes(self) -> int:
        return 4 * self.rows * self.columns * self.filters

    def _block_planes(self, problem: Problem) -> int:
        return -(-_planes(problem) // self.cluster)

    def _list_size(self, problem: Problem) -> int:
        return round_up(math.prod(self.patch(problem)) + 1, 2)

    def _spare_bytes(self, problem: Problem) -> int:
        """What the lists and the sums may take."""
        return gpu_for(problem).shared_bytes - 4 * (self.filters + 2 * MOST_PLANES + _OTHER_WORDS)

    def _chunk(self, problem: Problem) -> int:
        """Planes. A block's chunks are of about equal length."""
        room = (self._spare_bytes(problem) - 2 * self._tile_bytes) // (8 * self._list_size(problem))
        planes = self._block_planes(problem)
        return -(-planes // -(-planes // min(room, MOST_PLANES))) if room > 0 else 0

    def _copies(self, problem: Problem) -> int:
        room = self._spare_bytes(problem) - 8 * self._chunk(problem) * self._list_size(problem)
        return 1 if self.is_fixed_point else min(room // self._tile_bytes, self.warps, self._chunk(problem))

    def shared_bytes(self, problem: Problem) -> int:
        sums = (self._copies(problem) + self.is_fixed_point) * self._tile_bytes
        size = (
            sums
            + 8 * self._chunk(problem) * (self._list_size(problem) + 1)
            + 4 * (self.filters + _OTHER_WORDS)
        )
        return max(size, 116 * 1024 * self.is_alone)


def is_within_reach(problem: Problem) -> bool:
    """Whether a place has bits for every tap, and a patch has room for one output."""
    side = problem.pool.size if problem.pool else 1
    has_bits = max(reach(problem)) <= _LONGEST_REACH and max(phases(problem)) <= _MOST_PHASES
    return has_bits and Scatter(side, side, 32, 16, 1).fits(problem)


def scatter_configs(problem: Problem) -> Iterator[Scatter]:
    _, _, height, width = problem.unpooled_shape
    size, stride, _ = problem.pool or (1, 1, 0)

    def sides(length: int, outputs: tuple[int, ...]) -> set[int]:
        """Before pooling, of tiles that split `length` evenly."""
        pooled = -(-length // stride)
        return {(-(-pooled // -(-pooled // max(1, most // stride))) - 1) * stride + size for most in outputs}

    tiles = itertools.product(
        sides(height, (1, 4, 8, 14)), sides(width, (1, 4, 8, 14) if height > 1 else (1, 4, 32, 64))
    )
    strips = [
        filters for filters in (32, 64, 128, 256) if filters == 32 or filters < 2 * group_filters(problem)
    ]
    for tile, filters, warps, cluster in itertools.product(
        tiles, strips, (16, 32), cluster_sizes(gpu_for(problem))
    ):
        config = Scatter(*tile, filters, warps, cluster)
        if (cluster == 1 or _planes(problem) >= 16 * cluster) and config.fits(problem):
            yield config


def _planes(problem: Problem) -> int:
    return group_channels(problem) * math.prod(phases(problem))
