"""Follows a layer with pool.h. PyTorch's own max pool takes longer than a sparse convolution."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.int8 import library as int8_library
from zeroskip._kernels.layout import Layout, Strided
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Epilogue, Problem, Step
from zeroskip._kernels.staging import buffer

_SPARE = 64
"""The pool over bytes reads whole vectors."""


def without_pool(problem: Problem) -> Problem:
    if problem.pool is None:
        return problem
    layout = "channels_last" if problem.output_dtype == torch.int8 else _layout(problem)
    return replace(problem, y=buffer(problem.unpooled_shape, layout), pool=None)


def _layout(problem: Problem) -> Layout:
    layouts: tuple[Layout, ...] = get_args(Layout)
    return next(each for each in layouts if buffer(problem.y.shape, each).strides == problem.y.strides)


def prepare_pooled(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    inner, dtype = without_pool(problem), problem.output_dtype
    convolve, span = prepare(inner), inner.y.span + _SPARE
    pool = (_byte_pool if dtype == torch.int8 else _float_pool)(problem, inner.y)

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        staged = torch.empty(span, dtype=dtype, device=problem.device)
        convolve(x, epilogue, staged)
        pool(staged, NO_EPILOGUE, y)

    return step


def _float_pool(problem: Problem, staged: Strided) -> Step:
    assert problem.pool is not None
    batch, channels, height, width = staged.shape
    depth = {"standard": 1, "channels_last": channels, "feature_major": batch}[_layout(problem)]
    return library.native_step(
        "run_pool",
        library.Pool,
        planes=batch * channels // depth,
        height=height,
        width=width,
        depth=depth,
        pooled_height=problem.y.shape[2],
        pooled_width=problem.y.shape[3],
        grain=math.ceil(library.LEAST_WORK / (width * depth)),
        **problem.pool._asdict(),
    )


def _byte_pool(problem: Problem, staged: Strided) -> Step:
    assert problem.pool is not None
    size, stride, padding = ((each, each) for each in problem.pool)
    window = Problem(staged, problem.y, torch.int8, problem.device, size, Convolution(stride, padding))
    grain = math.ceil(8 * library.LEAST_WORK / (staged.shape[1] * staged.shape[3]))
    return int8_library.native_step("run_byte_pool", window, grain=grain)
