"""Divides a tensor among the threads of rounding.cu, and launches it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from zeroskip._kernels.cuda import divisor_bytes, type_constants, variant_for
from zeroskip._kernels.layout import Strided, even_share, next_power_of_two
from zeroskip._kernels.problem import Problem
from zeroskip._runtime.arguments import Long, lay_out
from zeroskip._runtime.launch import Launch
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_suffix(".cu")

_RUN, _MOST_WARPS, _MOST_SAMPLES, _LARGEST_CLUSTER = 8, 16, 256, 8
_SAMPLE, _CHANNEL = 0, 1


@dataclass(frozen=True)
class Tiling:
    """rounding.cu explains the words."""

    run_axis: int
    row_axis: int
    transposes: bool
    rows: int
    run_lanes: int
    run_warps: int = 1
    row_warps: int = 1
    cluster: int | None = None
    """The blocks that share a sample in one launch. With None each tile has a block, in several launches."""

    @property
    def tile(self) -> list[int]:
        along = {
            self.run_axis: _RUN * self.run_lanes * self.run_warps,
            self.row_axis: self.rows * 32 // self.run_lanes * self.row_warps,
        }
        return [along.get(axis, 1) for axis in range(4)]

    def counts(self, problem: Problem) -> list[int]:
        """Tiles along each axis."""
        return [math.ceil(size / tile) for size, tile in zip(problem.x.shape, self.tile, strict=True)]

    def variant(self, problem: Problem, is_static: bool) -> Variant:
        own = {
            name.upper(): int(getattr(self, name)) for name in ("run_axis", "row_axis", "rows", "transposes")
        }
        return variant_for(
            _SOURCE, problem.dtype, None, IS_STATIC=int(is_static), **own, **type_constants(problem)
        )

    def prepare(self, problem: Problem, is_static: bool) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        groups, *counts = self.counts(problem)
        tiles, variant = math.prod(counts), self.variant(problem, is_static)
        parts = self.cluster or tiles
        fixed = lay_out(
            *map(Long, (*problem.x.strides, *problem.y.strides)),
            *problem.x.shape,
            *self.tile,
            tiles,
            self.run_lanes,
            problem.x.is_in_runs(self.run_axis, 16 // problem.dtype.itemsize),
            problem.y.is_in_runs(self.row_axis if self.transposes else self.run_axis, _RUN),
            divisor_bytes(parts, self.run_warps, counts[2], counts[1]),
        )
        entries = ["kernel"] if self.cluster else ["clear", "measure", *([] if is_static else ["divide"])]
        launches = [
            Launch(
                variant,
                problem.device,
                blocks=1 if entry == "clear" else groups * parts,
                threads=32 * self.run_warps * self.row_warps,
                pointers=4,
                fixed=fixed,
                entry=entry,
                cluster=self.cluster or 1,
            )
            for entry in entries
        ]

        def rounding(x: Tensor, input_scales: Tensor, y: Tensor, sample_scales: Tensor) -> None:
            for launch in launches:
                launch(x.data_ptr(), input_scales.data_ptr(), y.data_ptr(), sample_scales.data_ptr())

        return rounding


def with_positions_merged(problem: Problem) -> Problem:
    x, y = problem.x.in_one_row((2, 3)), problem.y.in_one_row((2, 3))
    return replace(problem, x=x, y=y) if x and y else problem


def tiling_for(problem: Problem) -> Tiling:
    """From timings on an H100, where a cluster costs about a microsecond and so pays only for few tokens."""
    gpu, is_tokens = problem.target, problem.x.shape[2:] == (1, 1)
    tiling = _tiling(problem, _MOST_WARPS if is_tokens else 4)
    groups, *counts = tiling.counts(problem)
    if math.prod(counts) == 1:
        return replace(tiling, cluster=1)
    if not is_tokens:
        return tiling
    most = min(_LARGEST_CLUSTER, max(1, gpu.multiprocessors // groups)) if gpu.is_hopper else 1
    warps = math.ceil(tiling.run_warps * tiling.row_warps * math.prod(counts) / most)
    tiling = _tiling(problem, min(warps, _MOST_WARPS))
    tiles = math.prod(tiling.counts(problem)[1:])
    return replace(tiling, cluster=2 ** (min(most, tiles).bit_length() - 1))


def _tiling(problem: Problem, warps: int) -> Tiling:
    """With blocks of at most so many warps."""
    shape, rows = problem.x.shape, 4
    run_axis, y_axis = _fastest_axes(problem.x)[0], _fastest_axes(problem.y)[0]
    transposes = run_axis != y_axis
    row_axis = y_axis if transposes else _fastest_axes(problem.x)[1]
    if (
        run_axis != _SAMPLE and math.prod(shape) <= problem.target.multiprocessors * 2048
    ):  # Only latency counts.
        rows = 1
    rows = _RUN if transposes else min(rows, next_power_of_two(shape[row_axis]))
    runs, patches = math.ceil(shape[run_axis] / _RUN), math.ceil(shape[row_axis] / rows)

    # Across samples a tile is as narrow as fills a sector of y, which leaves the most blocks.
    lanes = min(next_power_of_two(runs), 4 if run_axis == _SAMPLE else 8 if transposes else 32)
    if run_axis != _SAMPLE:
        lanes = max(lanes, 32 // next_power_of_two(patches))
    run_warps = 1 if run_axis == _SAMPLE else even_share(math.ceil(runs / lanes), warps)
    row_warps = even_share(math.ceil(patches * lanes / 32), warps // run_warps)
    if row_axis == _SAMPLE:
        row_warps = min(row_warps, max(1, 4 // run_warps), _MOST_SAMPLES * lanes // (32 * rows))
    return Tiling(run_axis, row_axis, transposes, rows, lanes, run_warps, row_warps)


def _fastest_axes(place: Strided) -> list[int]:
    """Those too short for a run come last."""
    sizes = place.shape
    return sorted(range(4), key=lambda axis: (-min(sizes[axis], _RUN), place.strides[axis]))
