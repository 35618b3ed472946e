"""The decode loop's key-value cache, and causal attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._kernels.cached_attention.plain import PlainAttention
from zeroskip._kernels.cached_attention.storage import MOST_SEGMENTS, MOST_SEQUENCES, Heads, Segment, Storage

__all__ = ["MOST_SEGMENTS", "MOST_SEQUENCES", "Heads", "KeyValueCache", "Segment", "refusal"]


def refusal(layers: Sequence[Heads], dtype: torch.dtype, device: torch.device | str) -> str | None:
    """Why a CUDA graph could not hold the calls of such a cache. None on a CPU."""
    return None if torch.device(device).type == "cpu" else "attention has no kernel for this device"


class KeyValueCache:
    """A call that a CUDA graph has captured stays valid after any `reserve` and `schedule`.

    q is [1, queries, tokens, size], and k and v are [1, keys, tokens, size], with any strides. `cos` and
    `sin` are [1, tokens, R], and rotate the first R features of q and k. The result is a new contiguous
    [1, tokens, queries, size]. An idle token stores nothing, and its result is zero.
    """

    def __init__(self, layers: Sequence[Heads], dtype: torch.dtype, device: torch.device | str) -> None:
        self._storage = Storage(layers, dtype, torch.empty(0, device=device).device)
        self._attention = PlainAttention(self._storage)

    def bytes_for(self, lengths: Sequence[int]) -> int:
        return sum(lengths) * self._storage.slot_elements * self._storage.dtype.itemsize

    def reserve(self, lengths: Sequence[int]) -> None:
        """Makes room for that many positions of each sequence. If memory runs out, the cache is empty."""
        if len(lengths) > MOST_SEQUENCES:
            raise ZeroskipError(f"The cache holds up to {MOST_SEQUENCES} sequences, not {len(lengths)}.")
        self.release()
        self._storage.allocate(lengths)
        self._attention.locate()

    def release(self) -> None:
        self._storage.allocate(())
        self._attention.locate()
        self._attention.schedule(())

    def schedule(self, segments: Sequence[Segment]) -> None:
        """Those of the next prompt passes. They lie one after another, and the tokens after them are idle."""
        self._attention.schedule(tuple(segments))

    def attend_prompt(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> Tensor:
        return self._attention.prompt(layer, q, k, v, cos, sin)

    def attend_step(
        self,
        layer: int,
        positions: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> Tensor:
        """Token i is of sequence i. It is idle if there is none, or no room at `positions[0, i]`."""
        return self._attention.step(layer, positions, q, k, v, cos, sin)
