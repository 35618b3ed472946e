"""Guesses a configuration's time. Rates and latencies are rounded from timings on an H200."""

import math

from zeroskip._formats import StoredWeight
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.mma.direct import Direct
from zeroskip._kernels.mma.tiled import Tiled
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.mma.weight import STEP_BYTES, has_scales, step_count, tile_rows, weight_bytes_in_step
from zeroskip._kernels.output_tile import usable_multiprocessors
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.ranking import overlapped

Config = Direct | Warp | Tiled | Warpgroup

# Bytes a microsecond: of the whole GPU's memory, and then of one multiprocessor.
_MEMORY_RATE = 3.6e6
_SHARED_RATE = 2.4e5
_L2_RATE = 1.1e5
_OUTPUT_RATE = 5.7e4
_WARP_OUTPUT_RATE = 5.3e3
_WARP_SHARED_RATE = 1.3e5
_CLUSTER_RATE = 4e4
_TILED_SHARED_RATE = 1.8e5
_TILED_OUTPUT_RATE = 1e4
_L1_RATE = 6e4

# Microseconds.
_LAUNCH = 1.0
_STEP_LATENCY = 0.15
_LOAD_LATENCY = 0.6
_TILE_LATENCY = 0.54
_WARP_TURN_LATENCY = 0.37
_CLUSTER_LATENCY = 0.8
_TILED_LATENCY = 0.8
_TILED_STEP_LATENCY = 0.4
_DIRECT_LATENCY = 2.5
_DIRECT_TURN_LATENCY = 0.75
_DIRECT_EARLY_START = 1.2

_GATHER_PENALTY = 1.5
_BYTE_GATHER_PENALTY = 5

# With a weight in eight bits, from an H100. Rates are as above, but for the epilogue's, which count results.
_SCALED_MEMORY_RATE = 3e6
_SCALED_SHARED_RATE = 2e5
_SCALED_L2_RATE = 1.2e5
_SCALED_OUTPUT_RATE = 9.4e4
_SCALING_RATE = 7.5e4
_SMOOTH_ACTIVATION_RATE = 1.1e4
_SCALED_LOAD_LATENCY = 0.45
_MEMORY_LATENCY = 1.2
_SCALED_TILE_LATENCY = 0.13
_EARLY_START = 0.2
"""What a launch saves where its blocks fit beside those of the one before."""
_HIDDEN_EPILOGUE_PENALTY = 1.45
_SHARING_PENALTY = 1.14


def microseconds(config: Config, problem: Problem, weight: StoredWeight) -> float:
    """A launch and the copies, and the busiest multiprocessor's tiles beside streaming every tensor once."""
    outputs = math.prod(problem.unpooled_shape) * _output_bytes(problem)
    streamed = weight.nbytes + math.prod(problem.x.shape) * problem.dtype.itemsize + outputs
    if isinstance(config, Warp):
        staging, busy = config.staging(problem), _warp_microseconds(config, problem, weight)
    elif isinstance(config, Direct):
        staging, busy = config.staging(problem), _direct_microseconds(config, problem, weight)
    elif isinstance(config, Tiled):
        staging, busy = config.staging(problem), _tiled_microseconds(config, problem, weight)
    elif has_scales(problem):
        copies = config.staging(problem, weight).microseconds
        return _LAUNCH + _scaled_microseconds(config, problem, weight, streamed) + copies
    else:
        staging, busy = config.staging(problem, weight), _warpgroup_microseconds(config, problem, weight)
    return _LAUNCH + overlapped(busy, streamed / _MEMORY_RATE) + staging.microseconds


def _output_bytes(problem: Problem) -> int:
    """Of one result and its residual."""
    return problem.output_dtype.itemsize + (problem.residual_dtype.itemsize if problem.residual else 0)


def _warpgroup_microseconds(config: Warpgroup, problem: Problem, weight: StoredWeight) -> float:
    """A step takes as long as shared memory, L2 or its latency."""
    tiles, cluster = math.prod(config.units(problem, weight)) * config.pair * config.splits, config.splits
    in_turn = math.ceil(tiles / usable_multiprocessors(problem.target, cluster))
    resident = min(config.blocks, in_turn)
    x_bytes = config.step_bytes * config.width / (3 if config.input == "sliding" else 1)
    weight_bytes = config.rows * weight_bytes_in_step(problem, config.sparse, config.step_bytes)
    read = config.rows * config.step_bytes * (config.width + 32) / 64
    loaded = x_bytes * (_GATHER_PENALTY if config.input == "gathered" else 1) + weight_bytes / config.pair
    latency = max(_STEP_LATENCY, _LOAD_LATENCY / (config.memory(problem).stages - 1))
    step = overlapped((read + x_bytes + weight_bytes) / _SHARED_RATE, loaded / _L2_RATE, latency / resident)
    output = config.rows * config.width * _output_bytes(problem) / _OUTPUT_RATE / min(cluster, config.stack)
    adding = _CLUSTER_LATENCY + 4 * config.rows * config.width * (1 - 1 / cluster) / _CLUSTER_RATE
    steps = math.ceil(config.steps(problem, weight) / cluster)
    return in_turn * (steps * step + (output + _TILE_LATENCY) / resident + adding * (cluster > 1))


def _scaled_microseconds(config: Warpgroup, problem: Problem, weight: StoredWeight, streamed: int) -> float:
    """Products are half as long here, so it matters whether another team's hides the epilogue."""
    tiles = math.prod(config.units(problem, weight)) * config.pair
    in_turn = math.ceil(tiles / problem.target.multiprocessors)
    resident = min(config.blocks, in_turn)
    # A dense product is bound by the tensor cores, which costs as much as reading x twice and no values.
    read = (
        config.rows * config.step_bytes * ((config.width + 32) / 64 if config.sparse else config.width / 32)
    )
    loaded = config.step_bytes * config.width / (3 if config.input == "sliding" else 1)
    weight_bytes = config.rows * weight_bytes_in_step(problem, config.sparse, config.step_bytes)
    loaded += 0 if config.keeps_weights(problem, weight) else weight_bytes
    stages_ahead = config.memory(problem).stages - 1
    latency = max(_STEP_LATENCY, _SCALED_LOAD_LATENCY / stages_ahead)
    step = overlapped(read / _SCALED_SHARED_RATE, loaded / _SCALED_L2_RATE, latency / resident)
    product = config.steps(problem, weight) * step * (_SHARING_PENALTY if resident > 1 else 1)
    result = 1 / _SCALING_RATE + _output_bytes(problem) / _SCALED_OUTPUT_RATE
    result += (problem.activation not in (None, "relu")) / _SMOOTH_ACTIVATION_RATE
    epilogue = config.rows * config.width * result + _SCALED_TILE_LATENCY
    hides = config.alternates or resident > 1
    later_tile = overlapped(product, epilogue * _HIDDEN_EPILOGUE_PENALTY) if hides else product + epilogue
    busy = product + epilogue + (in_turn - 1) * later_tile
    in_flight = min(tiles, resident * problem.target.multiprocessors) * stages_ahead * weight_bytes
    fetching = weight.nbytes / in_flight * _MEMORY_LATENCY
    return overlapped(busy, streamed / _SCALED_MEMORY_RATE, fetching) - _EARLY_START * (
        config.blocks > in_turn
    )


def _tiled_microseconds(config: Tiled, problem: Problem, weight: StoredWeight) -> float:
    """A step's traffic in shared memory and its wait for the copies, which resident blocks share."""
    tiles = math.ceil(weight.shape[0] / config.rows) * math.ceil(problem.y.positions / config.width)
    in_turn = math.ceil(tiles / problem.target.multiprocessors)
    resident = min(in_turn, config.blocks)
    read = config.warps * STEP_BYTES * (config.warp_width + (32 if config.sparse else 64))
    latency = max(_TILED_STEP_LATENCY, _LOAD_LATENCY / (config.stages(problem) - 1)) / resident
    step = overlapped((read + config.stage_bytes) / _TILED_SHARED_RATE, latency, power=2)
    output = config.rows * config.width * _output_bytes(problem) / _TILED_OUTPUT_RATE
    return in_turn * (step_count(problem, weight) * step + (output + _TILED_LATENCY) / resident)


def _direct_microseconds(config: Direct, problem: Problem, weight: StoredWeight) -> float:
    """The bytes that pass through L1, beside the waits for memory."""
    if config.width >= 2 * round_up(problem.y.positions, 8):  # A narrower tile does less for the same.
        return math.inf
    tiles = math.ceil(weight.shape[0] / config.rows) * math.ceil(problem.y.positions / config.width)
    in_turn, steps = math.ceil(tiles / problem.target.multiprocessors), step_count(problem, weight)
    x_bytes = STEP_BYTES * min(config.width, problem.y.positions)
    loading = (
        in_turn * steps * (config.rows * weight_bytes_in_step(problem, config.sparse) + x_bytes) / _L1_RATE
    )
    turns = math.ceil(steps / (config.splits * config.at_once))
    waiting = math.ceil(in_turn * config.splits / config.warps) * (
        turns * _DIRECT_TURN_LATENCY + _DIRECT_LATENCY
    )
    return overlapped(loading, waiting - _DIRECT_EARLY_START * problem.target.is_hopper, power=2)


def _warp_microseconds(config: Warp, problem: Problem, weight: StoredWeight) -> float:
    positions = problem.y.positions
    row_tiles = math.ceil(weight.shape[0] / tile_rows(problem, weight, config.rows))
    tiles = row_tiles * math.ceil(positions / config.width)
    in_turn = math.ceil(tiles / problem.target.multiprocessors)
    resident = min(
        in_turn, max(1, problem.target.shared_bytes // config.shared_bytes(problem)), 512 // config.threads
    )
    x_bytes, weight_bytes = 128 * config.width, config.rows * weight_bytes_in_step(problem, config.sparse)
    read = x_bytes * (1 + config.row_warps) + weight_bytes * (1 + config.column_warps)
    loaded = 128 * min(config.width, positions) + weight_bytes
    latency = _WARP_TURN_LATENCY / config.splits / resident
    step = overlapped(read / _WARP_SHARED_RATE, loaded / _L2_RATE, latency)
    steps = math.ceil(step_count(problem, weight) / config.splits) * config.splits
    output = 2 * config.rows * config.width * config.splits / _WARP_OUTPUT_RATE
    penalty = _BYTE_GATHER_PENALTY if problem.is_eight_bit else _GATHER_PENALTY
    busy = steps * step * (penalty if config.gathers else 1)
    return in_turn * (busy + (output + _LOAD_LATENCY) / resident)
