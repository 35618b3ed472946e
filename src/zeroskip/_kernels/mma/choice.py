"""Which configurations can run a problem, and which is likely the fastest, for a `meta_weight`."""

import math
from dataclasses import replace
from functools import lru_cache

from zeroskip._formats import StoredWeight
from zeroskip._kernels.layout import ALIGNMENT, alignment_of
from zeroskip._kernels.mma.direct import Direct
from zeroskip._kernels.mma.estimate import Config, microseconds
from zeroskip._kernels.mma.tiled import Tiled
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.mma.weight import STEP_BYTES, has_column_choice, has_scales, tile_rows
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.ranking import shortlist
from zeroskip._kernels.staging import inner_problem

_MOST_CONFIGS = 5
_MOST_SLOWDOWN = 1.5
_FEW_POSITIONS = 16

# Shorter rows of x are read before a ring of stages is full.
_SHORTEST_STREAMED_BYTES = 2048
# With blocks for this share of its multiprocessors, a GPU reads memory at full speed.
_FULL = 0.8

# Offsets into it fit 32 bits, with room for padding.
_SMALL_TENSOR = 2**30

# Limits of TMA's windows.
_LARGEST_STRIDE, _LARGEST_REACH = 8, 127

WARPGROUP_CONFIGS = [
    Warpgroup(256, 176, pair=2),
    Warpgroup(256, 176),
    Warpgroup(256, 128),
    Warpgroup(128, 256),
    Warpgroup(128, 192),
    Warpgroup(128, 128),
    Warpgroup(128, 128, blocks=2),
    Warpgroup(128, 128, splits=2),
    *(Warpgroup(128, 64, step_bytes=256, splits=splits) for splits in (1, 2, 4)),
    Warpgroup(64, 128, blocks=2),
    Warpgroup(64, 64, blocks=2),
    Warpgroup(64, 16, blocks=2),
    Warpgroup(256, 200, "sliding", pair=2),
    Warpgroup(128, 256, "sliding"),
    Warpgroup(128, 104, "sliding"),
    Warpgroup(128, 104, "sliding", blocks=2),
    Warpgroup(64, 200, "sliding", blocks=2),
    Warpgroup(256, 192, "gathered"),
    Warpgroup(128, 256, "gathered"),
    *(Warpgroup(128, width, "gathered", splits=splits) for width in (192, 128) for splits in (1, 2)),
    Warpgroup(64, 128, "gathered", blocks=2),
]

TILED_CONFIGS = [
    Tiled(256, 128, 64),
    Tiled(128, 128, 64, blocks=2),
    Tiled(128, 64, 32, blocks=2),
    Tiled(64, 64, 32, blocks=2),
    Tiled(128, 128, 64, blocks=2, gathers=True),
    Tiled(128, 64, 32, blocks=2, gathers=True),
    Tiled(64, 128, 32, blocks=2, gathers=True),
]

DIRECT_CONFIGS = [
    Direct(32, 8, 4, 2),
    Direct(16, 8, 8, 2),
    Direct(16, 8, 16, 2),
    Direct(64, 16, 4, 2),
    Direct(32, 16, 4, 2),
    Direct(32, 16, 16, 1),
    Direct(16, 16, 8, 2),
    Direct(16, 16, 16, 2),
    Direct(64, 32, 4, 1),
    Direct(64, 32, 8, 1),
    Direct(32, 32, 8, 2),
]

WARP_CONFIGS = [
    Warp(128, 128, 2, 4, 1, 3),
    Warp(64, 64, 2, 2, 2, 3),
    Warp(32, 16, 1, 1, 4, 4),
    Warp(64, 64, 2, 2, 2, 3, gathers=True),
    Warp(32, 16, 1, 1, 4, 4, gathers=True),
    Warp(16, 8, 1, 1, 4, 4, gathers=True),
]

# In int8 a width above 32 is a multiple of 16.
EIGHT_BIT_WARPGROUP_CONFIGS = [
    Warpgroup(256, 176, pair=2),
    Warpgroup(256, 128),
    Warpgroup(128, 256),
    Warpgroup(128, 192, alternates=True),
    Warpgroup(128, 128, alternates=True),
    Warpgroup(128, 128, blocks=2),
    Warpgroup(128, 64, blocks=2),
    Warpgroup(64, 128, blocks=2),
    Warpgroup(64, 64, blocks=2),
    Warpgroup(64, 32, blocks=2),
    Warpgroup(64, 16, blocks=2),
    Warpgroup(128, 208, "sliding", alternates=True),
    Warpgroup(128, 112, "sliding", blocks=2),
    Warpgroup(64, 208, "sliding", alternates=True),
    Warpgroup(64, 208, "sliding", blocks=2),
    Warpgroup(64, 112, "sliding", blocks=2),
]
# For an int8 weight and an x in half precision.
WIDENING_WARPGROUP_CONFIGS = [
    Warpgroup(128, 192),
    Warpgroup(128, 128),
    Warpgroup(64, 64, blocks=2, step_bytes=256),
    Warpgroup(64, 32, blocks=2, step_bytes=256),
    Warpgroup(64, 16, blocks=2, step_bytes=256),
]
EIGHT_BIT_WARP_CONFIGS = [
    Warp(64, 64, 2, 2, 1, 4),
    Warp(32, 16, 1, 1, 4, 3),
    Warp(64, 32, 2, 2, 1, 2, gathers=True),
]


@lru_cache(maxsize=1024)  # A model's layers are much alike, and all meet each new number of tokens.
def able_configs(problem: Problem, weight: StoredWeight) -> tuple[Config, ...]:
    warps, warpgroups = _candidates(problem, weight.is_sparse)
    on_hopper = [
        each for each in warpgroups if problem.target.is_hopper and _warpgroup_can_run(each, problem, weight)
    ]
    # Configurations that would never win are left out, since they would add to the wait for NVRTC.
    if on_hopper and has_scales(problem):
        return tuple(on_hopper)
    needs_tiles = not any(each.input != "gathered" or has_column_choice(weight) for each in on_hopper)
    tiles = (replace(each, sparse=weight.is_sparse) for each in TILED_CONFIGS if needs_tiles)
    tiled = [each for each in tiles if _tiled_can_run(each, problem, weight)]
    direct = [each for each in _direct_candidates(weight) if _reads_in_runs(each, problem, weight)]
    others: list[Config] = [*direct, *tiled, *on_hopper]
    covered = {(_gathers(each), isinstance(each, Direct)) for each in others}
    uncovered = (each for each in warps if (each.gathers, each.width <= _FEW_POSITIONS) not in covered)
    return *others, *(each for each in uncovered if _warp_can_run(each, problem, weight))


def _gathers(config: Config) -> bool:
    return config.input == "gathered" if isinstance(config, Warpgroup) else config.gathers


def _direct_candidates(weight: StoredWeight) -> list[Direct]:
    """A dense weight's step takes twice the registers."""
    if weight.is_sparse:
        return DIRECT_CONFIGS
    return [replace(each, sparse=False, at_once=1) for each in DIRECT_CONFIGS]


@lru_cache(maxsize=1024)
def streaming_configs(problem: Problem, weight: StoredWeight) -> tuple[Warpgroup, ...]:
    """For a few tokens on Hopper, where the time is that of reading the weight. The narrower comes first."""
    row_bytes, sparse = weight.shape[1] * problem.dtype.itemsize, weight.is_sparse
    is_linear = problem.x.shape[2:] == problem.filter == (1, 1) and problem.convolution.groups == 1
    if not (problem.target.is_hopper and is_linear and row_bytes >= _SHORTEST_STREAMED_BYTES):
        return ()
    step_bytes = 2 * STEP_BYTES if sparse or not problem.is_eight_bit else STEP_BYTES
    splits = next((count for count in (1, 2) if _fills_gpu(problem, weight, count)), 4)
    narrow = Warpgroup(64, 16, blocks=2, sparse=sparse, step_bytes=step_bytes, splits=splits)
    wide = replace(narrow, width=32)
    # Two small blocks for each multiprocessor spread more evenly than one, and leave room for the next layer.
    is_small = weight.shape[0] <= 32 * problem.target.multiprocessors
    if splits == 2 and is_small and sparse and problem.dtype == problem.weight_dtype:
        narrow = replace(narrow, blocks=3, splits=4)
    return tuple(each for each in (narrow, wide) if _warpgroup_can_run(each, problem, weight))


@lru_cache(maxsize=1024)
def ranked_configs(problem: Problem, weight: StoredWeight) -> list[Config]:
    estimates = [(microseconds(config, problem, weight), config) for config in able_configs(problem, weight)]
    ranked = [config for _, config in shortlist(estimates, _MOST_CONFIGS, _MOST_SLOWDOWN)]
    own = next(
        (each for each in streaming_configs(problem, weight) if problem.y.positions <= each.width), None
    )
    if own is None:
        return ranked
    if own.staging(problem, weight).microseconds:
        return list(dict.fromkeys([*ranked, own]))
    # One with fewer blocks may time as well alone. Among other kernels they crowd onto a few
    # multiprocessors, since they start wherever there is room first.
    is_alone = own.splits > 1 and _fills_gpu(problem, weight, own.splits)
    return [own] if is_alone else list(dict.fromkeys([own, *ranked]))


def _fills_gpu(problem: Problem, weight: StoredWeight, splits: int) -> bool:
    return splits * weight.shape[0] / 64 >= _FULL * problem.target.multiprocessors


def _candidates(problem: Problem, sparse: bool) -> tuple[list[Warp], list[Warpgroup]]:
    if not has_scales(problem):
        return WARP_CONFIGS, WARPGROUP_CONFIGS
    warps, warpgroups = WARP_CONFIGS, WIDENING_WARPGROUP_CONFIGS
    if problem.is_eight_bit:
        warps = EIGHT_BIT_WARP_CONFIGS
        warpgroups = [
            replace(each, step_bytes=_step_bytes(each, problem, sparse))
            for each in EIGHT_BIT_WARPGROUP_CONFIGS
        ]
    return [replace(each, sparse=sparse) for each in warps], [
        replace(each, sparse=sparse) for each in warpgroups
    ]


def _step_bytes(config: Warpgroup, problem: Problem, sparse: bool) -> int:
    """Half steps where whole ones would end in much padding or another group. Double ones stream better."""
    channels, has_groups = problem.group_channels, problem.convolution.groups > 1
    if 0 < channels % STEP_BYTES <= STEP_BYTES // 2 and (channels < 3 * STEP_BYTES or has_groups):
        return STEP_BYTES // 2
    is_streaming = sparse and config.width == 16 and channels >= 8 * STEP_BYTES and not has_groups
    return 2 * STEP_BYTES if is_streaming else STEP_BYTES


def _warp_can_run(config: Warp, problem: Problem, weight: StoredWeight) -> bool:
    if config.shared_bytes(problem) + 16 * config.rows > problem.target.shared_bytes:
        return False
    return config.gathers or _has_whole_chunks(problem, weight, alignment_of(problem.dtype))


def _tiled_can_run(config: Tiled, problem: Problem, weight: StoredWeight) -> bool:
    if problem.dtype != problem.weight_dtype or (config.gathers and has_scales(problem)):
        return False
    return config.stages(problem) >= 2 and _reads_in_runs(config, problem, weight)


def _reads_in_runs(config: Direct | Tiled, problem: Problem, weight: StoredWeight) -> bool:
    """Whether tiles are whole, x is in whole runs, and offsets fit 32 bits."""
    inner = inner_problem(problem, config.staging(problem))
    largest = max(weight.parts["values"].numel(), *(each.span for each in (inner.x, *inner.outputs)))
    has_whole_runs = weight.shape[1] % alignment_of(problem.dtype) == 0 and not has_column_choice(weight)
    is_whole = tile_rows(problem, weight, config.rows) == config.rows
    return largest < _SMALL_TENSOR and (config.gathers or has_whole_runs) and is_whole


def _warpgroup_can_run(config: Warpgroup, problem: Problem, weight: StoredWeight) -> bool:
    rows = tile_rows(problem, weight, config.rows)
    if config.steps(problem, weight) < config.splits:
        return False
    if config.input == "gathered":
        is_addressable = (problem.x.span + ALIGNMENT * math.prod(problem.x.shape[1:])) < ALIGNMENT * 2**31
        return is_addressable and (rows == config.rows or (config.rows == 64 and rows >= 16))
    stride, padding, dilation, _ = problem.convolution
    reach = max(*padding, *((taps - 1) * step for taps, step in zip(problem.filter, dilation, strict=True)))
    if config.input == "sliding" and (problem.filter[1], stride[1], padding[1], dilation[1]) != (3, 1, 1, 1):
        return False
    fits_windows = max(stride) <= _LARGEST_STRIDE and reach <= _LARGEST_REACH
    # TMA gives zeros past a tap's last channel, so a dense step need only start on a run.
    step_columns = config.step_bytes // problem.dtype.itemsize
    chunk = step_columns if problem.convolution.groups > 1 else 1 if config.sparse else 16
    if weight.saves_memory and config.pads_taps(problem, weight):
        return False
    fits_memory = config.memory(problem).stages >= (3 if config.input == "sliding" else 2)
    return rows == config.rows and _has_whole_chunks(problem, weight, chunk) and fits_windows and fits_memory


def _has_whole_chunks(problem: Problem, weight: StoredWeight, channels: int) -> bool:
    """Whether x can be read `channels` at a time, with no read running on into another tap or group."""
    is_one_run = problem.filter == (1, 1) and problem.convolution.groups == 1
    return not has_column_choice(weight) and (is_one_run or weight.shape[1] % channels == 0)
