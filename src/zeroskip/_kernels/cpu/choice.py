"""Ranks the configurations by a count of the work that each would do."""

import itertools
import math
import operator
from functools import cache
from typing import NamedTuple

import torch

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu.channels_last import Depthwise, Direct
from zeroskip._kernels.cpu.few_tokens import FewTokens
from zeroskip._kernels.cpu.one_token import OneToken
from zeroskip._kernels.cpu.pooling import without_pool
from zeroskip._kernels.cpu.slices import Slicing, census
from zeroskip._kernels.cpu.tiling import MOST_PLACES, MOST_VECTORS, Tiling, samples_run_fastest, tilings_held
from zeroskip._kernels.problem import Problem
from zeroskip._runtime.native import instruction_set

Config = Tiling | OneToken | FewTokens | Depthwise | Direct

_TIMED_TILINGS = 3
# Up to here a tiling, with the tokens in its lanes, leaves too many of them empty.
_FEW_TOKENS = 4
# A tiling that is expected to be this much slower than the best is not timed.
_HOPELESS = 1.15
# In L1 caches. Rows that share their loads leave the L2 cache time to keep up, and gain from longer runs.
_PANEL_SIZES = (1, 1.5, 3)
# In one row of a tile. More were measured to be slower wherever the tensors outgrow the L2 cache.
_MOST_POSITIONS = 112
# In the time of a load: one multiply-add among many, and one that waits for the one before.
_MULTIPLY, _LATENCY = 0.6, 3


class Work(NamedTuple):
    slots: float
    """The loads of the inner loop, or its multiplies where those take longer."""
    missed: float
    """Loads from the part of a panel that the L1 cache cannot hold."""
    loops: float
    """Inner loops that are not empty."""
    kept: float
    """Vectors of sums that leave the registers."""
    copied: float
    """Vectors of the panels."""
    gathered: float
    """Those of them that are pieced together at a stride."""
    stretches: float
    """Separate stretches of the input and the output."""
    placed: float
    """Vectors whose lanes are worked out one by one."""
    scattered: float
    """Vectors of the output that are written in pieces."""


# Each tiling has its own copy of the weight. Where memory counts, a new one must be this much faster.
_WORTH_A_COPY = 2.0

# For one of each. From timings of ResNet-50, a transformer and a small CNN on an Ice Lake core.
_NANOSECONDS = Work(0.28, 0.17, 2.6, 1.6, 2.2, 2.8, 1.8, 150, 17)


def ranked_configs(problem: Problem, weight: StoredWeight) -> list[Config]:
    if not FewTokens.fits(problem, weight):
        return _for_any_weight(problem, weight)
    tokens = problem.x.shape[0]
    if tokens == 1 or weight.dtype == torch.int8:
        return [FewTokens()]
    others = _for_any_weight(problem, weight)
    return [FewTokens(), *others] if tokens <= _FEW_TOKENS else [*others, FewTokens()]


def _for_any_weight(problem: Problem, weight: StoredWeight) -> list[Config]:
    problem = without_pool(problem)
    if OneToken.fits(problem):
        return [OneToken()]
    if Depthwise.fits(problem):
        return [Depthwise()]
    problem = problem.in_one_row((2, 3))
    counts = census(weight, problem.convolution.groups)

    def time(tiling: Tiling) -> float:
        return sum(map(operator.mul, _NANOSECONDS, _work(problem, tiling, counts[tiling.slicing])))

    times = {tiling: time(tiling) for slicing in counts for tiling in _tilings(problem, slicing)}
    ranked = sorted(times, key=times.__getitem__)[:_TIMED_TILINGS]
    hopeful = [tiling for tiling in ranked if times[tiling] <= _HOPELESS * times[ranked[0]]]
    held = min(tuple(tilings_held(weight)), key=time, default=None) if weight.saves_memory else None
    if held is not None and time(held) <= _WORTH_A_COPY * times[ranked[0]]:
        hopeful = list(dict.fromkeys([held, *hopeful]))
    is_unpruned = weight.parts["values"].numel() >= weight.shape.numel()
    return [*hopeful[:2], Direct()] if is_unpruned and Direct.fits(problem) else [*hopeful]


def _tilings(problem: Problem, slicing: Slicing) -> list[Tiling]:
    """Each size of tile, shrunk to the least that needs as many tiles."""
    (batch, _, height, width), lanes = problem.y.shape, instruction_set().lanes
    tilings: dict[tuple[int, int, int], Tiling] = {}
    for rows in _evened(height, MOST_VECTORS if problem.filter[0] > 1 else 1):
        line = math.ceil(batch * width * (height if rows == 1 else 1) / lanes)
        widest = min(MOST_VECTORS // rows, _MOST_POSITIONS // lanes)
        for vectors, caches in itertools.product(_evened(line, widest), _PANEL_SIZES):
            tiling = Tiling(rows, vectors, slicing, int(caches * _l1_bytes()))
            panel = tiling.panel(problem)
            if len(panel.copy_shifts) * len(panel.row_shifts) * vectors <= MOST_PLACES:
                tilings.setdefault((rows, vectors, tiling.block_channels(problem, panel)), tiling)
    return list(tilings.values())


def _evened(count: int, most: int) -> list[int]:
    return sorted({math.ceil(count / math.ceil(count / size)) for size in range(1, most + 1)})


def _work(problem: Problem, tiling: Tiling, entries: list[int]) -> Work:
    (batch, filters, height, width), channels = problem.y.shape, problem.x.shape[1]
    lanes, slicing, panel = instruction_set().lanes, tiling.slicing, tiling.panel(problem)
    if tiling.rows == 1:
        vectors = math.ceil(batch * height * width / lanes)
        across = tiles = math.ceil(vectors / tiling.vectors)
    else:
        across = math.ceil(batch * width / (lanes * tiling.vectors))
        tiles, vectors = across * math.ceil(height / tiling.rows), across * tiling.vectors * height
    parts = tiles * math.ceil(vectors / tiles / slicing.reach)
    part, block_channels = vectors / parts, tiling.block_channels(problem, panel)
    runs = filters / slicing.share * math.ceil(problem.group_channels / block_channels)

    channel_vectors = len(panel.copy_shifts) * len(panel.row_shifts) * vectors / tiles / tiling.rows
    spilled = max(0, 1 - _l1_bytes() / (block_channels * channel_vectors * lanes * 4))
    copied, run = tiles * channels * channel_vectors, _adjacent_inputs(problem)
    is_gathered = run == 1 and problem.x.strides[1] != 1
    loops = sum(min(runs * math.comb(slicing.share, n), count) for n, count in enumerate(entries, 1))
    placed = (tiles if across > 1 else 1) * len(panel.copy_shifts) * tiling.vectors
    return Work(
        slots=parts * sum(count * _slots(rows, part) for rows, count in enumerate(entries, 1)),
        missed=vectors * sum(entries) * spilled,
        loops=parts * loops,
        kept=vectors * runs * slicing.share,
        copied=copied,
        gathered=copied if is_gathered else 0,
        stretches=tiles * tiling.rows * (channels + filters),
        placed=placed * min(1, lanes / run + 0.1),
        scattered=vectors * filters if _is_ragged(problem, tiling) else 0,
    )


def _adjacent_inputs(problem: Problem) -> int:
    """How many positions in a row of the line find their inputs side by side."""
    (batch, _, _, width), (sample, _, _, column) = problem.y.shape, problem.x.strides
    if samples_run_fastest(problem) and batch > 1:
        return batch if sample == 1 else 1
    return width if column * problem.convolution.stride[1] == 1 else 1


def _is_ragged(problem: Problem, tiling: Tiling) -> bool:
    """Whether the vectors of a tile overhang the output's rows. Only AVX-512 can write a part of one."""
    (batch, _, _, width), lanes = problem.y.shape, instruction_set().lanes
    if tiling.rows == 1 or 1 in problem.y.strides[:2]:
        return False
    return width % lanes != 0 if batch > 1 else width < lanes < 16


def _slots(rows: int, vectors: float) -> float:
    """Of one entry. Four entries of one row share the loads of their places and values."""
    return max(vectors + (0.5 if rows == 1 else 1 + rows), _MULTIPLY * rows * vectors, _LATENCY)


@cache
def _l1_bytes() -> int:
    return min(128 * 1024, torch.cpu.get_capabilities().get("l1d_cache_size") or 32 * 1024)
