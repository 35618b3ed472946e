"""Follows a layer with pool.h. PyTorch's own max pool takes longer than a sparse convolution."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from zeroskip._kernels.cpu import library
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import NO_EPILOGUE, Epilogue, Problem, Step
from zeroskip._kernels.staging import buffer


def without_pool(problem: Problem) -> Problem:
    if problem.pool is None:
        return problem
    return replace(problem, y=buffer(problem.unpooled_shape, _layout(problem)), pool=None)


def _layout(problem: Problem) -> Layout:
    layouts: tuple[Layout, ...] = get_args(Layout)
    return next(each for each in layouts if buffer(problem.y.shape, each).strides == problem.y.strides)


def prepare_pooled(problem: Problem, prepare: Callable[[Problem], Step]) -> Step:
    assert problem.pool is not None
    inner = without_pool(problem)
    batch, channels, height, width = inner.y.shape
    depth = {"standard": 1, "channels_last": channels, "feature_major": batch}[_layout(problem)]
    convolve, span = prepare(inner), inner.y.span
    pool = library.native_step(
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

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        staged = torch.empty(span, dtype=torch.float32, device=problem.device)
        convolve(x, epilogue, staged)
        pool(staged, NO_EPILOGUE, y)

    return step
