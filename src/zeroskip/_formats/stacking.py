"""Puts the rows of several packed matrices under one another, without unpacking them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from zeroskip._formats.base import StoredWeight
from zeroskip._formats.two_four import TwoFourWeight
from zeroskip._formats.vector import VectorWeight

# Every weight's values then start at a multiple of 128 bytes in the stack.
_ROW_MULTIPLE = 8


def can_stack(weights: Sequence[StoredWeight]) -> bool:
    kinds = {
        (type(each), each.pattern.rows, each.pattern.span, each.shape[1:], each.dtype, each.device)
        for each in weights
    }
    first = weights[0]
    if len(kinds) > 1 or len(first.shape) != 2:
        return False
    if isinstance(first, VectorWeight):
        return first.length >= _ROW_MULTIPLE
    rows = max(_ROW_MULTIPLE, first.pattern.rows)
    return isinstance(first, TwoFourWeight) and all(each.shape[0] % rows == 0 for each in weights)


def stack(weights: Sequence[StoredWeight]) -> StoredWeight:
    first = weights[0]
    heights = [each.shape[0] for each in weights]
    parts = {name: [each.parts[name] for each in weights] for name in first.part_names}
    if isinstance(first, VectorWeight):
        parts["rows"] = [
            torch.where(rows < 0, rows, rows + above)
            for rows, above in zip(parts["rows"], _offsets(heights), strict=True)
        ]
        earlier = _offsets([len(columns) for columns in parts["columns"]])
        ends = [starts[1:] + count for starts, count in zip(parts["starts"], earlier, strict=True)]
        parts["starts"] = [parts["starts"][0][:1], *ends]
    stacked = {name: torch.cat(pieces, 1 if name == "codes" else 0) for name, pieces in parts.items()}
    pattern = next((each.pattern for each in weights if each.pattern.kind == "shuffled"), first.pattern)
    return type(first)((sum(heights), first.shape[1]), pattern, stacked)


def stack_in_place(weights: Sequence[StoredWeight]) -> StoredWeight:
    """The weights' values become views of the stack's, so only the indices are held twice.

    The first call for these weights must come before any CUDA graph has captured one of them.
    """

    def build() -> StoredWeight:
        stacked = stack(weights)
        pieces: Sequence[Tensor] = stacked.parts["values"].split([len(w.parts["values"]) for w in weights])
        for weight, values in zip(weights, pieces, strict=True):
            weight.parts["values"] = values
            weight.plans.clear()
        return stacked

    return weights[0].derive(("stack", *(each._handle for each in weights[1:])), build)


def _offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]
