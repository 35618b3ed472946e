"""Puts the rows of several packed matrices under one another, and takes some out of one."""

import copy
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zeroskip._formats.base import StoredWeight
from zeroskip._formats.bitmask import BitmaskWeight
from zeroskip._formats.packing import assembled, store
from zeroskip._formats.quantized import QuantizedWeight
from zeroskip._formats.two_four import TwoFourWeight
from zeroskip._formats.vector import VectorWeight

# Every weight's values then start at a multiple of 128 bytes in the stack.
_ROW_MULTIPLE = 8
_LARGE_PARTS = frozenset({"values", "codes", "columns", "bitmask"})


def can_stack(weights: Sequence[StoredWeight]) -> bool:
    """Weights in eight bits must also have equal input scales, which only their values tell."""
    first = weights[0]
    if len(set(map(_kind, weights))) > 1 or len(first.shape) != 2:
        return False
    if first.format == VectorWeight.format:
        return first.pattern.rows >= _ROW_MULTIPLE
    reads_runs = first.format == BitmaskWeight.format and first.device.type != "cpu"  # Of 16 bytes.
    if reads_runs and any(part.numel() * part.itemsize % 16 for x in weights for part in x.parts.values()):
        return False
    return all(each.shape[0] % max(_ROW_MULTIPLE, first.pattern.rows) == 0 for each in weights)


def stack(weights: Sequence[StoredWeight]) -> StoredWeight:
    """It shares the memory of weights that lie side by side."""
    first, heights = weights[0], [each.shape[0] for each in weights]
    parts = {name: [each.parts[name] for each in weights] for name in first.part_names}
    if first.format == VectorWeight.format:
        parts["rows"] = [
            torch.where(rows < 0, rows, rows + above)
            for rows, above in zip(parts["rows"], _offsets(heights), strict=True)
        ]
        earlier = _offsets([len(columns) for columns in parts["columns"]])
        ends = [starts[1:] + count for starts, count in zip(parts["starts"], earlier, strict=True)]
        parts["starts"] = [parts["starts"][0][:1], *ends]
    scheme = None
    if isinstance(first, QuantizedWeight):
        del parts["input_scales"][1:]
        scheme = first.scheme._replace(is_full=all(vars(each)["scheme"].is_full for each in weights))
    joined = {name: _joined(pieces, _row_axis(name)) for name, pieces in parts.items()}
    pattern = next((each.pattern for each in weights if each.pattern.kind == "shuffled"), first.pattern)
    stacked = assembled(first.format, (sum(heights), first.shape[1]), str(pattern), joined, scheme)
    stacked.saves_memory = first.saves_memory
    return stacked


def side_by_side(weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    """The same weights as views of one block of memory for each large part, which a stack of them shares."""
    twins = list(map(copy.copy, weights))
    for name in _LARGE_PARTS.intersection(weights[0].part_names):
        pieces, axis = [each.parts[name] for each in weights], _row_axis(name)
        views = _joined(pieces, axis).split([each.shape[axis] for each in pieces], axis)
        for twin, view in zip(twins, views, strict=True):
            twin.parts[name] = view
    return twins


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


def _kind(weight: StoredWeight) -> Hashable:
    scheme = weight.scheme._replace(is_full=False) if isinstance(weight, QuantizedWeight) else None
    pattern = weight.pattern.rows, weight.pattern.span
    return weight.format, scheme, pattern, weight.shape[1:], weight.dtype, weight.device


def _row_axis(part: str) -> int:
    return 1 if part == "codes" else 0


def _joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Their concatenation, as a view where they are all the slices of one tensor."""
    first, sizes = pieces[0], [each.shape[axis] for each in pieces]
    shape = (*first.shape[:axis], sum(sizes), *first.shape[axis + 1 :])
    strides = torch.empty(shape, device="meta").stride()
    if all(
        each.untyped_storage() is first.untyped_storage()
        and (each.storage_offset(), each.stride())
        == (first.storage_offset() + before * strides[axis], strides)
        for each, before in zip(pieces, _offsets(sizes), strict=True)
    ):
        return first.as_strided(shape, strides)
    return torch.cat(list(pieces), axis)


def _offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]
