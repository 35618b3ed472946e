"""Launches few_tokens.h: a dense or 2:4 Linear on a few floating-point tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroskip._formats import DenseWeight, StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.quads import apart, has_whole_quads, kept_in_quads
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._runtime.native import instruction_set

MOST_TOKENS = 16
_TYPES = (torch.float32, torch.bfloat16, torch.int8)
"""As few_tokens.h numbers them."""


@dataclass(frozen=True)
class FewTokens:
    @staticmethod
    def fits(problem: Problem, weight: StoredWeight) -> bool:
        is_product = problem.is_pointwise and problem.convolution.groups == 1 and problem.pool is None
        is_read = has_whole_quads(weight) or (isinstance(weight, DenseWeight) and weight.dtype in _TYPES)
        return is_product and is_read and problem.x.shape[2:] == (1, 1) and problem.x.shape[0] <= MOST_TOKENS

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        (tokens, features, *_), lanes = problem.x.shape, instruction_set().lanes
        values, codes = weight.parts["values"].contiguous(), None
        if weight.is_sparse:
            values, codes = weight.derive(("cpu quads", lanes), lambda: _in_bands(weight, lanes))
        plan = library.plan_of(
            library.FewTokens,
            x=problem.x,
            y=problem.y,
            residual=problem.residual,
            tokens=tokens,
            features=features,
            rows=weight.shape[0],
            activation=library.ACTIVATIONS.index(problem.activation),
            type=_TYPES.index(values.dtype),
            plane_bytes=values[0].nbytes,
            values=values,
            codes=codes,
            grain=math.ceil(library.LEAST_WORK / features / (1 + tokens)),
        )
        function = library.entry_named("run_few_tokens")

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            tensors = x, *epilogue[:3], y, epilogue.scales.weight
            if function(plan, *[None if each is None else each.data_ptr() for each in tensors]):
                raise MemoryError(library.NO_SCRATCH)

        return step


def _in_bands(weight: StoredWeight, lanes: int) -> tuple[Tensor, Tensor]:
    """Values as [plane, band, step, value, lane], and codes as [band, step, lane, byte]."""
    values, places = (
        each.unflatten(0, (-1, lanes)).unflatten(2, (-1, 4, 4)) for each in kept_in_quads(weight, lanes, 16)
    )
    planes = values.permute(3, 0, 2, 4, 1).reshape(4, -1)
    a, b, c, d = places.transpose(1, 2).unbind(4)
    return apart(planes if planes.dtype in _TYPES else planes.float()), (
        a | b << 2 | c << 4 | d << 6
    ).contiguous()
