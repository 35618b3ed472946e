"""Surrounds a kernel that wants its own layouts with the copies that give it them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._kernels.cuda import CudaStep
from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.epilogue.realign import padded_rows, prepare_realign
from zeroskip._kernels.layout import (
    ALIGNMENT,
    Layout,
    Quad,
    Strided,
    alignment_of,
    round_up,
    row_pitch,
    strides_for,
)
from zeroskip._kernels.problem import NO_EPILOGUE, NO_SCALES, Convolution, Epilogue, Problem, Scales, Step
from zeroskip._kernels.staged_launches import staged_launches
from zeroskip._runtime.memory import tensor_maker

LONGEST_RUN = 16
"""Elements in 16 bytes, where they have eight bits."""


class Staging(NamedTuple):
    """The buffers that a kernel reads and writes in place of the problem's own x and y.

    A buffer may have a larger batch than the problem. Samples do not mix, so its contents do not matter.
    """

    x: Strided | None = None
    y: Strided | None = None

    @property
    def microseconds(self) -> float:
        """Each copy is a launch of 1.3, and moves 9e5 elements a microsecond. From timings on an H200."""
        return sum(1.3 + each.span / 9e5 for each in self if each is not None)


def buffer(shape: Quad, layout: Layout) -> Strided:
    return Strided.of(shape, strides_for(shape, layout, is_linear=False))


def aligned_buffer(shape: Quad) -> Strided:
    """Feature-major, with the batch padded to whole 16-byte runs."""
    return buffer((round_up(shape[0], ALIGNMENT), *shape[1:]), "feature_major")


@lru_cache(maxsize=64)  # Each configuration asks, for each new number of tokens.
def aligned_staging(problem: Problem, *, allow_short_run: bool, longest_run: int = LONGEST_RUN) -> Staging:
    """Stages what is not feature-major in whole, aligned runs: 8 positions, or `longest_run` in eight bits.

    With `allow_short_run`, a row of tokens may end in a shorter run.
    """
    run = longest_run if problem.is_eight_bit else ALIGNMENT
    is_tokens = problem.x.shape[2:] == problem.unpooled_shape[2:] == (1, 1)
    whole_runs = problem.x.shape[0] % run == 0 or (allow_short_run and is_tokens)
    x_fits = whole_runs and _is_in_runs(problem.x, problem.dtype, run)
    y_fits = whole_runs and _writes_rows_of_runs(problem, run)
    batch = (row_pitch if is_tokens else round_up)(problem.x.shape[0], run)
    x, y = (
        buffer((batch, *shape[1:]), "feature_major") for shape in (problem.x.shape, problem.unpooled_shape)
    )
    if whole_runs:  # The kernel keeps the real batch, so that it matches the tensor that is not staged.
        x, y = Strided.of(problem.x.shape, x.strides), Strided.of(problem.unpooled_shape, y.strides)
    return Staging(None if x_fits else x, None if y_fits else y)


def pool_staging(problem: Problem) -> Staging:
    """For a kernel that takes any strides, and only cannot pool."""
    return Staging(y=None if problem.pool is None else buffer(problem.unpooled_shape, "feature_major"))


def token_staging(problem: Problem, longest_run: int = LONGEST_RUN) -> Staging:
    """Stages a y whose channels are not aligned rows of positions. The batch size does not matter."""
    run = longest_run if problem.is_eight_bit else ALIGNMENT
    if _writes_rows_of_runs(problem, run):
        return Staging()
    batch, _, height, width = shape = problem.unpooled_shape
    return Staging(y=Strided.of(shape, (1, row_pitch(height * width * batch, run), width * batch, batch)))


def writes_rows(problem: Problem) -> bool:
    """Whether each channel of y, and of the residual, is a row of adjacent positions."""
    return problem.pool is None and all(each.as_tokens() for each in problem.outputs)


def _writes_rows_of_runs(problem: Problem, run: int) -> bool:
    rows = [each.as_tokens() for each in problem.outputs]
    typed = zip(rows, (problem.output_dtype, problem.residual_dtype), strict=False)
    return problem.pool is None and all(each and _is_in_runs(each, dtype, run) for each, dtype in typed)


def _is_in_runs(place: Strided, dtype: torch.dtype, longest_run: int) -> bool:
    (batch_stride, *others), run = place.strides, min(longest_run, alignment_of(dtype))
    batch_is_adjacent = batch_stride == 1 or place.shape[0] == 1
    return place.aligned and batch_is_adjacent and all(stride % run == 0 for stride in others)


def inner_problem(problem: Problem, staging: Staging) -> Problem:
    """What is left for the kernel. The copy out pools, and takes over a residual with what follows it."""
    inner = replace(problem, x=staging.x or problem.x)
    if staging.y is None:
        return inner
    inner = replace(inner, y=staging.y, residual=None, pool=None, has_rounded_residual=False)
    if problem.residual is None:
        return inner
    return replace(inner, activation=None, output_dtype=problem.float_dtype)


def prepare_staged(problem: Problem, staging: Staging, prepare: Callable[[Problem], Step]) -> Step:
    inner = prepare(own := inner_problem(problem, staging))
    if staging == Staging():
        return inner
    copy_in = staging.x and _copy_in(problem, staging.x)
    copy_out = staging.y and _copy_out(problem, staging.y, own.output_dtype)
    buffers = list(zip(staging, (own.dtype, own.output_dtype), strict=True))
    new_x, new_y = (each and tensor_maker(*each[:2], dtype, problem.device) for each, dtype in buffers)

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        if copy_in and new_x:
            given, x = x, new_x()
            copy_in(given, NO_EPILOGUE, x)
        if copy_out and new_y:
            scale, bias, residual, scales = epilogue
            early = scales if residual is None else Scales(scales.weight, scales.sample)
            late = NO_SCALES if residual is None else Scales(None, None, scales.residual, scales.output)
            inner(x, Epilogue(scale, bias, None, early), staged := new_y())
            copy_out(staged, Epilogue(None, None, residual, late), y)
        else:
            inner(x, epilogue, y)

    if problem.is_eight_bit or not (
        isinstance(copy_in, CudaStep | None)
        and isinstance(inner, CudaStep)
        and isinstance(copy_out, CudaStep | None)
    ):
        return step
    x_bytes, y_bytes = (round_up(each.span * problem.dtype.itemsize, 512) if each else 0 for each in staging)
    return staged_launches(copy_in, inner, copy_out, x_bytes, y_bytes, elsewhere=step)


@lru_cache(maxsize=256)
def _copy_in(problem: Problem, place: Strided) -> Step:
    used = Strided.of(problem.x.shape, place.strides)
    copy = Problem(problem.x, used, problem.dtype, problem.device)
    rows = padded_rows(copy)
    return prepare_realign(rows, problem.device) if rows else prepare_epilogue(copy)


@lru_cache(maxsize=256)
def _copy_out(problem: Problem, place: Strided, dtype: torch.dtype) -> Step:
    copy = replace(
        problem,
        x=Strided.of(problem.unpooled_shape, place.strides),
        dtype=dtype,
        filter=(1, 1),
        convolution=Convolution(),
        has_scale=False,
        bias_dtype=None,
        activation=None if problem.residual is None else problem.activation,
        allow_tf32=False,
        sample_scales=0,
    )
    return prepare_epilogue(copy)
