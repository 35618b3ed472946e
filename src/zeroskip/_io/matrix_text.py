"""Matrix Market's .mtx and the Deep Learning Matrix Collection's .smtx.

NumPy parses the numbers, and not SciPy's reader, which takes `1.5D+02` and `1,5` for 1.5 and 1.
"""

import re
from collections.abc import Sequence
from typing import IO

import numpy as np

from zeroskip._errors import ZeroskipError
from zeroskip._io.matrix_entries import (
    Entries,
    Shape,
    check_count,
    check_indices,
    checked_shape,
    expand_pointers,
    read_chunks,
)

_MOST_HEADER_CHARACTERS = 2**20
_MOST_CHARACTERS_A_NUMBER = 128
_SIZE = re.compile(r"\+?[0-9]{1,30}")
_COMMENT = re.compile(r"%.*")
_REAL_FIELDS = ("real", "double", "integer", "unsigned-integer")
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def read_text(file: IO[str]) -> Entries | np.ndarray:
    text = _Text(file)
    first = text.next_line()
    if first.lower().lstrip("% ").startswith("matrixmarket"):
        return _matrix_market(text, first)
    if sizes := _sizes(first.replace(",", " ").split(), 3):
        if "," not in first:
            raise ZeroskipError(
                "it starts with three sizes. A .smtx file has commas between them, and a .mtx file has a "
                "%%MatrixMarket line above them."
            )
        return _smtx(text, sizes)
    raise ZeroskipError(
        f"it starts with {first[:40]!r}, so it is no .mtx ('%%MatrixMarket matrix ...') or .smtx ('rows, "
        "columns, entries'), nor a .npz or .npy file."
    )


class _Text:
    """A header, read line by line, and then a body of numbers."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._lines_read = 0
        self._allowance = _MOST_HEADER_CHARACTERS

    def next_line(self) -> str:
        """The next one that is not blank."""
        while line := self._file.readline(self._allowance):
            self._lines_read += 1
            self._allowance -= len(line)
            if self._allowance and line.strip():
                return line.strip()
        if not self._allowance:
            raise ZeroskipError(
                f"its header is longer than the limit of {_MOST_HEADER_CHARACTERS:,} characters."
            )
        raise EOFError("it ends before its header does")

    def body(self, numbers: int) -> str:
        most = self._allowance + numbers * _MOST_CHARACTERS_A_NUMBER
        text = "".join(read_chunks(self._file, most))
        if len(text) == most:
            raise ZeroskipError(f"it is far longer than the {numbers:,} numbers that its header promises.")
        # Fortran writes exponents with a D, and DOS ends a file with Ctrl-Z.
        return _COMMENT.sub("", text).rstrip().rstrip("\x1a").replace("D", "e").replace("d", "e")

    def table(self, rows: int, width: int) -> np.ndarray:
        """The body as lines of `width` numbers."""
        lines = self.body(rows * width).split("\n")
        try:
            found = _numbers(lines) if any(map(str.strip, lines)) else np.empty((0, width))
        except ValueError:
            raise self._first_fault(lines, width) from None
        if found.shape[1] != width:
            raise self._first_fault(lines, width)
        _check_length(len(found), rows, "entries")
        return found

    def stream(self, count: int) -> np.ndarray:
        """The body as `count` numbers, however they are spread over lines."""
        body = self.body(count)
        words = body.split()
        _check_length(len(words), count, "numbers")
        try:
            return _numbers(words)[:, 0]
        except ValueError:
            raise self._first_fault(body.split("\n"), None) from None

    def _first_fault(self, lines: list[str], width: int | None) -> ZeroskipError:
        for number, line in enumerate(lines, self._lines_read + 1):
            words = line.split()
            if words and width is not None and len(words) != width:
                return ZeroskipError(
                    f"line {number} has {len(words)} fields and should have {width}, with spaces between "
                    f"them: {line.strip()[:40]!r}. The file is cut short or damaged."
                )
            if bad := next((word for word in words if not _is_number(word)), None):
                return ZeroskipError(f"line {number} holds {bad[:40]!r}. Write numbers as in 12 or -1.5e3.")
        return ZeroskipError("its entries are not plain numbers with spaces between them.")


def _numbers(lines: list[str]) -> np.ndarray:
    return np.loadtxt(lines, comments=None, ndmin=2) if lines else np.empty((0, 1))


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return word.isascii() and "_" not in word


def _check_length(found: int, promised: int, what: str) -> None:
    if found < promised:
        raise EOFError(f"it holds {found:,} of the {promised:,} {what} that its header promises")
    if found > promised:
        raise ZeroskipError(
            f"it holds {found:,} {what}, and its header promises {promised:,}. Correct the header."
        )


def _sizes(words: Sequence[str], count: int) -> list[int] | None:
    return [int(word) for word in words] if len(words) == count and all(map(_SIZE.fullmatch, words)) else None


def _whole(numbers: np.ndarray) -> np.ndarray:
    wrong = ~(np.abs(numbers) < 2**53) | (numbers != np.floor(numbers))
    if wrong.any():
        raise ZeroskipError(f"it has {numbers[wrong][0]:g} for an index. The file is damaged.")
    return numbers.astype(np.int64)


def _smtx(text: _Text, sizes: list[int]) -> Entries:
    shape, count = checked_shape(sizes[:2]), sizes[2]
    check_count(count, f"{count:,} entries")
    pointers, columns = np.split(_whole(text.stream(shape[0] + 1 + count)), [shape[0] + 1])
    return Entries(shape, expand_pointers(pointers, shape[0], count), columns, np.ones(count))


def _matrix_market(text: _Text, banner: str) -> Entries | np.ndarray:
    is_sparse, has_values, sign = _parse_banner(banner)
    while (line := text.next_line()).startswith("%"):
        pass
    sizes = _sizes(_COMMENT.sub("", line).split(), 3 if is_sparse else 2)
    if sizes is None:
        wanted = "rows columns entries" if is_sparse else "rows columns"
        raise ZeroskipError(f"its size line is {line[:40]!r} and should be '{wanted}'.")
    shape = checked_shape(sizes[:2])
    if sign and shape[0] != shape[1]:
        raise ZeroskipError(f"its banner says symmetric, but it is {shape[0]} x {shape[1]}. Write 'general'.")
    if is_sparse:
        return _mirrored(_coordinates(text, shape, sizes[2], has_values), sign)
    if not sign:
        return text.stream(shape[0] * shape[1]).reshape(shape, order="F")
    values = text.stream(shape[0] * (shape[0] + sign) // 2)
    columns, rows = np.triu_indices(shape[0], 0 if sign > 0 else 1)
    return _mirrored(Entries(shape, rows, columns, values), sign)


def _parse_banner(banner: str) -> tuple[bool, bool, int]:
    """Whether entries have positions, whether they have values, and the sign of their mirror images."""
    match banner.lower().lstrip("% ").split()[1:]:
        case [_, _, "complex", *_]:
            raise ZeroskipError("its values are complex, and a weight is real. Save the real part.")
        case ["matrix", "coordinate", "pattern", symmetry] if symmetry in _MIRROR_SIGNS:
            return True, False, _MIRROR_SIGNS[symmetry]
        case ["matrix", "coordinate" | "array" as form, field, symmetry] if (
            field in _REAL_FIELDS and symmetry in _MIRROR_SIGNS
        ):
            return form == "coordinate", True, _MIRROR_SIGNS[symmetry]
    raise ZeroskipError(
        f"its banner is {banner[:80]!r} and should be '%%MatrixMarket matrix <coordinate|array> "
        "<real|integer|pattern> <general|symmetric|skew-symmetric>'."
    )


def _coordinates(text: _Text, shape: Shape, count: int, has_values: bool) -> Entries:
    check_count(count, f"{count:,} entries")
    table = text.table(count, 3 if has_values else 2)
    rows, columns = _whole(table[:, 0]), _whole(table[:, 1])
    check_indices(rows, shape[0], "row", first=1)
    check_indices(columns, shape[1], "column", first=1)
    return Entries(shape, rows - 1, columns - 1, table[:, 2] if has_values else np.ones(count))


def _mirrored(entries: Entries, sign: int) -> Entries:
    if not sign:
        return entries
    rows, columns, values, size = entries.rows, entries.columns, entries.values, entries.shape[0]
    off, above = rows != columns, rows < columns
    if np.isin(columns[above] * size + rows[above], rows * size + columns).any():
        raise ZeroskipError("its banner says symmetric, but it lists both triangles. Write 'general'.")
    rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
    return Entries(entries.shape, rows, columns, np.append(values, sign * values[off]))
