"""What the families of these kernels have in common."""

from functools import partial

import torch

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cuda import HALF_DTYPES, LARGEST_FILTER, MOST_POSITIONS, why_not_cuda
from zeroskip._kernels.layout import ALIGNMENT, round_up
from zeroskip._kernels.mma.choice import Config, able_configs, ranked_configs, streaming_configs
from zeroskip._kernels.mma.weight import has_scales, meta_weight, scaling_constants
from zeroskip._kernels.precompiling import compile_for_every_size
from zeroskip._kernels.problem import Family, Problem, Step
from zeroskip._model.rounding import FP8, LARGEST
from zeroskip._runtime import nvrtc

# A sum of this many products of 127 and -128 still fits 32 bits.
_MOST_INT8_PRODUCTS = 2**31 // (127 * 128)


class MmaFamily(Family):
    def takes_dtypes(self, x: torch.dtype, weight: torch.dtype, y: torch.dtype) -> bool:
        """In eight bits: both operands, or an int8 weight alone."""
        if x in HALF_DTYPES:
            return weight == torch.int8 and x == y
        return x == weight and x in LARGEST and (x == y or y not in LARGEST)

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        return why_not_mma(problem, weight)

    def configs(self, problem: Problem, weight: StoredWeight) -> list[Config]:
        return list(ranked_configs(problem.flattened(), meta_weight(weight)))

    def prepare(self, problem: Problem, weight: StoredWeight, config: Config) -> Step:
        return prepare_product(problem, weight, config)


def why_not_mma(problem: Problem, weight: StoredWeight) -> str | None:
    if reason := why_not_cuda(problem, (*HALF_DTYPES, *LARGEST), tensor_cores=True):
        return reason
    if problem.has_rounded_residual and problem.dtype not in LARGEST:
        return "it adds a residual in eight bits only to a product of eight bits"
    gpu = problem.target
    if problem.dtype == FP8 and gpu.capability < (8, 9):
        return f"in fp8 it needs an Ada or newer GPU (sm_89), and {gpu.name} is {gpu.architecture}"
    if problem.is_eight_bit and problem.float_dtype == torch.float64:
        return "it does not compute in torch.float64"
    if problem.dtype == torch.int8 and weight.parts["values"].shape[1] > _MOST_INT8_PRODUCTS:
        return f"its sums of 32 bits hold at most {_MOST_INT8_PRODUCTS} products"
    if max(problem.filter) > LARGEST_FILTER:
        return f"it takes filters of up to {LARGEST_FILTER} x {LARGEST_FILTER}"
    batch, _, height, width = problem.unpooled_shape
    if round_up(batch, ALIGNMENT) * height * width > MOST_POSITIONS:
        return "it takes fewer than 2^31 tokens or output pixels"
    return nvrtc.why_unavailable()


def prepare_product(problem: Problem, weight: StoredWeight, config: Config) -> Step:
    is_linear, problem = problem.x.shape[2:] == (1, 1), problem.flattened()
    # In eight bits few layers have the same variants, and images seldom change their size.
    if is_linear or not has_scales(problem):
        sizes = meta_weight(weight)
        able = *able_configs(problem, sizes), *streaming_configs(problem, sizes)
        types = has_scales(problem) and (
            problem.float_dtype,
            problem.residual is None,
            *scaling_constants(problem).items(),
        )
        compile_for_every_size(problem, (able, types), partial(_variants, able))
    return config.prepare(problem, weight)


def _variants(configs: tuple[Config, ...], problem: Problem) -> list[nvrtc.Variant]:
    return [variant for config in configs for variant in config.variants(problem)]
