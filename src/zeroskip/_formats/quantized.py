"""A weight in eight bits: any other format with values of one byte, and their scales."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.patterns import Pattern, as_matrix
from zeroskip._model.rounding import FP8, Precision, Quantization, dtype_of, rounding_key

SCALES = ("scales", "input_scales")


class Scheme(NamedTuple):
    """All of a weight's quantization but its tensors."""

    precision: Precision
    is_static: bool
    dtype: str
    """The name of the floating-point dtype that the weight stands for."""
    is_full: bool = False
    """Whether its shuffled vectors held no zero before rounding. `to_dense` then leaves none in them, since
    their rows are found again by their equal zeros."""


class QuantizedWeight(StoredWeight):
    """The parts of `rounded`, and

    scales        float32 [rows]
    input_scales  float32 [channels of the input, of all groups]

    _model/rounding.py gives their meaning. Kernels get `rounded`, and the scales in their epilogue.
    """

    def __init__(
        self,
        kind: type[StoredWeight],
        shape: Sequence[int],
        pattern: Pattern,
        parts: Mapping[str, Tensor],
        scheme: Scheme,
        saves_memory: bool = False,
    ) -> None:
        super().__init__(shape, pattern, parts, saves_memory)
        self.kind, self.scheme = kind, scheme
        vars(self).update(format=kind.format, part_names=(*kind.part_names, *SCALES))

    @property
    def rounded(self) -> StoredWeight:
        """Its dtype is int8 or float8_e4m3fn."""
        self._rounded.saves_memory = self.saves_memory
        return self._rounded

    @cached_property
    def _rounded(self) -> StoredWeight:
        rounded = self.kind(
            self.shape, self.pattern, {name: self.parts[name] for name in self.kind.part_names}
        )
        rounded.plans = self.plans  # Tuning it outdates these.
        return rounded

    @property
    def quantization(self) -> Quantization:
        precision, is_static, *_ = self.scheme
        return Quantization(precision, self.parts["scales"], self.parts["input_scales"], is_static)

    @property
    def rounds_input(self) -> bool:
        return self.scheme.precision != "int8-weights"

    @cached_property
    def input_key(self) -> str:
        return rounding_key(self.rounded.dtype, self.parts["input_scales"], self.scheme.is_static)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.scheme.dtype)

    @property
    def sparsity(self) -> float:
        return as_bytes(self.rounded).sparsity

    def with_parts(self, parts: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Self:
        scheme = self.scheme._replace(dtype=name_of(dtype or self.dtype))
        return type(self)(self.kind, self.shape, self.pattern, parts, scheme, self.saves_memory)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A cast changes only the dtype that it stands for."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        copies = kwargs.get("copy", False)
        if (like.dtype, like.device) == (self.dtype, self.device) and not copies:
            return self
        with torch.inference_mode(False):
            parts = {name: part.to(like.device, copy=copies) for name, part in self.parts.items()}
        moved = self.with_parts(parts, like.dtype)
        if "input_key" in vars(self):  # Working it out waits for the device.
            moved.input_key = self.input_key
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            self.kind,
            tuple(self.shape),
            self.pattern,
            self.parts,
            self.scheme,
            self.saves_memory,
        )

    def to_matrix(self) -> Tensor:
        steps = self.quantization.steps(self.shape).expand(self.shape)
        return (values_matrix(self.rounded).float() * as_matrix(steps)).to(self.dtype)

    def to_dense(self) -> Tensor:
        dense = super().to_dense()
        if not self.scheme.is_full:
            return dense
        least = self.quantization.least_weights(self.shape).to(self.dtype)
        return torch.where(self.stored_places() & (dense == 0), least, dense)

    def stored_places(self) -> Tensor:
        ones = as_bytes(self.rounded)
        ones.parts["values"] = torch.ones_like(ones.parts["values"])
        return ones.to_dense() != 0

    def _storages(self) -> dict[int, int]:
        return super()._storages() | self.rounded._storages()

    def validate(self) -> None:
        values, (rows, channels, *taps) = self.parts["values"], self.shape
        if values.dtype != dtype_of(self.scheme.precision):
            raise ZeroskipError(f"'values' is {values.dtype}, and the precision is {self.scheme.precision}")
        as_bytes(self.rounded).validate()
        groups = max(1, self.parts["input_scales"].numel() // channels) if taps else 1
        if rows % groups:
            raise ZeroskipError(f"'input_scales' makes {groups} groups of the {rows} rows")
        for name, size in zip(SCALES, (rows, groups * channels), strict=True):
            scales = self.require(name, torch.float32, (size,))
            if not (scales.isfinite() & (scales > 0)).all():
                raise ZeroskipError(f"'{name}' holds a number that is not positive and finite")
        if values.dtype == torch.int8 and (values == -128).any():
            raise ZeroskipError("'values' holds -128, and a weight's range is from -127 to 127")
        if values.dtype == FP8 and (values.view(torch.uint8) & 0x7F == 0x7F).any():
            raise ZeroskipError("'values' holds NaN")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(weight: StoredWeight) -> StoredWeight:
    """A weight in eight bits with its values seen as int8, since PyTorch has few ops for fp8."""
    twin = copy.copy(weight)
    twin.parts["values"] = weight.parts["values"].view(torch.int8)
    return twin


def values_matrix(weight: StoredWeight) -> Tensor:
    """`to_matrix` of a weight in eight bits."""
    return as_bytes(weight).to_matrix().view(weight.dtype)
