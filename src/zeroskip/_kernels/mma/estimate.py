"""Guesses a configuration's time. Rates and latencies are rounded from timings on an H200."""

import math

from zeroskip._formats import StoredWeight
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.mma.weight import step_count, tile_rows, weight_bytes_in_step
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.ranking import overlapped

Config = Warp | Warpgroup

# Bytes a microsecond: of the whole GPU's memory, and then of one multiprocessor.
_MEMORY_RATE = 3.6e6
_SHARED_RATE = 2.4e5
_L2_RATE = 1.1e5
_OUTPUT_RATE = 5.7e4
_WARP_OUTPUT_RATE = 5.3e3
_WARP_SHARED_RATE = 1.3e5

# Microseconds.
_LAUNCH = 1.0
_STEP_LATENCY = 0.15
_LOAD_LATENCY = 0.6
_TILE_LATENCY = 0.54
_WARP_TURN_LATENCY = 0.37

_GATHER_PENALTY = 1.5
_BYTE_GATHER_PENALTY = 5


def microseconds(config: Config, problem: Problem, weight: StoredWeight) -> float:
    """A launch and the copies, and the busiest multiprocessor's tiles beside streaming every tensor once."""
    if isinstance(config, Warp):
        staging, busy = config.staging(problem), _warp_microseconds(config, problem, weight)
    else:
        staging, busy = config.staging(problem, weight), _warpgroup_microseconds(config, problem, weight)
    outputs = math.prod(problem.unpooled_shape) * _output_bytes(problem)
    streaming = (weight.nbytes + math.prod(problem.x.shape) * problem.dtype.itemsize + outputs) / _MEMORY_RATE
    return _LAUNCH + overlapped(busy, streaming) + staging.microseconds


def _output_bytes(problem: Problem) -> int:
    """Of one result and its residual."""
    return problem.output_dtype.itemsize + (problem.residual_dtype.itemsize if problem.residual else 0)


def _warpgroup_microseconds(config: Warpgroup, problem: Problem, weight: StoredWeight) -> float:
    """A step takes as long as shared memory, L2 or its latency."""
    tiles = math.prod(config.units(problem, weight)) * config.pair
    in_turn = math.ceil(tiles / problem.target.multiprocessors)
    resident = min(config.blocks, in_turn)
    x_bytes = config.step_bytes * config.width / (3 if config.input == "sliding" else 1)
    weight_bytes = config.rows * weight_bytes_in_step(problem, config.sparse, config.step_bytes)
    read = config.rows * (config.width + 32) * config.step_bytes / (64 if config.sparse else 32)
    loaded = x_bytes * (_GATHER_PENALTY if config.input == "gathered" else 1) + weight_bytes / config.pair
    latency = max(_STEP_LATENCY, _LOAD_LATENCY / (config.memory(problem).stages - 1))
    step = overlapped((read + x_bytes + weight_bytes) / _SHARED_RATE, loaded / _L2_RATE, latency / resident)
    output = config.rows * config.width * max(2, _output_bytes(problem)) / _OUTPUT_RATE
    return in_turn * (config.steps(problem, weight) * step + (output + _TILE_LATENCY) / resident)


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
