"""Column vectors on tensor cores: Shfl-BW's long ones as "vector", and CLASP's short ones as "clasp".

Every kernel reads the packed format as it is.

    pipelined   Hopper, many positions, V of 16 or more
    transposed  many positions, V of 32 or less
    direct      few positions, or awkward strides
    unfolded    a pass that turns a convolution at an odd batch size into a product for `pipelined`
    portable    in Triton, for all that the others cannot take
"""

import os
import threading
from dataclasses import dataclass, replace
from functools import partial

import torch

from zeroskip._formats import PackedWeight, VectorWeight
from zeroskip._kernels.cuda import DTYPE_CODES
from zeroskip._kernels.finish import finish_variant
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import prepare_staged
from zeroskip._kernels.vector.choice import Config, cuda_configs, ranked_configs, staging_for
from zeroskip._kernels.vector.groups import groups_of
from zeroskip._kernels.vector.portable import Portable
from zeroskip._kernels.vector.unfolded import unfold_variant
from zeroskip._runtime import nvrtc

_compiled: set[object] = set()
_compiling = threading.Lock()


@dataclass
class VectorFamily:
    name: str
    lengths: tuple[int, ...]

    def refusal(self, problem: Problem, weight: PackedWeight) -> str | None:
        if not isinstance(weight, VectorWeight) or weight._length not in self.lengths:
            shortest, *_, longest = self.lengths
            return f"it needs vectors of {shortest} to {longest} rows, and the pattern is {weight.pattern}"
        if problem.dtype not in DTYPE_CODES:
            return f"it computes in float16, bfloat16 and float32, not in {problem.dtype}"
        gpu = problem.gpu
        if gpu is None and not _is_interpreted(problem):
            return f"it needs an NVIDIA GPU, and the layer is on {problem.device}"
        if gpu is not None and gpu.capability < (8, 0):
            return f"it needs an Ampere or newer GPU (sm_80), and {gpu.name} is {gpu.architecture}"
        return None if ranked_configs(problem, weight) else "this layer needs Triton, which is not installed"

    def configs(self, problem: Problem, weight: VectorWeight) -> list[Config]:
        return ranked_configs(problem, weight)

    def prepare(self, problem: Problem, weight: VectorWeight, config: Config) -> Step:
        if not isinstance(config, Portable):
            _compile_for_every_size(problem, weight._length)
        problem = problem.flattened()
        prepare = partial(config.prepare, groups=groups_of(problem, weight))
        return prepare_staged(problem, staging_for(problem, config), prepare)


def _compile_for_every_size(problem: Problem, length: int) -> None:
    """So that a layer which has run once never waits for the compiler at another number of tokens."""
    assert problem.gpu is not None
    kind = (problem.dtype, problem.activation, length, problem.gpu)
    with _compiling:
        if kind not in _compiled:
            # A copy out takes the activation over where it also adds the residual.
            forms = (problem, replace(problem, activation=None))
            variants = [each.variant(form) for form in forms for each in cuda_configs(length, problem.gpu)]
            variants += [unfold_variant(problem), *map(finish_variant, forms)]
            nvrtc.precompile(variants, problem.gpu.architecture)
            _compiled.add(kind)


def _is_interpreted(problem: Problem) -> bool:
    """Triton's interpreter runs the kernel on a CPU, for tests. It is wrong in bfloat16."""
    return os.environ.get("TRITON_INTERPRET") == "1" and problem.dtype != torch.bfloat16
