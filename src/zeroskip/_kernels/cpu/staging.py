"""Surrounds a kernel with what it cannot do itself: a pool, and floats other than float32."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroskip._kernels.cpu.pooling import prepare_pooled
from zeroskip._kernels.problem import Epilogue, Problem, Step


def prepare_whole(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    if problem.pool is not None:
        prepare = partial(prepare_pooled, prepare=prepare)
    return prepare(problem) if problem.float_dtype == torch.float32 else _prepare_in_float32(problem, prepare)


def _prepare_in_float32(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    """Half-precision tensors, as a model from a GPU has them, go through copies with the same strides."""
    names = ("dtype", "weight_dtype", "output_dtype", "float_dtype")
    singles: dict[str, Any] = {name: torch.float32 for name in names if getattr(problem, name) != torch.int8}
    inner = prepare(replace(problem, **singles))
    x_span, y_span = problem.x.span, problem.y.span
    residual_span = problem.residual.span if problem.residual else 0

    def single(tensor: Tensor, span: int) -> Tensor:
        return tensor if tensor.dtype == torch.int8 else tensor.as_strided((span,), (1,)).float()

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        scale, bias, residual, scales = epilogue
        result = y if y.dtype == torch.int8 else y.new_empty(y_span, dtype=torch.float32)
        bias = None if bias is None else bias.float()
        residual = None if residual is None else single(residual, residual_span)
        inner(single(x, x_span), Epilogue(scale, bias, residual, scales), result)
        if result is not y:
            y.as_strided((y_span,), (1,)).copy_(result)

    return step
