"""Which vector kernels can run a problem, what they need staged, and which is likely the fastest."""

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import HALF_DTYPES, LARGEST_FILTER, MOST_POSITIONS
from zeroskip._kernels.layout import ALIGNMENT, Strided
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.staging import Staging, aligned_buffer, aligned_staging, buffer, inner_problem
from zeroskip._kernels.vector.direct import Direct, direct_configs
from zeroskip._kernels.vector.pipelined import Pipelined, pipelined_configs
from zeroskip._kernels.vector.portable import Portable, portable_configs
from zeroskip._runtime import nvrtc

Config = Pipelined | Direct | Portable


def staging_for(problem: Problem, config: Config) -> Staging:
    if isinstance(config, Pipelined):
        return aligned_staging(problem, allow_short_run=True)
    if isinstance(config, Portable) and config.run > 1:
        return aligned_staging(problem, allow_short_run=False)
    return Staging(y=None if problem.pool is None else buffer(problem.unpooled_shape, "feature_major"))


def ranked_configs(problem: Problem, weight: VectorWeight, *, has_triton: bool) -> list[Config]:
    problem, length, gpu = problem.flattened(), weight._length, problem.gpu
    configs: list[Config] = []
    if gpu is not None and _suits_cuda_kernels(problem):
        if gpu.is_hopper:
            configs += pipelined_configs(length)
        if problem.x.span < 2**30:
            configs += direct_configs(length)
    if has_triton and not any(isinstance(config, Pipelined) for config in configs):
        for aligned in (True, False):
            configs += portable_configs(length, problem.dtype.itemsize, aligned=aligned)
    return configs


def _suits_cuda_kernels(problem: Problem) -> bool:
    staged = inner_problem(problem, aligned_staging(problem, allow_short_run=True))
    return (
        problem.dtype in HALF_DTYPES
        and max(problem.filter) <= LARGEST_FILTER
        and staged.y.positions <= MOST_POSITIONS
        and staged.x.span < ALIGNMENT * 2**30
        and nvrtc.why_unavailable() is None
    )
