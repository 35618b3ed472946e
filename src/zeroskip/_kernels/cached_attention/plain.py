"""Cached attention in PyTorch's own ops, a segment at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._kernels.cached_attention.storage import Heads, Operands, Segment, Storage


class PlainAttention:
    """Serves any device and dtype. A step waits for the device, so no CUDA graph can hold it."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._segments: Sequence[Segment] = ()

    def locate(self) -> None:
        """Follows the storage to its new memory."""

    def schedule(self, segments: Sequence[Segment]) -> None:
        self._segments = segments

    def prompt(self, layer: int, operands: Operands) -> Tensor:
        runs, token = [], 0
        for segment in self._segments:
            runs.append((token, segment))
            token += segment.count
        return self._attend(layer, runs, operands)

    def step(self, layer: int, positions: Tensor, operands: Operands) -> Tensor:
        places = enumerate(zip(positions[0].tolist(), self.storage.lengths, strict=False))
        runs = [(token, Segment(token, at, 1)) for token, (at, length) in places if 0 <= at < length]
        return self._attend(layer, runs, operands)

    @torch.no_grad()
    def _attend(self, layer: int, runs: list[tuple[int, Segment]], operands: Operands) -> Tensor:
        """Each run is a segment after the index of its first token."""
        heads, (q, k, v, cos, sin) = self.storage.layers[layer], operands
        if cos is not None and sin is not None:
            q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        out = q.new_zeros(1, q.shape[2], heads.queries, heads.size)
        for token, (sequence, start, count) in runs:
            tokens, end = slice(token, token + count), start + count
            part = self.storage.part(layer, sequence)
            part[0, :, start:end], part[1, :, start:end] = k[0, :, tokens], v[0, :, tokens]
            seen = part[:, :, max(0, start + 1 - (heads.window or end)) : end]
            out[:, tokens] = _causal(heads, q[:, :, tokens], seen[:1], seen[1:]).transpose(1, 2)
        return out


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    turned = x[..., : 2 * half] * cos + torch.cat([-high, low], -1) * sin
    return torch.cat([turned.to(x.dtype), rest], -1)


def _causal(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries stand at the last positions of the keys."""
    count, seen = q.shape[2], k.shape[2]
    window = min(heads.window or seen, seen)
    if heads.softcap is None and window == seen and count in (1, seen):
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=count > 1, scale=heads.scale, enable_gqa=True
        )
    visible = q.new_ones(count, seen, dtype=torch.bool).tril_(seen - count).triu_(seen - count - window + 1)
    if heads.softcap is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=heads.scale, enable_gqa=True)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.unflatten(1, (heads.keys, -1)).to(wide) @ k[:, :, None].mT.to(wide)
    scores = scores.mul_(heads.scale / heads.softcap).tanh_().mul_(heads.softcap)
    weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1)
    return (weights.to(v.dtype) @ v[:, :, None]).flatten(1, 2)
