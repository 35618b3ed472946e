"""Launches few_tokens.h: a dense or 2:4 Linear on a few floating-point tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zeroskip._formats import DenseWeight, StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.quads import apart, has_whole_quads, kept_in_quads
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._runtime.native import instruction_set

# Beyond the second, a tiling of a 2:4 weight is faster, though it takes a copy in float32.
_MOST_TOKENS, _MOST_PICKING_TOKENS = 16, 8
_TYPES = (torch.float32, torch.bfloat16, torch.int8)
"""As few_tokens.h numbers them."""

Launch = Callable[[Tensor | None, Tensor, Epilogue, Tensor], None]
"""A step that first takes the matrix, if that is dense."""


@dataclass(frozen=True)
class FewTokens:
    @staticmethod
    def fits(problem: Problem, weight: StoredWeight) -> bool:
        is_product = problem.is_pointwise and problem.convolution.groups == 1 and problem.pool is None
        is_read = has_whole_quads(weight) or (isinstance(weight, DenseWeight) and weight.dtype in _TYPES)
        most = _MOST_PICKING_TOKENS if weight.is_sparse and not weight.saves_memory else _MOST_TOKENS
        return is_product and is_read and problem.x.shape[2:] == (1, 1) and problem.x.shape[0] <= most

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        if not weight.is_sparse:
            return partial(launch_for(problem, weight.dtype), weight.parts["values"].contiguous())
        lanes = instruction_set().lanes
        planes, codes = weight.derive(("cpu quads", lanes), lambda: _in_bands(weight, lanes))
        launch = launch_for(problem, planes.dtype, planes=planes, plane_bytes=planes[0].nbytes, codes=codes)
        return partial(launch, None)


def launch_for(problem: Problem, dtype: torch.dtype, **quads: int | Tensor) -> Launch:
    """Without `quads`, for any contiguous matrix of the problem's shape and of that dtype."""
    tokens, features, *_ = problem.x.shape
    work = features * (tokens + instruction_set().lanes * dtype.itemsize * library.WORK_OF_A_BYTE)
    plan = library.plan_of(
        library.FewTokens,
        x=problem.x,
        y=problem.y,
        residual=problem.residual,
        tokens=tokens,
        features=features,
        rows=problem.y.shape[1],
        activation=library.ACTIVATIONS.index(problem.activation),
        type=_TYPES.index(dtype),
        grain=math.ceil(library.LEAST_WORK / work),
        **quads,
    )
    function = library.entry_named("run_few_tokens")

    def launch(matrix: Tensor | None, x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        tensors = x, *epilogue[:3], y, matrix, epilogue.scales.weight
        if function(plan, *[None if each is None else each.data_ptr() for each in tensors]):
            raise MemoryError(library.NO_SCRATCH)

    return launch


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
