"""The decode loop's key-value cache, and causal attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._kernels.cached_attention.cpu import CpuAttention, has_cpu_step
from zeroskip._kernels.cached_attention.gpu import GpuAttention, why_no_kernels
from zeroskip._kernels.cached_attention.plain import PlainAttention
from zeroskip._kernels.cached_attention.storage import (
    MOST_SEGMENTS,
    MOST_SEQUENCES,
    Heads,
    Operands,
    Segment,
    Storage,
)
from zeroskip._runtime.gpu import gpu_of

__all__ = ["MOST_SEGMENTS", "MOST_SEQUENCES", "Heads", "KeyValueCache", "Segment", "refusal"]


def refusal(layers: Sequence[Heads], dtype: torch.dtype, device: torch.device | str) -> str | None:
    """Why a CUDA graph could not hold the calls of such a cache. None on a CPU."""
    device = _with_index(device)
    return None if device.type == "cpu" else why_no_kernels(layers, dtype, device)


class KeyValueCache:
    """A call that a CUDA graph has captured stays valid after any `reserve` and `schedule`.

    q is [1, queries, tokens, size], and k and v are [1, keys, tokens, size], with any strides. `cos` and
    `sin` are [1, tokens, R], and rotate the first R features of q and k. The result is a new contiguous
    [1, tokens, queries, size]. An idle token stores nothing, and its result is zero.
    """

    @torch.inference_mode(False)  # Or its tables could be written only in that mode.
    def __init__(self, layers: Sequence[Heads], dtype: torch.dtype, device: torch.device | str) -> None:
        for heads in layers:
            sizes = heads.queries, heads.keys, heads.size, heads.window, heads.softcap
            if any(each is not None and each <= 0 for each in sizes) or heads.queries % heads.keys:
                raise ZeroskipError(f"{heads} needs positive sizes, and as many queries for each key head.")
        self._storage = Storage(layers, dtype, _with_index(device))
        self._attention = _attention_for(self._storage)

    @property
    def has_c_step(self) -> bool:
        """Whether a step is one call of C, which can be replayed until the next `reserve` or `release`."""
        return isinstance(self._attention, CpuAttention)

    def reserve(self, lengths: Sequence[int]) -> None:
        """Makes room for that many positions of each sequence. If memory runs out, the cache is empty."""
        if len(lengths) > MOST_SEQUENCES:
            raise ZeroskipError(f"The cache holds up to {MOST_SEQUENCES} sequences, not {len(lengths)}.")
        if min(lengths, default=0) < 0:
            raise ZeroskipError(f"A sequence cannot have {min(lengths)} positions.")
        self.release()
        self._storage.allocate(lengths)
        self._attention.locate()

    def release(self) -> None:
        self._storage.allocate(())
        self._attention.locate()
        self._attention.schedule(())

    def schedule(self, segments: Sequence[Segment]) -> None:
        """Those of the next prompt passes. They lie one after another, and the tokens after them are idle."""
        if len(segments) > MOST_SEGMENTS:
            raise ZeroskipError(f"A prompt pass has up to {MOST_SEGMENTS} segments, not {len(segments)}.")
        lengths = self._storage.lengths
        for sequence, start, count in segments:
            if not (0 <= sequence < len(lengths) and 0 <= start < start + count <= lengths[sequence]):
                raise ZeroskipError(f"The cache has no room for {Segment(sequence, start, count)}.")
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
        return self._attention.prompt(layer, self._checked(layer, q, k, v, cos, sin))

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
        operands = self._checked(layer, q, k, v, cos, sin)
        if (positions.shape, positions.dtype, positions.device) != ((1, q.shape[2]), torch.int64, q.device):
            raise ZeroskipError(f"{q.shape[2]} tokens on {q.device} cannot be at {_described(positions)}.")
        return self._attention.step(layer, positions, operands)

    def _checked(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None
    ) -> Operands:
        """The kernels take addresses, and would read past a tensor that is not as they expect."""
        storage, shape = self._storage, q.shape
        heads, tokens = storage.layers[layer], shape[-2]
        fits = (
            shape == (1, heads.queries, tokens, heads.size)
            and k.shape == v.shape == (1, heads.keys, tokens, heads.size)
            and q.dtype == k.dtype == v.dtype == storage.dtype
            and q.device == k.device == v.device == storage.device
        )
        if cos is None or sin is None:
            fits = fits and cos is sin
        else:
            rotated = cos.shape[-1]
            fits = fits and cos.shape == sin.shape == (1, tokens, rotated)
            fits = (
                fits and rotated <= heads.size and rotated % 2 == 0 and cos.device == sin.device == q.device
            )
        if not fits:
            given = ", ".join(_described(each) for each in (q, k, v, cos, sin) if each is not None)
            raise ZeroskipError(f"{heads} in {storage.dtype} on {storage.device} cannot attend to {given}.")
        return q, k, v, cos, sin


def _attention_for(storage: Storage) -> PlainAttention | GpuAttention:
    layers, dtype, device = storage.layers, storage.dtype, storage.device
    if (gpu := gpu_of(device)) and why_no_kernels(layers, dtype, device) is None:
        return GpuAttention(storage, gpu)
    if device.type == "cpu" and has_cpu_step(layers, dtype):
        return CpuAttention(storage)
    return PlainAttention(storage)


def _with_index(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device


def _described(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
