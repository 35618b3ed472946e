"""A sparse matrix on its way out of a file, and the checks that come before anything is built from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, AnyStr

import numpy as np

from zeroskip._errors import ZeroskipError

MOST_ELEMENTS = 2**30
_CHUNK = 2**22

Shape = tuple[int, int]


@dataclass(frozen=True)
class Entries:
    """Zero-based positions and their values, in any order."""

    shape: Shape
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def __post_init__(self) -> None:
        if not self.rows.shape == self.columns.shape == self.values.shape or self.rows.ndim != 1:
            raise ZeroskipError("its indices and values differ in number. The file is damaged.")
        check_indices(self.rows, self.shape[0], "row")
        check_indices(self.columns, self.shape[1], "column")


def checked_shape(sizes: Sequence[int]) -> Shape:
    if len(sizes) != 2 or min(sizes) < 1:
        raise ZeroskipError(f"its shape is {list(sizes)}. A matrix has two sizes, both 1 or more.")
    check_count(math.prod(sizes), f"{sizes[0]} x {sizes[1]} elements")
    return sizes[0], sizes[1]


def check_count(count: int, claim: str) -> None:
    if count > MOST_ELEMENTS:
        raise ZeroskipError(f"its header claims {claim}, and the limit is {MOST_ELEMENTS:,}.")


def check_indices(indices: np.ndarray, size: int, axis: str, first: int = 0) -> None:
    wrong = np.flatnonzero((indices < first) | (indices >= first + size))
    if len(wrong):
        raise ZeroskipError(
            f"entry {wrong[0] + 1} has the {axis} index {int(indices.flat[wrong[0]])}, out of the range "
            f"{first} to {first + size - 1}. The file is damaged, or its indices do not start at {first}."
        )


def expand_pointers(pointers: np.ndarray, size: int, entries: int) -> np.ndarray:
    """The row of each entry, from the size + 1 places where the rows start."""
    spans_entries = pointers.shape == (size + 1,) and pointers[0] == 0 and pointers[-1] == entries
    if not spans_entries or (pointers[1:] < pointers[:-1]).any():
        raise ZeroskipError(
            f"its pointers must be {size + 1} numbers that rise from 0 to {entries}. The file is damaged."
        )
    return np.repeat(np.arange(size), np.diff(pointers))


def read_chunks(file: IO[AnyStr], most: int) -> list[AnyStr]:
    """Up to `most` bytes or characters. Memory follows what the file holds, not what it claims."""
    chunks = []
    while most > 0 and (chunk := file.read(min(most, _CHUNK))):
        chunks.append(chunk)
        most -= len(chunk)
    return chunks
