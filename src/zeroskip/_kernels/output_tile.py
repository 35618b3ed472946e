"""The host's half of output_tile.cuh, which the families that skip zero activations share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from zeroskip._kernels.cuda import Grid, divisor_bytes, layer_bytes, why_not_cuda
from zeroskip._kernels.problem import NO_POOL, Problem, Step
from zeroskip._kernels.staging import Staging, inner_problem, pool_staging, prepare_staged
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import Gpu

SUMS_PADDING = 8
CLOCKS = 1750
"""In a microsecond."""

# A larger window leaves too few outputs in a tile, so a pass of its own pools it.
_LARGEST_FUSED_POOL = 4
# A cluster stays inside one group of multiprocessors, which leaves some idle. As an H200 reports them.
_USABLE_OF_132 = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}
_MOST_ELEMENTS = 2**31 - 2**16
# With fewer positions, many rows of a weight meet only zeros and need never be read.
_POSITIONS_TO_PREFETCH = 16
# A pointwise layer tiles best with as many of its positions as merge in one row.
_ROW_ORDERS = ((0, 2, 3), (2, 3, 0), (2, 3))


@dataclass(frozen=True)
class Tiling:
    """Cuts the output into tiles of `rows` x `columns` pixels before pooling, by `filters` filters."""

    problem: Problem
    rows: int
    columns: int
    filters: int
    cluster: int = 1

    @property
    def pooled(self) -> tuple[int, int]:
        """The outputs whose whole window lies in one tile. Not positive if the tile is too small."""
        size, stride, _ = self.problem.pool or NO_POOL
        return (self.rows - size) // stride + 1, (self.columns - size) // stride + 1

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """Tiles across, down, in the batch, and in a group's filters."""
        batch, _, height, width = self.problem.y.shape
        rows, columns = self.pooled
        filter_tiles = -(-self.problem.group_filters // self.filters)
        return -(-width // columns), -(-height // rows), batch, filter_tiles

    @property
    def blocks(self) -> int:
        return math.prod(self.counts) * self.problem.convolution.groups * self.cluster

    @property
    def busiest(self) -> int:
        """The most blocks on one multiprocessor."""
        return -(-self.blocks // usable_multiprocessors(self.problem.target, self.cluster))

    def grid(self, warps: int, shared_bytes: int) -> Grid:
        return Grid(self.blocks, 32 * warps, shared_bytes, self.cluster)

    def to_bytes(self) -> bytes:
        """`Layer` and `Tiling`."""
        problem, y = self.problem, self.problem.y
        filters, (batch_stride, channel_stride, *others) = problem.group_filters, y.strides
        is_in_quads = all(each % 4 == 0 for each in (filters, batch_stride, *others))
        fields = (self.rows, self.columns, *self.pooled, *(problem.pool or NO_POOL), *y.shape[2:], filters)
        divisors = (self.cluster, *self.counts, self.columns, self.pooled[1], math.prod(self.pooled))
        layer = layer_bytes(replace(problem, y=y._replace(shape=problem.unpooled_shape), pool=None))
        stores_quads = y.aligned and channel_stride == 1 and is_in_quads
        return lay_out(layer, *fields, stores_quads, divisor_bytes(*divisors))


def cluster_sizes(gpu: Gpu) -> tuple[int, ...]:
    return (1, 2, 4, 6, 8) if gpu.capability >= (9, 0) else (1,)


def usable_multiprocessors(gpu: Gpu, cluster: int) -> int:
    return max(1, gpu.multiprocessors * _USABLE_OF_132[cluster] // 132)


def microseconds_at(rate: float, problem: Problem) -> float:
    """Of all the dense products, if each multiprocessor makes `rate` of them in a microsecond."""
    products = math.prod(problem.unpooled_shape) * problem.group_channels * math.prod(problem.filter)
    return products / (rate * (problem.gpu.multiprocessors if problem.gpu else 1))


def prefetched_bytes(problem: Problem, nbytes: int) -> int:
    is_worth_it = math.prod(problem.unpooled_shape) >= _POSITIONS_TO_PREFETCH * problem.y.shape[1]
    return min(nbytes, problem.target.l2_bytes // 4) if is_worth_it else 0


def why_not_tiled(problem: Problem, weight_elements: int) -> str | None:
    if reason := why_not_cuda(problem):
        return reason
    spans = [each.span for each in (problem.x, *problem.outputs)]
    if max(*spans, math.prod(problem.unpooled_shape), weight_elements) > _MOST_ELEMENTS:
        return "it counts elements in 32 bits, so the batch must be split"
    return nvrtc.why_unavailable()


def tiled_problem(problem: Problem) -> Problem:
    """What the kernel is given."""
    return inner_problem(problem, _staging(problem)).in_one_row(*_ROW_ORDERS)


def prepare_tiled(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    return prepare_staged(problem, _staging(problem), lambda inner: prepare(inner.in_one_row(*_ROW_ORDERS)))


def _staging(problem: Problem) -> Staging:
    return pool_staging(problem) if problem.pool and problem.pool.size > _LARGEST_FUSED_POOL else Staging()
