"""The memory layouts of activations, and a tensor's place in memory without the tensor."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["standard", "channels_last", "feature_major"]

ALIGNMENT = 8
"""Elements in the 16 bytes that half-precision kernels move at a time."""

_CACHE_LINE = 128

Quad = tuple[int, int, int, int]


class Strided(NamedTuple):
    """A tensor seen as (batch, channels, height, width). A linear layer's tokens are its batch."""

    shape: Quad
    strides: Quad
    """In elements, and 0 along an axis of size one."""
    aligned: bool = True
    """Whether it starts at a multiple of 16 bytes."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], aligned: bool = True) -> "Strided":
        batch, channels, height, width = shape
        b, c, h, w = (stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return cls((batch, channels, height, width), (b, c, h, w), aligned)

    @property
    def positions(self) -> int:
        batch, _, height, width = self.shape
        return batch * height * width

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def stride_along(self, axes: Sequence[int]) -> int | None:
        return merged_stride([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def is_in_runs(self, axis: int, run: int) -> bool:
        """Whether elements are adjacent along the axis, and every row of them starts on an aligned run."""
        others = (stride for other, stride in enumerate(self.strides) if other != axis)
        return self.aligned and self.strides[axis] == 1 and not any(stride % run for stride in others)

    def as_tokens(self) -> "Strided | None":
        """The same memory with every position a token, if they run (height, width, batch) in a row."""
        if self.stride_along((2, 3, 0)) != 1:
            return None
        return Strided.of((self.positions, self.shape[1], 1, 1), (1, self.strides[1], 0, 0), self.aligned)

    def in_one_row(self, axes: Sequence[int]) -> "Strided | None":
        """The same memory with these axes, slowest first, as the width."""
        stride, length = self.stride_along(axes), math.prod(self.shape[axis] for axis in axes)
        shape = (1 if 0 in axes else self.shape[0], self.shape[1], 1, length)
        return None if stride is None else Strided.of(shape, (*self.strides[:2], 0, stride), self.aligned)

    def view(self, tensor: Tensor) -> Tensor:
        """`tensor`, which this describes, as four-dimensional."""
        return tensor.as_strided(self.shape, self.strides)


def merged_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these axes flattened into one, or None if they cannot be without a copy."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    for i in range(1, len(axes)):
        if axes[i - 1][1] != axes[i][0] * axes[i][1]:
            return None
    return axes[-1][1] if axes else 1


def layout_of(x: Tensor, *, is_linear: bool) -> Layout:
    """Ties go to standard, then channels-last. Strides of no layout count as standard."""
    if x.is_contiguous():
        return "standard"
    if is_linear:
        tokens = math.prod(x.shape[:-1])
        tokens_run_fastest = tokens > 1 and merged_stride(x.shape[:-1], x.stride()[:-1]) == 1
        return "feature_major" if tokens_run_fastest and x.stride(-1) >= tokens else "standard"
    if x.is_contiguous(memory_format=torch.channels_last):
        return "channels_last"
    return "feature_major" if x.permute(1, 2, 3, 0).is_contiguous() else "standard"


def strides_for(
    shape: Sequence[int], layout: Layout, *, is_linear: bool, alignment: int = ALIGNMENT
) -> tuple[int, ...]:
    """The strides of a new tensor. Feature-major rows of tokens are padded to `alignment` elements."""
    if layout == "standard":
        return _contiguous_strides(shape)
    if is_linear:
        tokens = math.prod(shape[:-1])
        return (
            *_contiguous_strides(shape[:-1]),
            row_pitch(tokens, alignment) if tokens > ALIGNMENT else tokens,
        )
    batch, channels, height, width = shape
    if layout == "channels_last":
        return height * width * channels, 1, width * channels, channels
    return 1, height * width * batch, width * batch, batch


def row_pitch(positions: int, alignment: int) -> int:
    """Long rows start on cache lines, or each gather from them would touch one line more.

    Shorter ones start on sectors of 32 bytes, which a gather would otherwise split.
    """
    if positions > 4 * _CACHE_LINE:
        return round_up(positions, _CACHE_LINE * alignment // 16)
    return round_up(positions, 2 * ALIGNMENT if positions > 8 * ALIGNMENT else alignment)


def alignment_of(dtype: torch.dtype) -> int:
    """The elements that a kernel's tensor of this dtype is aligned to."""
    return max(ALIGNMENT, 16 // dtype.itemsize)


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces of `count` that are at most `most`."""
    return math.ceil(count / math.ceil(count / most))


def next_power_of_two(least: int) -> int:
    """The smallest that is no less."""
    return 1 << (least - 1).bit_length()


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
