"""The host's half of weight.cuh."""

import math
from functools import lru_cache
from typing import Any

import torch

from zeroskip._formats import TwoFourWeight
from zeroskip._formats.patterns import Pattern
from zeroskip._formats.two_four import run_columns
from zeroskip._kernels.problem import Problem
from zeroskip._runtime.arguments import Field


def meta_weight(weight: TwoFourWeight) -> TwoFourWeight:
    """A weight of the same sizes that holds no memory. Alike weights get the same one."""
    parts = tuple((name, part.shape, part.dtype) for name, part in sorted(weight.parts.items()))
    return _meta_weight(weight.shape, weight.pattern, parts)


@lru_cache(maxsize=1024)
def _meta_weight(shape: torch.Size, pattern: Pattern, parts: tuple[Any, ...]) -> TwoFourWeight:
    empty = {name: torch.empty(size, dtype=dtype, device="meta") for name, size, dtype in parts}
    return TwoFourWeight(shape, pattern, empty)


def has_column_choice(weight: TwoFourWeight) -> bool:
    """Whether it is V:2:M, which only a kernel that gathers can run."""
    return "columns" in weight.parts


def step_count(weight: TwoFourWeight) -> int:
    return len(weight.parts["codes"])


def tile_rows(problem: Problem, weight: TwoFourWeight, most: int) -> int:
    """The rows of a tile, up to `most`. They must all meet the same inputs."""
    rows, length = weight.shape[0], weight.pattern.rows
    shares = [length if has_column_choice(weight) else rows, rows // problem.convolution.groups]
    return math.gcd(most, *(share for share in shares if share < rows))


def weight_fields(problem: Problem, weight: TwoFourWeight, *, gathers: bool) -> tuple[Field, ...]:
    """`Weight` of weight.cuh. Only a kernel that gathers gets a table of columns."""
    parts, rows = weight.parts, weight.shape[0]
    columns = parts.get("columns") if gathers else None
    if gathers and columns is None:
        columns = weight.derive(
            "all columns", lambda: run_columns(weight.shape, 4, weight.device).view(1, -1)
        )
    sizes = (*parts["values"].shape, step_count(weight), 4 * weight.quads)
    vector_rows = weight.pattern.rows if has_column_choice(weight) else rows
    return parts["values"], parts["codes"], columns, *sizes, vector_rows, rows // problem.convolution.groups
