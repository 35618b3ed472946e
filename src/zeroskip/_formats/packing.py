"""Finds the format that suits a weight, and stores the weight in it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.bitmask import BitmaskWeight
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.dense import DenseWeight
from zeroskip._formats.patterns import VECTOR_LENGTHS, Pattern, as_matrix, check_weight, parse_pattern
from zeroskip._formats.quantized import SCALES, QuantizedWeight, Scheme, name_of, values_matrix
from zeroskip._formats.structure import StructureSearch
from zeroskip._formats.two_four import SharedTwoFourWeight, TwoFourWeight, detect_two_four, pack_two_four
from zeroskip._formats.vector import VectorWeight
from zeroskip._model.rounding import Quantization

Form = Literal["sparse", "dense", "widened"]
"""Packed by its own pattern, not packed at all, or as vectors that keep every column that any row uses."""

FORMATS: dict[str, type[StoredWeight]] = {
    kind.format: kind
    for kind in (BitmaskWeight, DenseWeight, SharedTwoFourWeight, TwoFourWeight, VectorWeight)
}


def store(
    weight: Tensor, pattern: str | None = None, quantization: Quantization | None = None
) -> StoredWeight:
    """`pack`, without the tensor around the result."""
    check_weight(weight)
    wanted = None if pattern is None else parse_pattern(pattern)
    with torch.inference_mode(False), torch.no_grad():
        matrix, shape = as_matrix(weight.detach()), tuple(weight.shape)
        mask = matrix != 0  # Before rounding, whose stray zeros would blur the structure.
        if quantization is not None:
            if not matrix.isfinite().all():
                raise ZeroskipError("the weight holds NaN or infinity, which eight bits cannot.")
            values = quantization.values_of(weight.detach())
            matrix = as_matrix(values.view(torch.int8))
        stored = _pack_as(matrix, mask, shape, wanted) if wanted else _pack_detected(matrix, mask, shape)
        if quantization is None:
            return stored
        parts = stored.parts | {name: getattr(quantization, name).clone() for name in SCALES}
        parts["values"] = parts["values"].view(values.dtype)
        scheme = Scheme(quantization.precision, quantization.is_static, name_of(weight.dtype))
        return QuantizedWeight(type(stored), shape, stored.pattern, parts, scheme)


def in_form(weight: Tensor, form: Form, quantization: Quantization | None = None) -> StoredWeight:
    if form == "widened":
        lengths = (16, 32) if quantization is None else ()  # Kernels for eight bits start at 64.
        return store(weight, f"vector:{next((v for v in lengths if len(weight) <= v), 64)}", quantization)
    stored = store(weight, "dense" if form == "dense" else None, quantization)
    if isinstance(stored, QuantizedWeight) and stored.pattern.kind == "shuffled":
        stored.scheme = stored.scheme._replace(is_full=torch.equal(stored.stored_places(), weight != 0))
    return stored


def in_other_form(stored: StoredWeight, form: Form) -> StoredWeight:
    if not isinstance(stored, QuantizedWeight):
        return in_form(stored.to_dense(), form)
    if form == "dense":  # The same bytes, with no detour through float32.
        parts = {name: stored.parts[name] for name in SCALES}
        parts["values"] = values_matrix(stored.rounded).contiguous()
        scheme = stored.scheme._replace(is_full=False)
        return QuantizedWeight(DenseWeight, stored.shape, Pattern("dense"), parts, scheme)
    return in_form(stored.to(torch.float32).to_dense(), form, stored.quantization).to(stored.dtype)


def _pack_as(matrix: Tensor, mask: Tensor, shape: tuple[int, ...], pattern: Pattern) -> StoredWeight:
    if pattern.kind == "dense":
        return DenseWeight.from_matrix(matrix, shape)
    if pattern.kind in ("2:4", "V:2:M"):
        return pack_two_four(matrix, shape, pattern)
    if pattern.kind in ("vector", "shuffled", "block"):
        found = StructureSearch(mask).for_pattern(pattern)
        return VectorWeight.from_matrix(matrix, shape, pattern, found.grouping)
    return BitmaskWeight.from_matrix(matrix, shape)


def has_zeros_to_pack(sparsity: float, itemsize: int) -> bool:
    """Whether they pay for one bit a weight."""
    return sparsity * 8 * min(itemsize, 2) > 1


def _pack_detected(matrix: Tensor, mask: Tensor, shape: tuple[int, ...]) -> StoredWeight:
    nonzeros, size = count_nonzero(mask), mask.numel()
    if not has_zeros_to_pack(1 - nonzeros / size, matrix.itemsize):
        return DenseWeight.from_matrix(matrix, shape)
    two_four = detect_two_four(mask, shape)
    # The search takes most of the time, so it leaves out the vectors that could not win.
    lengths = [each for each in VECTOR_LENGTHS if not two_four or _is_faster(each, nonzeros / size, two_four)]
    found = StructureSearch(mask).detect(lengths)
    if two_four and not (found and _is_faster(found.pattern.rows, found.stored / size, two_four)):
        return pack_two_four(matrix, shape, two_four)
    if found:
        return VectorWeight.from_matrix(matrix, shape, found.pattern, found.grouping)
    return BitmaskWeight.from_matrix(matrix, shape)


def _is_faster(length: int, density: float, two_four: Pattern) -> bool:
    """Compares rough shares of the dense time on a large layer. A gather costs less for longer vectors."""
    vector_share = density * (0.7 + 80 / length)
    return vector_share < (0.73 if two_four.span == 4 else 2 / two_four.span * (0.9 + 140 / two_four.rows))


def part_names(format_name: str, scheme: Scheme | None) -> tuple[str, ...]:
    return FORMATS[format_name].part_names + (SCALES if scheme else ())


def assembled(
    format_name: str, shape: Sequence[int], pattern: str, parts: Mapping[str, Tensor], scheme: Scheme | None
) -> StoredWeight:
    """From parts that can be trusted."""
    kind, own = FORMATS[format_name], (shape, parse_pattern(pattern), parts)
    return kind(*own) if scheme is None else QuantizedWeight(kind, *own, scheme)


def from_parts(
    format_name: str,
    shape: Sequence[int],
    pattern: str,
    parts: Mapping[str, Tensor],
    scheme: Scheme | None = None,
) -> StoredWeight:
    """Rebuilds a weight from tensors that came from outside, and checks every index."""
    if format_name not in FORMATS:
        raise ZeroskipError(f"the packed format {format_name!r} is unknown to this version of zeroskip")
    if set(parts) != set(names := part_names(format_name, scheme)):
        raise ZeroskipError(f"a {format_name} weight needs {sorted(names)}, not {sorted(parts)}")
    if len(shape) not in (2, 4) or not all(type(size) is int and 0 < size < 2**31 for size in shape):
        raise ZeroskipError(f"{list(shape)} is not the shape of a weight")
    if scheme is None and not parts["values"].is_floating_point():
        raise ZeroskipError(f"'values' is {parts['values'].dtype} and should be floating point")
    # Kernels read 16 bytes at a time, and a tensor mapped from a file can start anywhere.
    aligned = {
        name: part.clone() if part.data_ptr() % 16 else part
        for name, part in ((name, part.contiguous()) for name, part in parts.items())
    }
    weight = assembled(format_name, shape, pattern, aligned, scheme)
    weight.validate()
    return weight
