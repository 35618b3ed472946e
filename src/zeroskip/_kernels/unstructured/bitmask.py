"""The host's half of `Bitmask` in unstructured.cuh, for the kernels that read a weight in place."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._runtime.arguments import Field

SEGMENT = 128
"""Columns between two entries of the table of starts."""
TILE_ROWS = 16
MOST_WEIGHTS = 2**31 - 2**16
"""The kernels count them in 32 bits."""


def segment_count(weight: BitmaskWeight) -> int:
    return math.ceil(weight.matrix_shape[1] / SEGMENT)


def bitmask_tensors(weight: BitmaskWeight) -> Sequence[Tensor]:
    starts = weight.derive("segment starts", lambda: _starts(weight))
    return weight.parts["bitmask"], weight.parts["values"], starts


def bitmask_fields(weight: BitmaskWeight) -> Sequence[Field]:
    """The last pads the struct to the alignment of its addresses."""
    pitch, count = weight.parts["bitmask"].shape[1], weight.parts["values"].numel()
    return *bitmask_tensors(weight), *weight.matrix_shape, pitch, segment_count(weight), count, 0


def longest_run(weight: BitmaskWeight, segments: int) -> int:
    """The most values that a row has in one chunk of that many segments."""
    starts, last = bitmask_tensors(weight)[2], segment_count(weight)

    def find() -> int:
        bounds = torch.cat([starts[:, :last:segments], starts[:, last:]], dim=1)
        return int(bounds.diff(dim=1).max())

    return weight.derive(("longest run", segments), find)


def _starts(weight: BitmaskWeight) -> Tensor:
    """int32 [tiles, segments + 1, 8, 2]."""
    bits = weight.parts["bitmask"]
    rows, pitch = bits.shape
    bits = bits - (bits >> 1 & 0x55)
    bits = (bits & 0x33) + (bits >> 2 & 0x33)
    counts = (bits & 15) + (bits >> 4)
    # The empty segment after each row makes its start the end of the row.
    padding = (segment_count(weight) + 1) * SEGMENT // 8 - pitch
    counts = F.pad(counts, (0, padding, 0, -rows % TILE_ROWS))
    counts = counts.view(-1, SEGMENT // 8).sum(1, dtype=torch.int32)
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    return starts.view(-1, 2, 8, segment_count(weight) + 1).permute(0, 3, 2, 1).contiguous()
