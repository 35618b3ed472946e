"""Lays out the one struct that a kernel takes, and reads from the kernel how large it must be."""

import struct

from torch import Tensor

Field = float | Tensor | bytes | None

_KPARAM_INFO, _SIZED_VALUE = 0x17, 4


class Long(int):
    """A field of 64 bits."""


def lay_out(*fields: Field) -> bytes:
    """Fields in the order of their C struct: int, float, `Long`, a tensor's address, or None for no tensor.

    Bytes are fields laid out before. They are not aligned, so they must bring their own padding.
    """
    values = [each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each for each in fields]
    return struct.pack("".join(map(_code, fields)), *values)


def _code(field: object) -> str:
    if isinstance(field, bytes):
        return f"{len(field)}s"
    if field is None or isinstance(field, Tensor):
        return "P"
    return "q" if isinstance(field, Long) else "f" if isinstance(field, float) else "i"


def parameter_bytes(cubin: bytes, entry: str) -> int | None:
    """The size of a kernel's parameter. None if the compiler has recorded it in a form not known here."""
    if not cubin.startswith(b"\x7fELF"):
        return None
    (table,), (pitch, count, names) = struct.unpack_from("Q", cubin, 40), struct.unpack_from("3H", cubin, 58)
    # Of each section of the ELF file: the place of its name, its start and its size.
    sections = [struct.unpack_from("I20x2Q", cubin, table + pitch * index) for index in range(count)]
    for name, start, size in sections:
        if cubin.startswith(f".nv.info.{entry}\0".encode(), sections[names][1] + name):
            at = start
            while at < start + size:
                form, attribute, length = struct.unpack_from("2BH", cubin, at)
                if attribute == _KPARAM_INFO:
                    return int(struct.unpack_from("I", cubin, at + 12)[0] >> 18)
                at += 4 + length * (form == _SIZED_VALUE)
    return None
