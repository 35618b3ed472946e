"""Lists the ways in which gathered.cu could run a layer, and guesses the time of each."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from zeroskip._kernels.cuda import HALF_DTYPES
from zeroskip._kernels.output_tile import usable_multiprocessors
from zeroskip._kernels.problem import Pair, Problem
from zeroskip._kernels.staging import inner_problem, pool_staging
from zeroskip._kernels.tetris.gathered import PATCHES, THREADS, Gathered, Loads, Planes, in_rows, shared_room
from zeroskip._kernels.tetris.octets import STEP_COLUMNS
from zeroskip._kernels.unstructured.work import Work

# For a patch of so many pixels, the warps that may share them.
_COLUMN_WARPS = {1: (1,), 2: (1,), 3: (1,), 4: (1, 2), 6: (1, 2), 7: (1, 2), 8: (2,), 12: (2,), 14: (2, 4), 16: (4,)}
_CLUSTERS = (1, 2, 3, 4, 6, 8)
_MOST_ELEMENTS = 2**29
_MOST_STEPS, _MOST_CELLS = 40, 40


def kernel_problem(work: Work) -> Problem | None:
    """What gathered.cu is given. None where it cannot serve."""
    problem = in_rows(inner_problem(work.problem, pool_staging(work.problem)))
    if work.in_place or problem.dtype not in HALF_DTYPES or work.gpu.capability < (8, 0):
        return None
    spans = [each.span for each in (problem.x, *problem.outputs)]
    return None if problem.has_narrow_groups or max(*spans, 16 * work.rows * work.columns) > _MOST_ELEMENTS else problem


def gathered_configs(problem: Problem) -> Iterator[Gathered]:
    clusters = _CLUSTERS if problem.target.is_hopper else (1,)
    for pixels, choices in _COLUMN_WARPS.items():
        for patch in _best_patches(problem, pixels):
            for row_tiles, row_warps, column_warps, cluster in itertools.product((1, 2), (1, 2, 4, 8), choices, clusters):
                config = Gathered(patch, row_tiles, row_warps, column_warps, cluster)
                if config.splits and config.filters < 2 * problem.group_filters and 8 * (cluster - 1) < problem.group_channels:
                    yield from _with_stages(problem, config)


def _best_patches(problem: Problem, pixels: int) -> list[Pair]:
    def cost(patch: Pair) -> tuple[float, int]:
        config = Gathered(patch, 1, 1, 1)
        return config.block_counts(problem)[2] * (config.planes(problem).cells + 2 * pixels), patch[0]

    height, width = problem.unpooled_shape[2:]
    shapes = [(rows, pixels // rows) for rows in range(1, min(pixels, height) + 1) if pixels % rows == 0]
    return sorted((each for each in shapes if each[1] <= width), key=cost)[:1]


def _with_stages(problem: Problem, config: Gathered) -> Iterator[Gathered]:
    """With as few stages as leave room for a second block."""
    planes, room = config.planes(problem), shared_room(problem)
    spare = room - config.shared_bytes(planes._replace(channels=8))
    if planes.cells <= THREADS and spare >= 0:
        most = 8 + spare // (16 * (8 * planes.pitch + 2)) * 8
        # The source is unrolled over a thread's cells and over a warp's steps.
        by_steps = _MOST_STEPS * STEP_COLUMNS * config.splits // math.prod(problem.filter)
        most = min(most, _MOST_CELLS * (THREADS // planes.cells), by_steps) // 8 * 8
        if most:
            yield replace(config, stages=math.ceil(planes.channels / most))


def guess_steps(config: Gathered, problem: Problem, planes: Planes, density: float) -> int:
    """The fullest bank of any tile sets the length. In a dense tile, half the places stay empty."""
    rows, columns = 16 * config.row_tiles, planes.channels * math.prod(problem.filter) / 8
    used = 1 - (1 - density) ** rows
    longest = min(columns, columns * used + 2.5 * math.sqrt(columns * used * (1 - used)))
    return max(1, math.ceil(longest * min(2, 1 + 1.5 * rows * density**4) * 8 / STEP_COLUMNS - 0.2))


def guess_microseconds(config: Gathered, problem: Problem, density: float) -> float:
    return 3.0
