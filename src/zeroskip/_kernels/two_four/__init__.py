"""The "two_four" family: 2:4 and V:2:M on the sparse tensor cores.

Two kernels read the packed format as it is. `warpgroup` is the fast one on Hopper, and `warp` takes every
layer on every GPU from Ampere on.
"""

from zeroskip._formats import StoredWeight, TwoFourWeight
from zeroskip._kernels.cuda import HALF_DTYPES, LARGEST_FILTER, MOST_POSITIONS, why_not_cuda
from zeroskip._kernels.layout import ALIGNMENT, round_up
from zeroskip._kernels.precompiling import compile_for_every_size
from zeroskip._kernels.problem import Family, Problem, Step
from zeroskip._kernels.two_four.choice import Config, able_configs, ranked_configs
from zeroskip._kernels.two_four.weight import meta_weight
from zeroskip._runtime import nvrtc


class TwoFourFamily(Family):
    name = "two_four"

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if not isinstance(weight, TwoFourWeight):
            return f"it needs the pattern 2:4 or V:2:M, and the pattern is {weight.pattern}"
        if reason := why_not_cuda(problem, HALF_DTYPES, tensor_cores=True):
            return reason
        if max(problem.filter) > LARGEST_FILTER:
            return f"it takes filters of up to {LARGEST_FILTER} x {LARGEST_FILTER}"
        batch, _, height, width = problem.unpooled_shape
        if round_up(batch, ALIGNMENT) * height * width > MOST_POSITIONS:
            return "it takes fewer than 2^31 tokens or output pixels"
        return nvrtc.why_unavailable()

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type == "cuda" and isinstance(weight, TwoFourWeight)

    def configs(self, problem: Problem, weight: TwoFourWeight) -> list[Config]:
        return list(ranked_configs(problem.flattened(), meta_weight(weight)))

    def prepare(self, problem: Problem, weight: TwoFourWeight, config: Config) -> Step:
        problem = problem.flattened()
        able = able_configs(problem, meta_weight(weight))
        compile_for_every_size(problem, able, lambda form: [v for each in able for v in each.variants(form)])
        return config.prepare(problem, weight)
