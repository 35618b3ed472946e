"""A weight with nothing left out."""

from typing import Self

from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import PackedWeight
from zeroskip._patterns import Pattern


class DenseWeight(PackedWeight):
    """`values` is the [rows, columns] matrix, which for a conv is the channels-last weight."""

    _format = "dense"
    _part_names = ("values",)

    @classmethod
    def _from_matrix(cls, matrix: Tensor, shape: tuple[int, ...]) -> Self:
        return cls(shape, Pattern("dense"), {"values": matrix.contiguous().clone()})

    def to_dense(self) -> Tensor:
        return super().to_dense().clone()  # The caller may change it.

    def _to_matrix(self) -> Tensor:
        return self._parts["values"]

    def _validate(self) -> None:
        if self._pattern.kind != "dense":
            raise ZeroskipError(f"a dense weight cannot have the pattern {self.pattern}")
        self._require("values", self.dtype, self._matrix_shape)
