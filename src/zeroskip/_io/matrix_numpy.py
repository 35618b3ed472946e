"""NumPy's .npy and .npz files, and the sparse matrices that SciPy keeps in the latter."""

import math
import warnings
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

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

_LARGEST_ITEM_BYTES = 64


def read_npy(file: IO[bytes]) -> np.ndarray:
    matrix = _real(_array(file))
    checked_shape(matrix.shape)
    return matrix


def read_npz(file: IO[bytes]) -> Entries | np.ndarray:
    try:
        with zipfile.ZipFile(file) as archive:
            if "format.npy" in (names := archive.namelist()):
                return _sparse(_Members(archive))
            if len(names) != 1 or not names[0].endswith(".npy"):
                raise ZeroskipError(
                    f"it holds {names[:6]}, and not one matrix. Write it with scipy.sparse.save_npz or "
                    "numpy.save, or read a model's weights with read_checkpoint."
                )
            with archive.open(names[0]) as member:
                return read_npy(member)
    except ZeroskipError:
        raise
    except (RuntimeError, ValueError) as error:  # An encrypted member, an unknown compression, a bad name.
        raise zipfile.BadZipFile(error) from error


def _array(file: IO[bytes]) -> np.ndarray:
    """Not `numpy.load`, which allocates whatever the header claims."""
    try:
        with warnings.catch_warnings(action="ignore"):
            is_old = npy.read_magic(file)[0] == 1
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, column_major, dtype = read_header(file)
    except Exception as error:  # The header is parsed as a Python literal, which fails in many ways.
        raise ZeroskipError(f"its array header is cut short or damaged ({error}).") from error
    if dtype.kind not in "biufcSU" or not 0 < dtype.itemsize <= _LARGEST_ITEM_BYTES:
        raise ZeroskipError(f"it holds an array of {dtype}, which is never unpickled. Save plain numbers.")
    if min(shape, default=0) < 0 or len(shape) > 8:
        raise ZeroskipError(f"its array header claims the shape {list(shape)}. The file is damaged.")
    check_count(math.prod(max(size, 1) for size in shape), f"an array of shape {list(shape)}")
    size = math.prod(shape) * dtype.itemsize
    # One byte more reaches the end of a compressed stream, where its checksum is tested.
    data = b"".join(read_chunks(file, size + 1))
    if len(data) < size:
        raise EOFError(f"an array has {len(data):,} of its {size:,} bytes")
    return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape, order="F" if column_major else "C")


def _real(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ZeroskipError(f"its values are {array.dtype}, and a weight is real. Save real numbers.")
    return array


class _Members:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._archive.namelist()

    def array(self, name: str) -> np.ndarray:
        if name not in self:
            raise ZeroskipError(f"it lacks the array {name!r}. Write it with scipy.sparse.save_npz.")
        with self._archive.open(f"{name}.npy") as member:
            return _array(member)

    def values(self, ndim: int) -> np.ndarray:
        data = _real(self.array("data"))
        if data.ndim != ndim:
            raise ZeroskipError(f"'data' has {data.ndim} axes and should have {ndim}. The file is damaged.")
        return data

    def integers(self, name: str, ndim: int = 1) -> np.ndarray:
        array = self.array(name)
        if array.dtype.kind not in "iu" or array.ndim != ndim:
            raise ZeroskipError(f"{name!r} is {array.dtype} {list(array.shape)}, and not a list of integers.")
        return array.astype(np.int64)


def _sparse(members: _Members) -> Entries:
    stored = members.array("format")
    name = stored.tobytes().replace(b"\0", b"").decode(errors="replace")  # Bytes, or text in old files.
    if name not in _FORMATS:
        raise ZeroskipError(f"its sparse format {name[:20]!r} is none of {', '.join(_FORMATS)}.")
    return _FORMATS[name](members, checked_shape(members.integers("shape").tolist()))


def _compressed(members: _Members, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's place along the compressed axis, and along the other."""
    indices = members.integers("indices")
    return expand_pointers(members.integers("indptr"), size, len(indices)), indices


def _csr(members: _Members, shape: Shape) -> Entries:
    return Entries(shape, *_compressed(members, shape[0]), members.values(1))


def _csc(members: _Members, shape: Shape) -> Entries:
    columns, rows = _compressed(members, shape[1])
    return Entries(shape, rows, columns, members.values(1))


def _coo(members: _Members, shape: Shape) -> Entries:
    if "coords" not in members:
        return Entries(shape, members.integers("row"), members.integers("col"), members.values(1))
    coordinates = members.integers("coords", 2)
    if len(coordinates) != 2:
        raise ZeroskipError(f"'coords' has {len(coordinates)} axes for a matrix. The file is damaged.")
    return Entries(shape, coordinates[0], coordinates[1], members.values(1))


def _bsr(members: _Members, shape: Shape) -> Entries:
    blocks = members.values(3)
    count, height, width = blocks.shape
    if not height or not width or shape[0] % height or shape[1] % width:
        raise ZeroskipError(f"its {height} x {width} blocks do not tile {list(shape)}. The file is damaged.")
    block_rows, block_columns = _compressed(members, shape[0] // height)
    check_indices(block_columns, shape[1] // width, "block column")
    if count != len(block_columns):
        raise ZeroskipError("its indices and blocks differ in number. The file is damaged.")
    block, row, column = blocks.nonzero()
    rows, columns = block_rows[block] * height + row, block_columns[block] * width + column
    return Entries(shape, rows, columns, blocks[block, row, column])


def _dia(members: _Members, shape: Shape) -> Entries:
    diagonals, offsets = members.values(2), members.integers("offsets")
    if len(diagonals) != len(offsets):
        raise ZeroskipError("its offsets and diagonals differ in number. The file is damaged.")
    diagonal, columns = diagonals[:, : shape[1]].nonzero()
    rows = columns - offsets[diagonal]
    inside = (rows >= 0) & (rows < shape[0])  # A stored diagonal runs past the matrix's corners.
    return Entries(shape, rows[inside], columns[inside], diagonals[diagonal, columns][inside])


_FORMATS = {"csr": _csr, "csc": _csc, "coo": _coo, "bsr": _bsr, "dia": _dia}
