"""The names of the sparsity patterns, and the matrix view of a weight that they describe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

from torch import Tensor

from zeroskip._errors import ZeroskipError

Kind = Literal["unstructured", "vector", "shuffled", "block", "2:4", "V:2:M", "dense"]

VECTOR_LENGTHS = (2, 4, 8, 16, 32, 64, 128)
TWO_FOUR_VECTOR_LENGTHS = (*VECTOR_LENGTHS, 256)


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern. `str` gives its name back."""

    kind: Kind
    rows: int = 1
    """V: how many rows keep the same columns."""
    span: int = 4
    """M of V:2:M: the run of columns from which a group keeps four."""

    def __str__(self) -> str:
        if self.kind == "V:2:M":
            return f"{self.rows}:2:{self.span}"
        if self.kind in ("vector", "shuffled", "block"):
            return f"{self.kind}:{self.rows}"
        return self.kind

    @property
    def fixed_sparsity(self) -> float | None:
        """The share of zeros, where the pattern itself decides it."""
        if self.kind in ("2:4", "V:2:M"):
            return 1 - 2 / self.span
        return 0.0 if self.kind == "dense" else None


def parse_pattern(name: str | Pattern) -> Pattern:
    if isinstance(name, Pattern):
        return name
    text = name.strip().lower() if isinstance(name, str) else ""
    if text in ("unstructured", "2:4", "dense"):
        return Pattern(cast(Kind, text))
    if match := re.fullmatch(r"(vector|shuffled|block):(\d{1,9})", text):
        return Pattern(cast(Kind, match[1]), _vector_length(name, int(match[2]), VECTOR_LENGTHS))
    if match := re.fullmatch(r"(\d{1,9}):2:(\d{1,9})", text):
        span = int(match[2])
        if span < 4:
            raise ZeroskipError(f"pattern {name!r} keeps 4 of each M columns, so M must be 4 or more.")
        return Pattern("V:2:M", _vector_length(name, int(match[1]), TWO_FOUR_VECTOR_LENGTHS), span)
    raise ZeroskipError(
        f"unknown pattern {name!r}. Use 'unstructured', '2:4', 'vector:V', 'shuffled:V', 'block:V' or "
        "'V:2:M' with numbers for V and M, as in 'shuffled:64' or '128:2:8'."
    )


def _vector_length(name: str, length: int, allowed: Sequence[int]) -> int:
    if length not in allowed:
        raise ZeroskipError(f"pattern {name!r} has V = {length}. Use one of {', '.join(map(str, allowed))}.")
    return length


def check_weight(weight: Tensor) -> None:
    """Raises unless `weight` could be that of a Linear or a Conv2d."""
    if not isinstance(weight, Tensor):
        raise ZeroskipError(f"the weight must be a tensor, not {type(weight).__name__}.")
    if weight.ndim not in (2, 4) or weight.numel() == 0:
        raise ZeroskipError(
            f"the weight has shape {tuple(weight.shape)}. It must be [out, in] for a Linear or "
            "[out, in, height, width] for a Conv2d, and not empty."
        )
    if not weight.is_floating_point():
        raise ZeroskipError(f"the weight's dtype is {weight.dtype}. It must be floating point.")
    if weight.is_meta:
        raise ZeroskipError("the weight is on the meta device and has no values. Load it first.")


def as_matrix(weight: Tensor) -> Tensor:
    """The weight as [rows, columns]. A conv's columns run (r, s, channel)."""
    return weight if weight.ndim == 2 else weight.permute(0, 2, 3, 1).flatten(1)


def from_matrix(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `as_matrix`, contiguous."""
    if len(shape) == 2:
        return matrix.contiguous()
    rows, channels, height, width = shape
    return matrix.reshape(rows, height, width, channels).permute(0, 3, 1, 2).contiguous()
