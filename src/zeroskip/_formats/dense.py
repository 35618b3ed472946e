"""A weight with nothing left out."""

from typing import Self

from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.patterns import Pattern


class DenseWeight(StoredWeight):
    """`values` is the [rows, columns] matrix, which for a conv is the channels-last weight."""

    format = "dense"
    part_names = ("values",)

    @classmethod
    def from_matrix(cls, matrix: Tensor, shape: tuple[int, ...]) -> Self:
        return cls(shape, Pattern("dense"), {"values": matrix.contiguous().clone()})

    def to_dense(self) -> Tensor:
        return super().to_dense().clone()  # The caller may change it.

    def to_matrix(self) -> Tensor:
        return self.parts["values"]

    def validate(self) -> None:
        if self.pattern.kind != "dense":
            raise ZeroskipError(f"a dense weight cannot have the pattern {self.pattern}")
        self.require("values", self.dtype, self.matrix_shape)
