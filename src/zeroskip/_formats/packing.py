"""Finds the format that suits a weight, and stores the weight in it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.bitmask import BitmaskWeight
from zeroskip._formats.dense import DenseWeight
from zeroskip._formats.patterns import Pattern, as_matrix, check_weight, parse_pattern
from zeroskip._formats.structure import Structure, StructureSearch
from zeroskip._formats.two_four import SharedTwoFourWeight, TwoFourWeight, detect_two_four, pack_two_four
from zeroskip._formats.vector import VectorWeight

Form = Literal["sparse", "dense", "widened"]
"""Packed by its own pattern, not packed at all, or as vectors that keep every column that any row uses."""

FORMATS: dict[str, type[StoredWeight]] = {
    kind.format: kind
    for kind in (BitmaskWeight, DenseWeight, SharedTwoFourWeight, TwoFourWeight, VectorWeight)
}


def store(weight: Tensor, pattern: str | None = None) -> StoredWeight:
    """`pack`, without the tensor around the result."""
    check_weight(weight)
    wanted = None if pattern is None else parse_pattern(pattern)
    with torch.inference_mode(False), torch.no_grad():
        matrix, shape = as_matrix(weight.detach()), tuple(weight.shape)
        return _pack_detected(matrix, shape) if wanted is None else _pack_as(matrix, shape, wanted)


def in_form(weight: Tensor, form: Form) -> StoredWeight:
    if form == "widened":
        return store(weight, f"vector:{next((length for length in (16, 32) if len(weight) <= length), 64)}")
    return store(weight, "dense" if form == "dense" else None)


def _pack_as(matrix: Tensor, shape: tuple[int, ...], pattern: Pattern) -> StoredWeight:
    if pattern.kind == "dense":
        return DenseWeight.from_matrix(matrix, shape)
    if pattern.kind in ("2:4", "V:2:M"):
        return pack_two_four(matrix, shape, pattern)
    if pattern.kind in ("vector", "shuffled", "block"):
        found = StructureSearch(matrix != 0).for_pattern(pattern)
        return VectorWeight.from_matrix(matrix, shape, pattern, found.grouping)
    return BitmaskWeight.from_matrix(matrix, shape)


def _pack_detected(matrix: Tensor, shape: tuple[int, ...]) -> StoredWeight:
    mask = matrix != 0
    zeros = mask.numel() - int(mask.count_nonzero())
    # Too few zeros to pay for one bit a weight.
    if zeros * 16 <= mask.numel():
        return DenseWeight.from_matrix(matrix, shape)
    found, two_four = StructureSearch(mask).detect(), detect_two_four(mask, shape)
    if two_four and not (found and _is_faster(found, two_four, mask.numel())):
        return pack_two_four(matrix, shape, two_four)
    if found:
        return VectorWeight.from_matrix(matrix, shape, found.pattern, found.grouping)
    return BitmaskWeight.from_matrix(matrix, shape)


def _is_faster(vectors: Structure, two_four: Pattern, size: int) -> bool:
    """Compares rough shares of the dense time on a large layer. A gather costs less for longer vectors."""
    vector_share = vectors.stored / size * (0.7 + 80 / vectors.pattern.rows)
    return vector_share < (0.73 if two_four.span == 4 else 2 / two_four.span * (0.9 + 140 / two_four.rows))


def from_parts(
    format_name: str, shape: Sequence[int], pattern: str, parts: Mapping[str, Tensor]
) -> StoredWeight:
    """Rebuilds a weight from tensors that came from outside, and checks every index."""
    if format_name not in FORMATS:
        raise ZeroskipError(f"the packed format {format_name!r} is unknown to this version of zeroskip")
    kind = FORMATS[format_name]
    if set(parts) != set(kind.part_names):
        raise ZeroskipError(f"a {format_name} weight needs {sorted(kind.part_names)}, not {sorted(parts)}")
    if len(shape) not in (2, 4) or not all(type(size) is int and 0 < size < 2**31 for size in shape):
        raise ZeroskipError(f"{list(shape)} is not the shape of a weight")
    if not parts["values"].is_floating_point():
        raise ZeroskipError(f"'values' is {parts['values'].dtype} and should be floating point")
    # Kernels read 16 bytes at a time, and a tensor mapped from a file can start anywhere.
    aligned = {
        name: part.clone() if part.data_ptr() % 16 else part
        for name, part in ((name, part.contiguous()) for name, part in parts.items())
    }
    weight = kind(shape, parse_pattern(pattern), aligned)
    weight.validate()
    return weight
