"""Where a cache keeps its keys and values, and the words that describe a pass."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

MOST_SEQUENCES = 1024
MOST_SEGMENTS = 32
"""In one prompt pass."""
LARGEST_HEAD = 256
"""The most features that the kernels take."""

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
"""q, k, v, cos and sin."""


class Heads(NamedTuple):
    """One attention layer."""

    queries: int
    keys: int
    size: int
    scale: float
    window: int | None = None
    """A token sees this many positions, its own included."""
    softcap: float | None = None
    """Scores become softcap * tanh(scores / softcap)."""

    @property
    def reach(self) -> int:
        """The window as a number of 32 bits."""
        return min(self.window or 2**30, 2**30)


class Segment(NamedTuple):
    """Adjacent tokens of a prompt pass, at a sequence's positions from `start` on."""

    sequence: int
    start: int
    count: int  # type: ignore[assignment]


class Storage:
    """One allocation. Each layer's part is [2, keys, slots, size], and a sequence has adjacent slots."""

    def __init__(self, layers: Sequence[Heads], dtype: torch.dtype, device: torch.device) -> None:
        self.layers, self.dtype, self.device = tuple(layers), dtype, device
        *self.offsets, self.slot_elements = accumulate((2 * h.keys * h.size for h in layers), initial=0)
        """A layer's part starts at its offset times the number of slots."""
        self.allocate(())

    @torch.inference_mode(False)  # Or it could be written only in that mode.
    def allocate(self, lengths: Sequence[int]) -> None:
        *firsts, slots = accumulate(lengths, initial=0)
        try:
            self.memory = torch.empty(slots * self.slot_elements, dtype=self.dtype, device=self.device)
        except RuntimeError as error:
            if self.device.type == "cpu":  # Its allocator raises no error of its own kind.
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        self.lengths, self.firsts, self.slots = tuple(lengths), firsts, slots

    def part(self, layer: int, sequence: int) -> Tensor:
        """A sequence's keys and values, as [2, keys, positions, size]."""
        heads, first = self.layers[layer], self.firsts[sequence]
        return self.memory.as_strided(
            (2, heads.keys, self.lengths[sequence], heads.size),
            (heads.keys * self.slots * heads.size, self.slots * heads.size, heads.size, 1),
            self.offsets[layer] * self.slots + first * heads.size,
        )
