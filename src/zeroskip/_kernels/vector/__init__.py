"""The "vector" family: Shfl-BW's product and convolution on tensor cores.

Three kernels read the packed format as it is. `pipelined` is the fast one on Hopper, `direct` takes few
positions and awkward strides, and `portable`, in Triton, takes all that they cannot.
"""

import importlib.util
import os
from functools import cache, partial

import torch

from zeroskip._formats import PackedWeight, VectorWeight
from zeroskip._kernels.cuda import DTYPE_CODES
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import prepare_staged
from zeroskip._kernels.vector.choice import Config, ranked_configs, staging_for
from zeroskip._kernels.vector.groups import groups_of

SHORTEST_VECTOR = 16


class VectorFamily:
    name = "vector"

    def refusal(self, problem: Problem, weight: PackedWeight) -> str | None:
        if not isinstance(weight, VectorWeight) or weight._length < SHORTEST_VECTOR:
            return f"it needs vectors of {SHORTEST_VECTOR} rows or more, and the pattern is {weight.pattern}"
        if problem.dtype not in DTYPE_CODES:
            return f"it computes in float16, bfloat16 and float32, not in {problem.dtype}"
        gpu = problem.gpu
        if gpu is None and not _is_interpreted(problem):
            return f"it needs an NVIDIA GPU, and the layer is on {problem.device}"
        if gpu is not None and gpu.capability < (8, 0):
            return f"it needs an Ampere or newer GPU (sm_80), and {gpu.name} is {gpu.architecture}"
        if not ranked_configs(problem, weight, has_triton=_has_triton()):
            return "this layer needs Triton, which is not installed"
        return None

    def configs(self, problem: Problem, weight: VectorWeight) -> list[Config]:
        return ranked_configs(problem, weight, has_triton=_has_triton())

    def prepare(self, problem: Problem, weight: VectorWeight, config: Config) -> Step:
        problem = problem.flattened()
        prepare = partial(config.prepare, groups=groups_of(problem, weight))
        return prepare_staged(problem, staging_for(problem, config), prepare)


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _is_interpreted(problem: Problem) -> bool:
    """Triton's interpreter runs the kernel on a CPU, for tests. It is wrong in bfloat16."""
    return os.environ.get("TRITON_INTERPRET") == "1" and problem.dtype != torch.bfloat16
