"""Column vectors on tensor cores: Shfl-BW's long ones as "vector", and CLASP's short ones as "clasp".

Every kernel but `streamed` reads the packed format as it is.

    pipelined   Hopper, many positions, V of 16 or more
    streamed    Hopper, many positions, V of 32 or less
    transposed  the same on any GPU
    direct      few positions, or awkward strides
    unfolded    a pass that turns a convolution at an odd batch size into a product for `pipelined`
    portable    in Triton, for all that the others cannot take
"""

import os
from dataclasses import dataclass
from functools import partial

import torch

from zeroskip._formats import StoredWeight, VectorWeight
from zeroskip._kernels.cuda import HALF_DTYPES, why_not_cuda
from zeroskip._kernels.precompiling import compile_for_every_size
from zeroskip._kernels.problem import Family, Problem, Step
from zeroskip._kernels.staging import prepare_staged
from zeroskip._kernels.vector.choice import Config, cuda_configs, ranked_configs, staging_for
from zeroskip._kernels.vector.pipelined import pooling_configs
from zeroskip._kernels.vector.portable import Portable
from zeroskip._kernels.vector.unfolded import unfold_variant
from zeroskip._runtime import nvrtc
from zeroskip._runtime.nvrtc import Variant
from zeroskip._runtime.triton_support import why_no_triton


@dataclass
class VectorFamily(Family):
    name: str
    lengths: tuple[int, ...]

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if not isinstance(weight, VectorWeight) or weight.length not in self.lengths:
            shortest, *_, longest = self.lengths
            return f"it needs vectors of {shortest} to {longest} rows, and the pattern is {weight.pattern}"
        if not _is_interpreted(problem) and (reason := why_not_cuda(problem, tensor_cores=True)):
            return reason
        if why_no_triton() is None or ranked_configs(problem, weight):
            return None
        return (problem.dtype in HALF_DTYPES and nvrtc.why_unavailable()) or why_no_triton()

    def gains_on_unpruned(self, problem: Problem) -> bool:
        """Long vectors fill the tensor cores, and use a layout that PyTorch's convolution would copy."""
        is_feature_major = any(place.as_tokens() for place in (problem.x, problem.y))
        is_long = min(self.lengths) >= 16
        return is_long and is_feature_major and problem.gpu is not None and not problem.has_narrow_groups

    def is_meant_for(self, weight: StoredWeight) -> bool:
        is_own = isinstance(weight, VectorWeight) and weight.length in self.lengths
        return is_own and weight.device.type == "cuda"

    def configs(self, problem: Problem, weight: VectorWeight) -> list[Config]:
        return ranked_configs(problem, weight)

    def prepare(self, problem: Problem, weight: VectorWeight, config: Config) -> Step:
        if not isinstance(config, Portable):
            kind = ("vector", weight.length, problem.pool)
            compile_for_every_size(problem, kind, partial(_variants, weight.length))
        problem = problem.flattened()
        return prepare_staged(problem, staging_for(problem, config), partial(config.prepare, weight=weight))


def _variants(length: int, problem: Problem) -> list[Variant]:
    pooling = pooling_configs(length) if problem.pool and problem.target.is_hopper else []
    configs = (*cuda_configs(length, problem.target), *pooling)
    return [*(config.variant(problem) for config in configs), unfold_variant(problem)]


def _is_interpreted(problem: Problem) -> bool:
    """Triton's interpreter runs the kernel on a CPU, for tests. It is wrong in bfloat16."""
    is_right = problem.gpu is None and problem.dtype in (torch.float16, torch.float32)
    return is_right and os.environ.get("TRITON_INTERPRET") == "1"
