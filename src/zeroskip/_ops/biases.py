"""The biases of stacked layers as one vector, with no launch where they lie side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK = "zeroskip_biases"
"""The attribute of a bias's storage: the vector that it lies in, and the place of each bias there."""


def lay_side_by_side(biases: Sequence[Tensor | None], heights: Sequence[int]) -> None:
    """Moves their values. Each keeps a storage of its own, so that it saves and copies as any tensor does."""
    block = concatenated(biases, heights)
    for bias, piece in zip(biases, block.split(list(heights)), strict=True):
        if bias is not None:
            start = piece.storage_offset() * piece.itemsize
            bias.data = block.new_empty(0).set_(block.untyped_storage()[start : start + piece.nbytes])
    setattr(_first(biases).untyped_storage(), _BLOCK, (block, _places(biases)))


def stacked_bias(biases: Sequence[Tensor | None], heights: Sequence[int]) -> Tensor:
    """With zeros for a layer that has none. It shows every edit of a bias up to now."""
    first = _first(biases)
    block, places = getattr(first.untyped_storage(), _BLOCK, (first, None))
    is_in_block = places == _places(biases) and block.shape[0] == sum(heights)
    return block if is_in_block else concatenated(biases, heights)


def _first(biases: Sequence[Tensor | None]) -> Tensor:
    return next(bias for bias in biases if bias is not None)


def _places(biases: Sequence[Tensor | None]) -> list[object]:
    return [bias is not None and (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype) for bias in biases]


def concatenated(biases: Sequence[Tensor | None], heights: Sequence[int]) -> Tensor:
    pairs = zip(biases, heights, strict=True)
    return torch.cat([_first(biases).new_zeros(height) if bias is None else bias for bias, height in pairs])
