"""Vector-wise weights: groups of V rows that keep the same columns (Shfl-BW's format)."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.grouping import kept_columns, rows_by_group
from zeroskip._formats.patterns import Pattern


class VectorWeight(StoredWeight):
    """
    rows     int32 [groups, V]   the output row of each slot, or -1 for padding
    starts   int32 [groups + 1]  each group's range of vectors
    columns  int32 [vectors]     ascending inside a group
    values   [vectors, V]        the V weights of one kept column
    """

    format = "vector"
    part_names = ("rows", "starts", "columns", "values")

    @classmethod
    def from_matrix(cls, matrix: Tensor, shape: tuple[int, ...], pattern: Pattern, rows: Tensor) -> Self:
        kept = kept_columns(matrix != 0, rows)
        # Longest first, so that the kernels finish on short groups.
        lengths, order = kept.sum(1).sort(descending=True, stable=True)
        rows, kept = rows[order], kept[order]
        group, columns = kept.nonzero(as_tuple=True)
        parts = {
            "rows": rows.int(),
            "starts": F.pad(lengths.cumsum(0), (1, 0)).int(),
            "columns": columns.int(),
            "values": rows_by_group(matrix, rows)[group, :, columns].contiguous(),
        }
        return cls(shape, pattern, parts)

    @property
    def length(self) -> int:
        """V."""
        return self.pattern.rows

    def group_of_each_vector(self) -> Tensor:
        ends = self.parts["starts"][1:].long()
        groups_ending = ends.new_zeros(len(self.parts["columns"]) + 1).scatter_add(
            0, ends, torch.ones_like(ends)
        )
        return groups_ending.cumsum(0)[:-1]

    def to_matrix(self) -> Tensor:
        rows, columns, values = self.parts["rows"], self.parts["columns"], self.parts["values"]
        height, width = self.matrix_shape
        matrix = values.new_zeros(height + 1, width)  # Padding slots land in the spare last row.
        matrix[rows[self.group_of_each_vector()].long(), columns[:, None].long()] = values
        return matrix[:height]

    def validate(self) -> None:
        if self.pattern.kind not in ("vector", "shuffled", "block"):
            raise ZeroskipError(f"a vector weight cannot have the pattern {self.pattern}")
        height, width = self.matrix_shape
        groups, vectors = self.parts["rows"].numel() // self.length, self.parts["columns"].numel()
        rows = self.require("rows", torch.int32, (groups, self.length))
        starts = self.require("starts", torch.int32, (groups + 1,)).long()
        columns = self.require("columns", torch.int32, (vectors,))
        self.require("values", self.dtype, (vectors, self.length))
        listed = rows[rows != -1].sort().values
        if len(listed) != height or (listed != torch.arange(height, device=self.device)).any():
            raise ZeroskipError(f"'rows' does not list each of the {height} rows once")
        if starts[0] != 0 or starts[-1] != vectors or (starts.diff() < 0).any():
            raise ZeroskipError(f"'starts' does not rise from 0 to {vectors}")
        if ((columns < 0) | (columns.long() >= width)).any():
            raise ZeroskipError(f"'columns' holds an index outside 0 to {width - 1}")
        if ((self.group_of_each_vector() * width + columns).diff() <= 0).any():
            raise ZeroskipError("'columns' does not ascend inside each group")
