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
from zeroskip._kernels.tetris.gathered import THREADS, Gathered, shared_room
from zeroskip._kernels.tetris.octets import STEP_COLUMNS
from zeroskip._kernels.tetris.planes import Loads, Planes, in_rows
from zeroskip._kernels.unstructured.work import Work

# For a patch of so many pixels, the numbers of warps that may share them. Larger patches are no faster.
_COLUMN_WARPS = {1: (1,), 2: (1,), 3: (1,), 4: (1, 2), 6: (1, 2), 7: (1, 2), 8: (2,)}
_CLUSTERS = (1, 2, 3, 4, 6, 8)
# Offsets have 32 bits, also those a little past a tensor's end.
_MOST_ELEMENTS = 2**29
# The source is unrolled over a warp's steps and over a thread's cells.
_MOST_STEPS, _MOST_CELLS = 40, 40
_CLOCKS = 1980
"""In a microsecond."""


class _Costs(NamedTuple):
    """What the busiest multiprocessor does. The defaults are the clocks for one of each, on an H200."""

    launch: float = 1580
    multiprocessor: float = 6.2
    """In use."""
    batch: float = 380
    stage: float = 680
    cell: float = 1
    run: float = 3.3
    """Of cells that are adjacent in x."""
    product: float = 6.8
    gather: float = 17
    pixel: float = 61
    early_step: float = 47
    late_step: float = 68
    """A step's bytes, in units of 512. Early ones are fetched while the previous kernel runs."""
    wait_for_steps: float = 150
    sent: float = 0.86
    output: float = 0.78


def kernel_problem(work: Work) -> Problem | None:
    """What gathered.cu is given. None where it cannot serve."""
    if work.in_place or work.problem.dtype not in HALF_DTYPES or work.gpu.capability < (8, 0):
        return None
    problem = in_rows(inner_problem(work.problem, pool_staging(work.problem)))
    sizes = [work.rows * work.columns, *(each.span for each in (problem.x, *problem.outputs))]
    return None if problem.has_narrow_groups or max(sizes) > _MOST_ELEMENTS else problem


def gathered_configs(problem: Problem) -> Iterator[Gathered]:
    most = math.ceil(problem.group_channels / 8) if problem.target.is_hopper else 1
    clusters = [each for each in _CLUSTERS if each <= most]
    for patch in _best_patches(problem):
        for choice in itertools.product((1, 2), (1, 2, 4, 8), _COLUMN_WARPS[math.prod(patch)], clusters):
            config = Gathered(patch, *choice)
            if config.splits and config.filters < max(32, 2 * problem.group_filters):
                yield from _with_stages(problem, config)


def _best_patches(problem: Problem) -> Iterator[Pair]:
    """One for each number of pixels. An output costs about as much as two cells."""

    def cost(patch: Pair) -> int:
        config = Gathered(patch, 1, 1, 1)
        return config.block_counts(problem)[2] * (config.planes(problem).cells + 2 * config.pixels)

    height, width = problem.unpooled_shape[2:]
    for pixels in _COLUMN_WARPS:
        shapes = [(rows, pixels // rows) for rows in range(1, min(pixels, height) + 1) if pixels % rows == 0]
        yield from sorted((each for each in shapes if each[1] <= width), key=cost)[:1]


def _with_stages(problem: Problem, config: Gathered) -> Iterator[Gathered]:
    """With as few stages as fit, if any do."""
    planes = config.planes(problem)
    spare = shared_room(problem) - config.shared_bytes(planes._replace(channels=8))
    by_memory = 8 + spare // (16 * (8 * planes.pitch + 2)) * 8
    by_steps = _MOST_STEPS * STEP_COLUMNS * config.splits // math.prod(problem.filter)
    channels = min(by_memory, by_steps, _MOST_CELLS * (THREADS // planes.cells)) // 8 * 8
    if channels > 0:
        yield replace(config, stages=math.ceil(planes.channels / channels))


def _guess_steps(config: Gathered, problem: Problem, planes: Planes, density: float) -> int:
    """The fullest bank of any tile sets the length. In a dense tile, half the places stay empty."""
    rows, columns = 16 * config.row_tiles, planes.channels * math.prod(problem.filter) / 8
    used = 1 - (1 - density) ** rows
    longest = min(columns, columns * used + 2.5 * math.sqrt(columns * used * (1 - used)))
    return max(1, math.ceil(longest * min(2, 1 + 1.5 * rows * density**4) * 8 / STEP_COLUMNS - 0.2))


def _costs_of(config: Gathered, problem: Problem, density: float) -> _Costs:
    planes, loads, gpu = config.planes(problem), Loads.of(problem), problem.target
    schedule = config.schedule(problem, planes, _guess_steps(config, problem, planes, density))
    blocks = math.prod(config.block_counts(problem))
    in_turn = math.ceil(blocks / usable_multiprocessors(gpu, config.cluster))
    waves, stages = math.ceil(in_turn / 2), config.stages
    cells, steps = in_turn * stages * planes.channels * planes.cells, in_turn * stages * schedule.steps
    early = schedule.steps if schedule.resident else schedule.held
    step_size = (config.row_tiles + 0.5) / config.column_warps
    return _Costs(
        launch=1,
        multiprocessor=min(blocks, gpu.multiprocessors),
        batch=waves * stages * schedule.batches,
        stage=waves * (stages - 1),
        cell=cells,
        run=cells * planes.columns.unit / planes.columns.cells / loads.samples * (loads.channels == 1),
        product=steps * config.column_tiles * config.row_tiles,
        gather=steps * config.column_tiles,
        pixel=config.column_tiles,
        early_step=early * step_size,
        late_step=(steps - early * gpu.is_hopper) * step_size,
        wait_for_steps=waves * stages * (math.ceil(schedule.steps / early) - 1),
        sent=in_turn * (config.cluster - 1) * config.share * config.row_tiles,
        output=in_turn * config.share * config.row_tiles,
    )


def guess_microseconds(config: Gathered, problem: Problem, density: float) -> float:
    """Its phases follow one another, so their times add up."""
    counts = _costs_of(config, problem, density)
    return sum(count * clocks for count, clocks in zip(counts, _Costs(), strict=True)) / _CLOCKS
