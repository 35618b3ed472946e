"""Puts the rows of several packed matrices under one another, and takes some out of one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zeroskip._formats.base import StoredWeight
from zeroskip._formats.dense import DenseWeight
from zeroskip._formats.packing import store
from zeroskip._formats.quantized import QuantizedWeight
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
    return isinstance(first, TwoFourWeight | DenseWeight) and all(
        each.shape[0] % rows == 0 for each in weights
    )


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
    values = _rejoined(parts.pop("values"))
    stacked = {name: torch.cat(pieces, 1 if name == "codes" else 0) for name, pieces in parts.items()}
    pattern = next((each.pattern for each in weights if each.pattern.kind == "shuffled"), first.pattern)
    return type(first)((sum(heights), first.shape[1]), pattern, {**stacked, "values": values})


def side_by_side(weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    """The same weights with their values in one block of memory, which a stack of them then shares."""
    values = [each.parts["values"] for each in weights]
    pieces = torch.cat(values).split([len(each) for each in values])
    return [
        type(each)(each.shape, each.pattern, {**each.parts, "values": piece})
        for each, piece in zip(weights, pieces, strict=True)
    ]


def some_rows(weight: StoredWeight, start: int, stop: int) -> StoredWeight:
    """Made once. At 2:4, where a second copy would outweigh the dense weight, it shares the values."""

    def build() -> StoredWeight:
        if isinstance(weight, QuantizedWeight):
            rounding = replace(weight.quantization, scales=weight.parts["scales"][start:stop])
            dense = weight.to(torch.float32).to_dense()[start:stop]
            part = store(dense, None if weight.is_sparse else "dense", rounding).to(weight.dtype)
            part.saves_memory = weight.saves_memory
            return part
        pattern = "2:4" if type(weight) is TwoFourWeight else None if weight.is_sparse else "dense"
        part = store(weight.to_dense()[start:stop], pattern)
        own, whole = part.parts["values"], weight.parts["values"][start:stop]
        if whole.data_ptr() % 128 == weight.parts["values"].data_ptr() % 128 and torch.equal(own, whole):
            part.parts["values"] = whole
        part.saves_memory = weight.saves_memory
        return part

    return weight.derive(("rows", start, stop), build)


def _rejoined(pieces: Sequence[Tensor]) -> Tensor:
    first = pieces[0]
    if all(
        a.data_ptr() + a.nbytes == b.data_ptr() and a.untyped_storage() is b.untyped_storage()
        for a, b in itertools.pairwise(pieces)
    ):
        return first.as_strided((sum(map(len, pieces)), first.shape[1]), (first.shape[1], 1))
    return torch.cat(list(pieces))


def _offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]
