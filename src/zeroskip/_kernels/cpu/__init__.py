"""The "cpu" family: sparse products and direct convolutions in C, compiled at first use.

`tiling` puts positions in the lanes of a vector and serves any layer. `one_token` puts rows there, and
`channels_last` channels.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu.channels_last import Depthwise
from zeroskip._kernels.cpu.choice import Config, ranked_configs
from zeroskip._kernels.cpu.library import why_unavailable
from zeroskip._kernels.cpu.pooling import prepare_pooled
from zeroskip._kernels.cpu.tiling import MOST_PLACES
from zeroskip._kernels.problem import Epilogue, Family, Problem, Step


class CpuFamily(Family):
    name = "cpu"

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if problem.device.type != "cpu":
            return f"it runs on a CPU, and the layer is on {problem.device}"
        if problem.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it computes in float32, and the layer is {problem.dtype}"
        if math.prod(problem.filter) > MOST_PLACES:
            return f"it takes filters of up to {MOST_PLACES} taps"
        return why_unavailable()

    def is_promising(self, problem: Problem, weight: StoredWeight) -> bool:
        """The dense family would unpack any other weight on every call."""
        return weight.is_sparse

    def gains_on_unpruned(self, problem: Problem) -> bool:
        """It fuses the whole epilogue, and reads every layout in place."""
        return problem.device.type == "cpu" and (not problem.has_narrow_groups or Depthwise.fits(problem))

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type != "cuda"

    def configs(self, problem: Problem, weight: StoredWeight) -> list[Config]:
        return ranked_configs(problem, weight)

    def prepare(self, problem: Problem, weight: StoredWeight, config: Config) -> Step:
        prepare: Callable[[Problem], Step] = partial(config.prepare, weight=weight)
        if problem.pool is not None:
            prepare = partial(prepare_pooled, prepare=prepare)
        return prepare(problem) if problem.dtype == torch.float32 else _prepare_in_float32(problem, prepare)


def _prepare_in_float32(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    """Half-precision tensors, as a model from a GPU has them, go through copies with the same strides."""
    single = torch.float32
    inner = prepare(replace(problem, dtype=single, weight_dtype=single, output_dtype=single))
    x_span, y_span = problem.x.span, problem.y.span
    residual_span = problem.residual.span if problem.residual else 0

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        scale, bias, residual, _ = epilogue
        result = y.new_empty(y_span, dtype=torch.float32)
        bias = None if bias is None else bias.float()
        residual = None if residual is None else residual.as_strided((residual_span,), (1,)).float()
        inner(x.as_strided((x_span,), (1,)).float(), Epilogue(scale, bias, residual), result)
        y.as_strided((y_span,), (1,)).copy_(result)

    return step
