"""The "cpu" family: sparse products and direct convolutions in C, compiled at first use.

`tiling` puts positions in the lanes of a vector and serves any layer. `one_token` puts rows there, and
`channels_last` channels. `few_tokens` streams a dense or 2:4 matrix. `int8` has the kernels for eight bits.
"""

import math
from functools import partial
from typing import Any

import torch

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu import int8
from zeroskip._kernels.cpu.channels_last import Depthwise
from zeroskip._kernels.cpu.choice import ranked_configs
from zeroskip._kernels.cpu.few_tokens import FewTokens
from zeroskip._kernels.cpu.library import why_unavailable
from zeroskip._kernels.cpu.staging import prepare_whole
from zeroskip._kernels.cpu.tiling import MOST_PLACES
from zeroskip._kernels.problem import Family, Problem, Step


class CpuFamily(Family):
    name = "cpu"

    def takes_dtypes(self, x: torch.dtype, weight: torch.dtype, y: torch.dtype) -> bool:
        is_widened = super().takes_dtypes(x, x, y)
        return (weight == torch.int8 and (x == weight or is_widened)) or super().takes_dtypes(x, weight, y)

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if problem.device.type != "cpu":
            return f"it runs on a CPU, and the layer is on {problem.device}"
        if problem.dtype == torch.int8:
            return int8.refusal(problem, weight)
        if problem.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it computes in float32, and the layer is {problem.dtype}"
        if weight.dtype == torch.int8 and not FewTokens.fits(problem, weight):
            return "it runs int8-weights only for a dense or 2:4 Linear, on a few tokens"
        if math.prod(problem.filter) > MOST_PLACES:
            return f"it takes filters of up to {MOST_PLACES} taps"
        return why_unavailable()

    def depends_on_input_zeros(self, problem: Problem) -> bool:
        return problem.is_eight_bit and int8.skips_inputs()

    def is_promising(self, problem: Problem, weight: StoredWeight) -> bool:
        """The dense family would unpack any other weight on every call, and widen one in eight bits."""
        return weight.is_sparse or weight.dtype == torch.int8

    def gains_on_unpruned(self, problem: Problem) -> bool:
        """It fuses the whole epilogue, and reads any layout. In eight bits the dense form serves as well."""
        fills_lanes = not problem.has_narrow_groups or Depthwise.fits(problem)
        return problem.device.type == "cpu" and fills_lanes and not problem.is_eight_bit

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type != "cuda"

    def remark(self, problem: Problem, weight: StoredWeight, config: Any) -> str | None:
        keeps_zeros = (
            weight.is_sparse and isinstance(config, int8.Rows) and config.method not in ("quads", "picks")
        )
        return "it multiplies the zeros too, which is faster here" if keeps_zeros else None

    def configs(self, problem: Problem, weight: StoredWeight) -> list[Any]:
        return (int8.ranked_configs if problem.is_eight_bit else ranked_configs)(problem, weight)

    def prepare(self, problem: Problem, weight: StoredWeight, config: Any) -> Step:
        return prepare_whole(problem, partial(config.prepare, weight=weight))
