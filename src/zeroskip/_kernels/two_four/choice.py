"""Which 2:4 configurations can run a problem, and which is likely the fastest, for a `meta_weight`."""

import math
from dataclasses import replace
from functools import lru_cache

from zeroskip._formats import TwoFourWeight
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.ranking import shortlist
from zeroskip._kernels.two_four.estimate import Config, microseconds
from zeroskip._kernels.two_four.warp import Warp
from zeroskip._kernels.two_four.warpgroup import Warpgroup
from zeroskip._kernels.two_four.weight import has_column_choice, tile_rows

_MOST_CONFIGS = 5
_MOST_SLOWDOWN = 1.5

# Limits of TMA's windows.
_LARGEST_STRIDE, _LARGEST_REACH = 8, 127

WARPGROUP_CONFIGS = [
    Warpgroup(256, 176, pair=2),
    Warpgroup(256, 128),
    Warpgroup(128, 256),
    Warpgroup(128, 128),
    Warpgroup(128, 128, blocks=2),
    Warpgroup(128, 64),
    Warpgroup(64, 128, blocks=2),
    Warpgroup(64, 64, blocks=2),
    Warpgroup(64, 16, blocks=2),
    Warpgroup(256, 200, "sliding", pair=2),
    Warpgroup(128, 256, "sliding"),
    Warpgroup(128, 104, "sliding", blocks=2),
    Warpgroup(64, 200, "sliding", blocks=2),
    Warpgroup(256, 192, "gathered"),
    Warpgroup(128, 256, "gathered"),
    Warpgroup(64, 128, "gathered", blocks=2),
]

_WARP_SHAPES = [Warp(128, 128, 2, 4, 1, 3), Warp(64, 64, 2, 2, 2, 3), Warp(32, 16, 1, 1, 4, 4)]
WARP_CONFIGS = [
    *(replace(shape, gathers=gathers) for gathers in (False, True) for shape in _WARP_SHAPES),
    Warp(32, 8, 1, 1, 4, 4),
    Warp(16, 8, 1, 1, 8, 3),
    Warp(16, 8, 1, 1, 4, 4, gathers=True),
]


@lru_cache(maxsize=1024)  # A model's layers are much alike, and all meet each new number of tokens.
def able_configs(problem: Problem, weight: TwoFourWeight) -> tuple[Config, ...]:
    configs: list[Config] = [config for config in WARP_CONFIGS if _warp_can_run(config, problem, weight)]
    if problem.target.is_hopper:
        configs += [config for config in WARPGROUP_CONFIGS if _warpgroup_can_run(config, problem, weight)]
    return tuple(configs)


@lru_cache(maxsize=1024)
def ranked_configs(problem: Problem, weight: TwoFourWeight) -> list[Config]:
    estimates = [(microseconds(config, problem, weight), config) for config in able_configs(problem, weight)]
    return [config for _, config in shortlist(estimates, _MOST_CONFIGS, _MOST_SLOWDOWN)]


def _warp_can_run(config: Warp, problem: Problem, weight: TwoFourWeight) -> bool:
    if config.shared_bytes + 8 * config.rows > problem.target.shared_bytes:
        return False
    return config.gathers or _has_whole_chunks(problem, weight, ALIGNMENT)


def _warpgroup_can_run(config: Warpgroup, problem: Problem, weight: TwoFourWeight) -> bool:
    rows = tile_rows(problem, weight, config.rows)
    if config.input == "gathered":
        is_addressable = (problem.x.span + ALIGNMENT * math.prod(problem.x.shape[1:])) < ALIGNMENT * 2**31
        return is_addressable and (rows == config.rows or (config.rows == 64 and rows >= 16))
    stride, padding, dilation, _ = problem.convolution
    reach = max(*padding, *((taps - 1) * step for taps, step in zip(problem.filter, dilation, strict=True)))
    if config.input == "sliding" and (problem.filter[1], stride[1], padding[1], dilation[1]) != (3, 1, 1, 1):
        return False
    fits_windows = max(stride) <= _LARGEST_STRIDE and reach <= _LARGEST_REACH
    return rows == config.rows and _has_whole_chunks(problem, weight, 64) and fits_windows


def _has_whole_chunks(problem: Problem, weight: TwoFourWeight, channels: int) -> bool:
    """Whether x can be read `channels` at a time, with no read running on into another tap or group."""
    is_one_run = problem.filter == (1, 1) and problem.convolution.groups == 1
    return not has_column_choice(weight) and (is_one_run or weight.shape[1] % channels == 0)
