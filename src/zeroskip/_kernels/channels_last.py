"""Tensors whose channels lie in aligned 16-byte runs, which some kernels read and write as they are."""

from functools import lru_cache

from zeroskip._kernels.layout import ALIGNMENT, Quad, Strided, alignment_of, round_up
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.staging import Staging


def has_channel_runs(place: Strided, alignment: int = ALIGNMENT) -> bool:
    channels = place.shape[1]
    others = [place.strides[axis] for axis in (0, 2, 3) if place.shape[axis] > 1]
    is_spaced = all(stride >= channels and stride % alignment == 0 for stride in others)
    return place.aligned and is_spaced and (place.strides[1] == 1 or channels == 1)


def matrix_pitch(place: Strided, alignment: int = ALIGNMENT) -> int | None:
    """The stride between positions, if it is a [positions, channels] matrix with channel runs."""
    if not has_channel_runs(place, alignment):
        return None
    if place.positions == 1:
        return round_up(place.shape[1], alignment)
    return place.stride_along((0, 2, 3))


def channels_last_buffer(shape: Quad, alignment: int = ALIGNMENT) -> Strided:
    _, channels, height, width = shape
    pitch = round_up(channels, alignment)
    return Strided.of(shape, (height * width * pitch, 1, width * pitch, pitch))


@lru_cache(maxsize=64)
def channels_last_staging(problem: Problem) -> Staging:
    of_x, of_y, of_residual = map(alignment_of, (problem.dtype, problem.output_dtype, problem.residual_dtype))
    y_fits = problem.pool is None and all(map(matrix_pitch, problem.outputs, (of_y, of_residual)))
    return Staging(
        None if has_channel_runs(problem.x, of_x) else channels_last_buffer(problem.x.shape, of_x),
        None if y_fits else channels_last_buffer(problem.unpooled_shape, of_y),
    )
