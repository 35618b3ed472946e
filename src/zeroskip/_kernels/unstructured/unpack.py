"""Launcher of unpack.cu, which gives the dense family an unstructured weight in one pass."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import Grid, cuda_step, divisor_bytes, has_cuda_kernels, variant_for
from zeroskip._kernels.problem import NO_EPILOGUE, Problem
from zeroskip._kernels.unstructured.bitmask import MOST_WEIGHTS, SEGMENT, bitmask_fields, segment_count
from zeroskip._runtime import nvrtc
from zeroskip._runtime.memory import tensor_maker

_SOURCE = Path(__file__).with_suffix(".cu")

_THREADS = 256


def can_unpack(problem: Problem, weight: BitmaskWeight) -> bool:
    as_stored = replace(problem, dtype=problem.weight_dtype)
    return 0 < weight.shape.numel() <= MOST_WEIGHTS and has_cuda_kernels(as_stored)


def unpack_variant(dtype: torch.dtype) -> nvrtc.Variant:
    return variant_for(_SOURCE, dtype, None)


def prepare_unpacking(weight: BitmaskWeight) -> Callable[[], Tensor]:
    """Each call gives a new [rows, columns] matrix."""
    (rows, columns), segments = weight.matrix_shape, segment_count(weight)
    new_matrix = tensor_maker((rows, columns), (columns, 1), weight.dtype, weight.device)
    grid = Grid(math.ceil(rows * segments * (SEGMENT // 8) / _THREADS), _THREADS)
    fields = (*bitmask_fields(weight), divisor_bytes(segments))
    step = cuda_step(unpack_variant(weight.dtype), weight.device, grid, *fields)

    def unpack() -> Tensor:
        matrix = new_matrix()
        step(matrix, NO_EPILOGUE, matrix)
        return matrix

    return unpack
