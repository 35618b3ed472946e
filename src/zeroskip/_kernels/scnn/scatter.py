"""Configurations and launcher of scatter.cu."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import KernelConfig, divisor_bytes
from zeroskip._kernels.layout import even_share, round_up
from zeroskip._kernels.output_tile import CLOCKS, Tiling, cluster_sizes, prefetched_bytes
from zeroskip._kernels.problem import NO_POOL, Problem, Step
from zeroskip._kernels.scnn.lists import MOST_PLANES, lists_of, phases, reach

# The sizes of patch that are compiled, in units of 32 pixels.
_WORDS = (1, 2, 3, 5)
_LONGEST_REACH, _MOST_PHASES = 9, 16
# Shorter lists would be mostly padding.
_FEWEST_ENTRIES = 40


class _Plan(NamedTuple):
    """A block's share of the work and of shared memory, in the kernel's terms."""

    patch: tuple[int, int]
    block_planes: int
    chunk: int
    """0 if not even one plane has room."""
    list_size: int
    sizes: tuple[int, int, int, int]
    """In words: a row of the sums, the sums, the inbox and the totals."""
    shared_bytes: int


@dataclass(frozen=True)
class Scatter(KernelConfig):
    rows: int
    columns: int
    filters: int
    warps: int
    cluster: int
    copies: int
    """Of each sum. With two, a weight goes to the one whose bank is less busy."""

    @property
    def _octets(self) -> int:
        """Of filters, that one block of the cluster writes."""
        return -(-self.filters // (8 * self.cluster))

    def tiling(self, problem: Problem) -> Tiling:
        return Tiling(problem, self.rows, self.columns, self.filters, self.cluster)

    def plan(self, problem: Problem) -> _Plan:
        (reach_rows, reach_columns), patch = reach(problem), _patch(problem, self.rows, self.columns)
        # A list is read two entries at a time, and one pair ahead.
        list_size = round_up(math.prod(patch) + 1, 2)
        slots = self.copies * self.filters
        sums_row = (self.columns + reach_columns) * slots
        sums_size = (self.rows + 2 * reach_rows) * sums_row + reach_columns * slots
        pixels, planes = self.rows * self.columns | 1, -(-_planes(problem) // self.cluster)
        inbox_size = 4 + 8 * self.cluster * self._octets * pixels if self.cluster > 1 else 0
        # In a cluster, the totals of the last chunk go straight to the inboxes.
        for totals_size in (0, pixels * self.filters)[self.cluster == 1 :]:
            fixed = 4 * (sums_size + inbox_size + totals_size + 4)
            room = min(MOST_PLANES, (problem.target.shared_bytes - fixed) // (8 * list_size + 4))
            if room >= planes:
                break
        chunk = even_share(planes, room) if room > 0 else 0
        sizes = (sums_row, sums_size, inbox_size, totals_size)
        return _Plan(patch, planes, chunk, list_size, sizes, fixed + chunk * (8 * list_size + 4))

    def shared_bytes(self, problem: Problem) -> int:
        return self.plan(problem).shared_bytes

    def fits(self, problem: Problem) -> bool:
        plan = self.plan(problem)
        has_bits = (reach(problem)[1] + 1) * self.copies * self.filters <= 4096
        return (
            has_bits and math.prod(plan.patch) <= 32 * _WORDS[-1] and plan.chunk >= min(plan.block_planes, 16)
        )

    def guess_microseconds(self, problem: Problem, density: float, weight_density: float) -> float:
        """A launch, then each block's scattering, epilogue and waits for chunks. From timings on an H200.

        The last line's constants are microseconds, and the others clocks for one of what they multiply.
        """
        gpu, plan = problem.target, self.plan(problem)
        blocks = self.tiling(problem).busiest
        resident = min(blocks, 32 // self.warps, gpu.shared_bytes // plan.shared_bytes)
        pixels, size = math.prod(plan.patch), self.rows * self.columns * self.filters
        # An activation takes a cycle for each weight on its busiest bank.
        load = _entries(problem, self.filters, weight_density) / 32
        scattering = density * pixels * (load + (2.1 if self.copies == 1 else 0.5) * math.sqrt(load) + 1.5)
        chunks = -(-plan.block_planes // plan.chunk)
        busy = plan.block_planes * (scattering + 25 + pixels / 4) + chunks * (
            0.15 * size * self.copies + 40 * self.warps
        )
        epilogue = size * (0.3 + 0.5 / self.cluster)
        waiting = chunks * (2000 + plan.chunk / self.warps * 500)
        return 1 + 0.3 * (self.cluster > 1) + blocks * (busy + epilogue + waiting / resident) / CLOCKS

    def other_constants(self, problem: Problem) -> dict[str, int]:
        pixels = math.prod(_patch(problem, self.rows, self.columns))
        words = next(each for each in _WORDS if 32 * each >= pixels)
        return {"WORDS": words, "HAS_PHASES": int(phases(problem) != (1, 1))}

    def prepare(self, problem: Problem, weight: BitmaskWeight) -> Step:
        lists, tiling = lists_of(problem, weight, self.filters, self.copies), self.tiling(problem)
        plan, (stride, padding, _, _) = self.plan(problem), problem.convolution
        work = (
            self.filters.bit_length() - 1,
            (self.copies * self.filters).bit_length() - 1,
            _planes(problem),
            plan.block_planes,
            plan.chunk,
            plan.list_size,
        )
        weights = (lists.suits_fixed_point, prefetched_bytes(problem, lists.values.nbytes) // 4)
        patch = (math.prod(plan.patch), padding[0] // stride[0], padding[1] // stride[1], *reach(problem))
        divisors = divisor_bytes(plan.patch[1], math.prod(phases(problem)), phases(problem)[1], self._octets)
        fields = (tiling.to_bytes(), *work, *weights, *patch, *plan.sizes, divisors)
        return self.step(problem, tiling.grid(self.warps, plan.shared_bytes), *lists[:4], *fields)


def is_within_reach(problem: Problem) -> bool:
    """Whether a code has bits for every tap, and a block has room for one output."""
    side = problem.pool.size if problem.pool else 1
    has_bits = max(reach(problem)) <= _LONGEST_REACH and max(phases(problem)) <= _MOST_PHASES
    return has_bits and Scatter(side, side, 32, 16, 1, 1).fits(problem)


def scatter_configs(problem: Problem, weight_density: float) -> Iterator[Scatter]:
    _, _, height, width = problem.unpooled_shape
    size, stride, _ = problem.pool or NO_POOL

    def sides(length: int, longest: tuple[int, ...]) -> list[int]:
        """Before pooling, of tiles that split `length` evenly."""
        pooled = -(-length // stride)
        counts = {-(-pooled // max(1, most // stride)) for most in longest}
        return sorted({(-(-pooled // count) - 1) * stride + size for count in counts})

    widths = (1, 4, 8, 14) if height > 1 else (1, 8, 32, 64)
    tiles = list(itertools.product(sides(height, (1, 4, 8, 14)), sides(width, widths)))
    clusters = [each for each in cluster_sizes(problem.target) if each == 1 or _planes(problem) >= 16 * each]
    is_served = False
    for filters in (256, 128, 64, 32):
        if is_served and _entries(problem, filters, weight_density) < _FEWEST_ENTRIES:
            return
        if filters == 32 or filters < 2 * problem.group_filters:
            for tile, *others in itertools.product(tiles, (16, 32), clusters, (1, 2)):
                if (config := Scatter(*tile, filters, *others)).fits(problem):
                    is_served = True
                    yield config


def _planes(problem: Problem) -> int:
    return problem.group_channels * math.prod(phases(problem))


def _entries(problem: Problem, filters: int, weight_density: float) -> float:
    """Of the mean list."""
    taps = math.prod(problem.filter) / math.prod(phases(problem))
    return weight_density * taps * min(filters, problem.group_filters)


@lru_cache(maxsize=256)
def _patch(problem: Problem, rows: int, columns: int) -> tuple[int, int]:
    """The most rows and columns of a plane that one tile reads inside the image."""
    tiling, (stride, padding, _, _) = Tiling(problem, rows, columns, 32), problem.convolution
    _, pool_stride, pool_padding = problem.pool or NO_POOL

    def most(axis: int) -> int:
        first = padding[axis] // stride[axis]
        end = -(-(problem.x.shape[2 + axis] + padding[axis]) // stride[axis])
        side, step = (rows, columns)[axis] + reach(problem)[axis], tiling.pooled[axis] * pool_stride
        # Past the first tile that starts inside the image, none reads more of it.
        count = min(tiling.counts[1 - axis], (first + pool_padding) // step + 2)
        starts = [index * step - pool_padding for index in range(count)]
        return max(1, *(min(start + side, end) - max(start, first) for start in starts))

    return most(0), most(1)
