"""Launcher of realign.cu, which copies a feature-major tensor into a buffer of aligned rows."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from zeroskip._kernels.cuda import HALF_DTYPES, Grid, cuda_step, divisor_bytes, has_cuda_kernels, variant_for
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.arguments import Long

REALIGN = variant_for(Path(__file__).with_name("realign.cu"), torch.float16, None)
"""It moves bfloat16 just as well."""

_THREADS, _BLOCK_RUNS = 128, 512
_LARGEST_SPAN = 2**30


class Rows(NamedTuple):
    """Element i of a row's copy c is its element `i + first_shift + c * shift_step`, or zero outside it."""

    height: int
    length: int
    x_pitch: int
    y_pitch: int
    """Whole runs, all of which are written."""
    y_span: int
    """Nothing is written from here on."""
    copies: int = 1
    copy_pitch: int = 0
    first_shift: int = 0
    shift_step: int = 0


def padded_rows(copy: Problem) -> Rows | None:
    """A copy into a feature-major buffer as rows of tokens or of samples, if x is feature-major too."""
    x, y = copy.x, copy.y
    x_pitch, y_pitch, length = x.stride_along((1, 2, 3)), y.stride_along((1, 2, 3)), x.shape[0]
    is_suited = copy.dtype in HALF_DTYPES and has_cuda_kernels(copy) and y.span < _LARGEST_SPAN
    if not (
        is_suited and x.strides[0] == y.strides[0] == 1 and x_pitch and y_pitch and y_pitch % ALIGNMENT == 0
    ):
        return None
    return Rows(math.prod(x.shape[1:]), length, x_pitch, y_pitch, y.span)


def prepare_realign(rows: Rows, device: torch.device) -> Step:
    runs = rows.y_pitch // ALIGNMENT
    grid = Grid(math.ceil(rows.height * rows.copies * runs / _BLOCK_RUNS), _THREADS)
    longs = map(Long, (rows.x_pitch, rows.y_pitch, rows.copy_pitch, rows.y_span))
    sizes = rows.height, rows.length, rows.first_shift, rows.shift_step
    return cuda_step(REALIGN, device, grid, *longs, *sizes, divisor_bytes(runs, rows.copies))
