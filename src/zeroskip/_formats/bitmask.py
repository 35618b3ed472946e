"""Unstructured weights: one bit for each place, and the nonzero values in order."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.patterns import Pattern


class BitmaskWeight(StoredWeight):
    """
    bitmask  uint8 [rows, ceil(columns / 8)], lowest bit first, each row padded with clear bits
    values   [set bits], row after row
    """

    format = "bitmask"
    part_names = ("bitmask", "values")

    @classmethod
    def from_matrix(cls, matrix: Tensor, shape: tuple[int, ...]) -> Self:
        kept = matrix != 0
        bits = F.pad(kept, (0, -kept.shape[1] % 8)).unflatten(1, (-1, 8)).to(torch.uint8)
        bitmask = (bits * _bit_values(matrix.device)).sum(-1, dtype=torch.uint8)
        return cls(shape, Pattern("unstructured"), {"bitmask": bitmask, "values": matrix[kept]})

    def bits(self) -> Tensor:
        return (self.parts["bitmask"][..., None] & _bit_values(self.device)).flatten(1).bool()

    def to_matrix(self) -> Tensor:
        values = self.parts["values"]
        kept = self.bits()[:, : self.matrix_shape[1]]
        return values.new_zeros(kept.shape).masked_scatter_(kept, values)

    def validate(self) -> None:
        if self.pattern.kind != "unstructured":
            raise ZeroskipError(f"a bitmask weight cannot have the pattern {self.pattern}")
        rows, columns = self.matrix_shape
        self.require("bitmask", torch.uint8, (rows, -(-columns // 8)))
        bits = self.bits()
        if bits[:, columns:].any():
            raise ZeroskipError("'bitmask' has bits set past the last column")
        self.require("values", self.dtype, (int(bits.count_nonzero()),))


def _bit_values(device: torch.device) -> Tensor:
    """With these in place of shifts, unpacking exports to ONNX."""
    return (2 ** torch.arange(8, device=device)).byte()
