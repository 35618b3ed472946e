"""Ranks the configurations by a count of the cycles that each would take."""

import math
from functools import cache

import torch

from zeroskip._formats import PackedWeight
from zeroskip._kernels.cpu.one_token import OneToken
from zeroskip._kernels.cpu.pooling import without_pool
from zeroskip._kernels.cpu.slices import Census, census
from zeroskip._kernels.cpu.tiling import MOST_PLACES, MOST_VECTORS, Tiling, with_long_rows
from zeroskip._kernels.problem import Problem
from zeroskip._runtime.native import instruction_set

Config = Tiling | OneToken

_TIMED_TILINGS = 3
# A tiling that is expected to be this much slower than the best is not timed.
_HOPELESS = 1.15


def ranked_configs(problem: Problem, weight: PackedWeight) -> list[Config]:
    problem = without_pool(problem)
    if OneToken.fits(problem):
        return [OneToken()]
    counted = census(weight, problem.convolution.groups)
    flat = with_long_rows(problem)
    cycles = {tiling: _cycles(flat, tiling, counted) for tiling in _tilings(flat, counted.share)}
    ranked = sorted(cycles, key=cycles.__getitem__)[:_TIMED_TILINGS]
    return [tiling for tiling in ranked if cycles[tiling] <= _HOPELESS * cycles[ranked[0]]]


def _tilings(problem: Problem, share: int) -> set[Tiling]:
    """Each size of tile, shrunk to the least that needs as many tiles."""
    batch, _, height, width = problem.y.shape
    # Rows that share their loads leave the L2 cache time to keep up, and gain from longer runs.
    panel_bytes = _cache_bytes("l1d") * (3 if share == 4 else 1)
    tilings = set()
    for most_rows in range(1, min(height, MOST_VECTORS) + 1) if problem.filter[0] > 1 else [1]:
        rows = _evened(height, most_rows)
        line = math.ceil(batch * width * (height if rows == 1 else 1) / instruction_set().lanes)
        for most_vectors in range(1, MOST_VECTORS // rows + 1):
            vectors = _evened(line, most_vectors)
            if math.prod(problem.filter) * rows * vectors <= MOST_PLACES:
                tilings.add(Tiling(rows, vectors, panel_bytes))
    return tilings


def _evened(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))


def _cycles(problem: Problem, tiling: Tiling, counted: Census) -> float:
    """For a core that starts two loads and two multiply-adds in each cycle."""
    (batch, filters, height, width), channels = problem.y.shape, problem.x.shape[1]
    lanes, groups, share = instruction_set().lanes, problem.convolution.groups, counted.share
    if tiling.rows == 1:
        vectors = math.ceil(batch * height * width / lanes)
        tiles = math.ceil(vectors / tiling.vectors)
    else:
        across = math.ceil(batch * width / (lanes * tiling.vectors))
        tiles, vectors = across * math.ceil(height / tiling.rows), across * tiling.vectors * height
    size, panel = vectors / tiles, tiling.panel(problem)
    blocks = math.ceil(channels // groups / tiling.block_channels(problem, panel))
    entries = counted.density * filters * (channels // groups) * math.prod(problem.filter) / share

    parts = math.ceil(size / _reach(share))
    part = size / parts
    per_entry = parts * max(share * part / 2 + 0.3, (part + share) / 2, 1.5 if share * part <= 4 else 4)
    per_run = parts * (12 + 1.3 * share * part)
    is_adjacent = problem.convolution.stride[1] == 1 or problem.x.strides[0] == 1
    per_copied = 2 if is_adjacent else 4 if tiling.rows > 1 else 6
    copied = channels * len(panel.copy_shifts) * len(panel.row_shifts) * size / tiling.rows
    # Memory moves in whole cache lines, so a narrow tile touches more of it than it uses.
    touched = (channels + filters) * tiling.rows * (size / tiling.rows * lanes / 16 + 1)
    return tiles * (
        entries * per_entry + filters / share * blocks * per_run + copied * per_copied + 3 * touched
    )


def _reach(share: int) -> int:
    """As in product.h."""
    many_registers = instruction_set().registers == 32
    return {1: MOST_VECTORS, 2: 7 if many_registers else 6, 4: 6 if many_registers else 3}[share]


@cache
def _cache_bytes(level: str) -> int:
    return min(128 * 1024, torch.cpu.get_capabilities().get("l1d_cache_size") or 32 * 1024)
