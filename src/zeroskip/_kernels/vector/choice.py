"""Which vector kernels can run a problem, what they need staged, and which is likely the fastest."""

import math
from dataclasses import replace
from functools import cache, lru_cache

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import HALF_DTYPES, LARGEST_FILTER, MOST_POSITIONS
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Pool, Problem
from zeroskip._kernels.ranking import shortlist
from zeroskip._kernels.staging import (
    LONGEST_RUN,
    Staging,
    aligned_staging,
    inner_problem,
    pool_staging,
    token_staging,
    writes_rows,
)
from zeroskip._kernels.vector.banded import Banded, banded_configs
from zeroskip._kernels.vector.clustered import Clustered, clustered_configs
from zeroskip._kernels.vector.direct import Direct, StagedDirect, direct_configs
from zeroskip._kernels.vector.gathered import Gathered, gathered_configs
from zeroskip._kernels.vector.groups import Load, WeightSizes
from zeroskip._kernels.vector.pipelined import Pipelined, byte_configs, pipelined_configs, pooling_configs
from zeroskip._kernels.vector.portable import Portable, portable_configs
from zeroskip._kernels.vector.streamed import MOST_TAPS, Streamed, streamed_configs
from zeroskip._kernels.vector.unfolded import Unfolded, unfolded_configs
from zeroskip._runtime import nvrtc
from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.triton_support import why_no_triton

CudaConfig = Pipelined | Gathered | Banded | Streamed | Direct | Clustered
Config = CudaConfig | StagedDirect | Unfolded | Portable

# A configuration is timed if its guessed time is within this factor of the best guess.
_WORTH_TIMING = 2.0
_MOST_CONFIGS = 8

_SMALL_TENSOR = 2**30


def flattened(problem: Problem) -> Problem:
    """Also with a scale for each image: these kernels find a token's image as a remainder."""
    if problem.sample_scales <= 1:
        return problem.flattened()
    return replace(replace(problem, sample_scales=0).flattened(), sample_scales=problem.sample_scales)


def ranked_configs(problem: Problem, weight: VectorWeight) -> list[Config]:
    return list(_ranked(flattened(problem), WeightSizes.of(weight)))


@lru_cache(maxsize=1024)  # A model's layers are much alike, and all meet each new number of tokens.
def _ranked(problem: Problem, weight: WeightSizes) -> list[Config]:
    @cache
    def load_with(staging: Staging) -> Load:
        return Load.of(inner_problem(problem, staging), weight)

    stagings: dict[object, Staging] = {}

    def guess(config: Config) -> float:
        kind = (type(config), *(getattr(config, name, None) for name in ("run", "pools", "transposes_input")))
        if kind not in stagings:
            stagings[kind] = staging_for(problem, config)
        return stagings[kind].microseconds + config.guess_microseconds(load_with(stagings[kind]))

    guesses = ((guess(config), config) for config in dict.fromkeys(_able_configs(problem, weight)))
    fitting = (each for each in guesses if each[0] < math.inf)
    return [config for _, config in shortlist(fitting, _MOST_CONFIGS, _WORTH_TIMING)]


def staging_for(problem: Problem, config: Config) -> Staging:
    match config:
        case Direct() | Clustered() | Portable(run=1):
            return pool_staging(problem)
        case StagedDirect():
            return config.staging(problem)
        case Pipelined(pools=True):
            return aligned_staging(replace(problem, pool=None), allow_short_run=False)
        case Unfolded(Pipelined()) if not problem.is_eight_bit and writes_rows(problem):
            return Staging()
        case Pipelined() if not problem.is_eight_bit and writes_rows(problem):
            return Staging(x=aligned_staging(problem, allow_short_run=True).x)
        case Unfolded():
            return token_staging(problem, config.run)
        case Pipelined():
            return aligned_staging(problem, allow_short_run=True, longest_run=config.run)
        case Gathered():
            return aligned_staging(problem, allow_short_run=True)
        case _:
            return aligned_staging(problem, allow_short_run=False, longest_run=ALIGNMENT)


@cache
def cuda_configs(length: int, gpu: Gpu) -> list[CudaConfig]:
    if not gpu.is_hopper:
        return [*gathered_configs(length), *direct_configs(length)]
    return [
        *(pipelined_configs(length) or gathered_configs(length)),
        *banded_configs(length),
        *streamed_configs(length),
        *clustered_configs(length),
        *direct_configs(length),
    ]


def can_pipeline_bytes(problem: Problem, saves_memory: bool = False) -> bool:
    """In eight bits the pipelined kernel keeps a copy of the weight."""
    return problem.gpu is not None and problem.gpu.is_hopper and not saves_memory


def _eight_bit_configs(problem: Problem, weight: WeightSizes) -> list[CudaConfig]:
    """Runs of 8 take twice the copies, but may spare a pass over a tensor or the padding of a batch."""

    def staged_shapes(run: int) -> list[object]:
        return [
            each and each.shape for each in aligned_staging(problem, allow_short_run=True, longest_run=run)
        ]

    runs = [LONGEST_RUN] if can_pipeline_bytes(problem, weight.saves_memory) else []
    if runs and staged_shapes(ALIGNMENT) != staged_shapes(LONGEST_RUN):
        runs.append(ALIGNMENT)
    return [
        *(each for run in runs for each in byte_configs(weight.length, run)),
        *direct_configs(weight.length),
    ]


def _able_configs(problem: Problem, weight: WeightSizes) -> list[Config]:
    configs: list[Config] = []
    if problem.gpu is not None and _suits_cuda_kernels(problem):
        if problem.is_eight_bit:
            configs += _eight_bit_configs(problem, weight)
        else:
            configs += cuda_configs(weight.length, problem.gpu)
        if not _is_small(problem, weight):
            configs = [config for config in configs if isinstance(config, Pipelined)]
        else:
            products = [each for each in configs if isinstance(each, Pipelined | Gathered)]
            configs += unfolded_configs(problem, products)
        if weight.saves_memory or problem.convolution.groups > 1 or math.prod(problem.filter) > MOST_TAPS:
            configs = [config for config in configs if not isinstance(config, Banded | Streamed)]
        if problem.gpu.is_hopper and _can_fuse_pool(problem):
            configs += pooling_configs(weight.length)
        if problem.y.strides[1] == 1 and problem.y.positions >= ALIGNMENT:
            direct = [config for config in configs if isinstance(config, Direct)]
            configs += [StagedDirect(each, transposes) for each in direct for transposes in (False, True)]
            configs += [StagedDirect(each, False) for each in configs if isinstance(each, Clustered)]
    # Triton is slower to compile and to launch, so it waits until no CUDA kernel takes many positions.
    if not any(isinstance(config, Pipelined | Gathered) for config in configs) and not why_no_triton():
        configs += portable_configs(weight.length, problem.dtype.itemsize)
    return configs


def _suits_cuda_kernels(problem: Problem) -> bool:
    return (
        (problem.dtype in HALF_DTYPES or problem.is_eight_bit)
        and max(problem.filter) <= LARGEST_FILTER
        and _padded(problem).y.positions <= MOST_POSITIONS
        and _largest_span(problem) < ALIGNMENT * _SMALL_TENSOR
        and nvrtc.why_unavailable() is None
    )


def _is_small(problem: Problem, weight: WeightSizes) -> bool:
    """Whether 32-bit offsets reach everything, which all but the pipelined kernel need."""
    return max(_largest_span(problem), 2 * weight.vectors * weight.length) < _SMALL_TENSOR


@lru_cache(maxsize=8)
def _largest_span(problem: Problem) -> int:
    padded = _padded(problem)
    return max(each.span for each in (problem.x, problem.y, problem.residual, padded.x, padded.y) if each)


def _padded(problem: Problem) -> Problem:
    return inner_problem(problem, aligned_staging(problem, allow_short_run=False))


def _can_fuse_pool(problem: Problem) -> bool:
    if problem.pool != Pool(2, 2, 0) or problem.residual is not None or problem.is_eight_bit:
        return False
    return aligned_staging(replace(problem, pool=None), allow_short_run=False).y is None
