"""The host's half of weight.cuh."""

import math
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight, TwoFourWeight
from zeroskip._formats.patterns import Pattern
from zeroskip._formats.two_four import PADDING_CODE, in_words, run_columns
from zeroskip._kernels.cuda import TYPE_CODES, type_constants
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Problem
from zeroskip._model.rounding import LARGEST
from zeroskip._runtime.arguments import Field, Long

STEP_BYTES = 128
"""Of each position of x, unless a configuration halves it."""
WORD_COLUMNS = 64
"""In a word of codes."""


def meta_weight(weight: StoredWeight) -> StoredWeight:
    """A weight of the same sizes that holds no memory. Alike weights get the same one."""
    parts = tuple((name, part.shape, part.dtype) for name, part in sorted(weight.parts.items()))
    return _meta_weight(type(weight), weight.shape, weight.pattern, parts, weight.saves_memory)


@lru_cache(maxsize=1024)
def _meta_weight(
    kind: Any, shape: torch.Size, pattern: Pattern, parts: tuple[Any, ...], saves_memory: bool
) -> StoredWeight:
    empty = {name: torch.empty(size, dtype=dtype, device="meta") for name, size, dtype in parts}
    return kind(shape, pattern, empty, saves_memory)


def has_column_choice(weight: StoredWeight) -> bool:
    """Whether it is V:2:M, which only a kernel that gathers can run."""
    return "columns" in weight.parts


def column_count(weight: StoredWeight) -> int:
    """The columns that a product goes through, with those that pad a tap to whole quads."""
    return 4 * weight.quads if isinstance(weight, TwoFourWeight) else weight.matrix_shape[1]


def step_count(problem: Problem, weight: StoredWeight) -> int:
    """Of whole steps, which may span taps."""
    return math.ceil(column_count(weight) * problem.dtype.itemsize / STEP_BYTES)


def weight_bytes_in_step(problem: Problem, sparse: bool, step: int = STEP_BYTES) -> int:
    """Of one row's values and codes."""
    columns, size = step // problem.dtype.itemsize, problem.weight_dtype.itemsize
    return columns * size // 2 + columns // 8 if sparse else columns * size


def tile_rows(problem: Problem, weight: StoredWeight, most: int) -> int:
    """The rows of a tile, up to `most`. They must all meet the same inputs."""
    rows, length = weight.shape[0], weight.pattern.rows
    shares = [length if has_column_choice(weight) else rows, rows // problem.convolution.groups]
    return math.gcd(most, *(share for share in shares if share < rows))


def has_scales(problem: Problem) -> bool:
    return problem.weight_dtype in LARGEST


def has_sample_scales(problem: Problem) -> bool:
    """Whether each sample has its own. One token counts, so that it needs no variant that more do not."""
    return problem.sample_scales > 1 or (problem.sample_scales == 1 and problem.y.positions == 1)


def scaling_constants(problem: Problem) -> dict[str, int]:
    """The types are named too where only the weight has eight bits."""
    widens = problem.dtype != problem.weight_dtype
    types = dict.fromkeys(("X_TYPE", "RESIDUAL_TYPE", "Y_TYPE"), TYPE_CODES[problem.dtype]) if widens else {}
    return types | type_constants(problem) | {"SAMPLE_SCALES": has_sample_scales(problem)}


def aligned_values(weight: StoredWeight, whole_rows: int = 1) -> Tensor:
    """Rows of whole 16-byte runs, and a multiple of `whole_rows` of them. Only odd sizes need a copy."""
    values = weight.parts["values"]
    rows, row_bytes = len(values), values.shape[1] * values.itemsize
    if row_bytes % 16 == rows % whole_rows == values.data_ptr() % 16 == 0:
        return values
    padding = (0, -row_bytes % 16, 0, -rows % 16)
    return weight.derive(
        "aligned values", lambda: F.pad(values.view(torch.uint8), padding).view(values.dtype)
    )


def in_whole_words(weight: TwoFourWeight) -> TwoFourWeight:
    """A copy of a filter whose channels are padded to whole words of codes, so that each tap starts one."""
    rows, channels, *taps = weight.shape
    runs, padded = math.ceil(channels / 4), round_up(channels, WORD_COLUMNS)

    def pad(quads: Tensor, value: int) -> Tensor:
        by_tap = quads[:, : weight.quads].unflatten(1, (-1, runs))
        return F.pad(by_tap, (0, 0, 0, padded // 4 - runs), value=value).flatten(1)

    values, pairs = weight.parts["values"], weight.parts["codes"].transpose(0, 1)
    codes = pad(torch.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1, 1), PADDING_CODE)
    parts = {
        "values": pad(values.view(torch.uint8).unflatten(1, (-1, 2 * values.itemsize)), 0).view(values.dtype),
        "codes": in_words(codes),
    }
    return TwoFourWeight((rows, padded, *taps), weight.pattern, parts)


def weight_fields(
    problem: Problem, weight: StoredWeight, values: Tensor, steps: int, *, gathers: bool
) -> tuple[Field, ...]:
    """`Weight` of weight.cuh. Only a kernel that gathers gets a table of columns."""
    parts, rows = weight.parts, weight.shape[0]
    columns = parts.get("columns") if gathers else None
    if gathers and columns is None:
        span = 4 if weight.is_sparse else 1
        columns = weight.derive(
            "all columns", lambda: run_columns(weight.shape, span, weight.device).view(1, -1)
        )
    sizes = (rows, values.shape[1], steps, column_count(weight))
    vector_rows = weight.pattern.rows if has_column_choice(weight) else rows
    sharing = vector_rows, rows // problem.convolution.groups
    return values, parts.get("codes"), columns, *sizes, *sharing, Long(code_pitch(weight))


def code_pitch(weight: StoredWeight) -> int:
    """Words from one step's codes to the next's. A layer of a stack has those of the others between."""
    codes = weight.parts.get("codes")
    return 0 if codes is None else codes.shape[1] if len(codes) == 1 else codes.stride(0) // 8
