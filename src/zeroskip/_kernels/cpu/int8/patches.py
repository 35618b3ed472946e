"""What both kernels share: the patches of patches.h, and a weight's steps over them."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.cpu.int8.library import integer_set
from zeroskip._kernels.layout import round_up


class Steps(NamedTuple):
    """The fields of the same names in call.h."""

    starts: Tensor
    places: Tensor | None
    values: Tensor
    first_sums: Tensor
    output_rows: Tensor | None = None


def input_bytes() -> int:
    return 4 // integer_set().depth


def pitch_of(columns: int) -> int:
    """An odd number of cache lines, so that patches spread over the cache's sets."""
    lines = round_up(columns * input_bytes(), 64) // 64 + 1
    return (lines | 1) * 64 // input_bytes()


def first_sums(rows: Tensor) -> Tensor:
    """They undo the 128 that VNNI's inputs gain."""
    return rows.sum(-1, dtype=torch.int32).mul_(-128 if integer_set().depth == 4 else 0).contiguous()


def starts_of(steps: Tensor) -> Tensor:
    return F.pad(steps.cumsum(0), (1, 0))


def evened(count: int, most: int, multiple: int) -> int:
    """The least multiple that cuts `count` into as few parts as `most` does."""
    parts = math.ceil(count / max(multiple, most // multiple * multiple))
    return round_up(math.ceil(count / parts), multiple)


@cache
def l2_bytes() -> int:
    return min(2**21, torch.cpu.get_capabilities().get("l2_cache_size") or 2**19)
