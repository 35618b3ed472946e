"""Puts the rows of several packed matrices under one another, without unpacking them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from zeroskip._formats.base import PackedWeight
from zeroskip._formats.two_four import TwoFourWeight
from zeroskip._formats.vector import VectorWeight

# Every weight's values then start at a multiple of 128 bytes in the stack.
_ROW_MULTIPLE = 8


def can_stack(weights: Sequence[PackedWeight]) -> bool:
    kinds = {
        (type(each), each._pattern.rows, each._pattern.span, each.shape[1:], each.dtype, each.device)
        for each in weights
    }
    first = weights[0]
    if len(kinds) > 1 or len(first.shape) != 2:
        return False
    if isinstance(first, VectorWeight):
        return first._length >= _ROW_MULTIPLE
    rows = max(_ROW_MULTIPLE, first._pattern.rows)
    return isinstance(first, TwoFourWeight) and all(each.shape[0] % rows == 0 for each in weights)


def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
    first = weights[0]
    heights = [each.shape[0] for each in weights]
    parts = {name: [each._parts[name] for each in weights] for name in first._part_names}
    if isinstance(first, VectorWeight):
        parts["rows"] = [
            torch.where(rows < 0, rows, rows + above)
            for rows, above in zip(parts["rows"], _offsets(heights), strict=True)
        ]
        earlier = _offsets([len(columns) for columns in parts["columns"]])
        ends = [starts[1:] + count for starts, count in zip(parts["starts"], earlier, strict=True)]
        parts["starts"] = [parts["starts"][0][:1], *ends]
    stacked = {name: torch.cat(pieces, 1 if name == "codes" else 0) for name, pieces in parts.items()}
    pattern = next((each._pattern for each in weights if each._pattern.kind == "shuffled"), first._pattern)
    return type(first)((sum(heights), first.shape[1]), pattern, stacked)


def stack_in_place(weights: Sequence[PackedWeight]) -> PackedWeight:
    """The weights' values become views of the stack's, so only the indices are held twice.

    The first call for these weights must come before any CUDA graph has captured one of them.
    """

    def build() -> PackedWeight:
        stacked = stack(weights)
        pieces: Sequence[Tensor] = stacked._parts["values"].split([len(w._parts["values"]) for w in weights])
        for weight, values in zip(weights, pieces, strict=True):
            weight._parts["values"] = values
            weight._plans.clear()
        return stacked

    return weights[0]._derive(("stack", *(each._handle for each in weights[1:])), build)


def _offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]
