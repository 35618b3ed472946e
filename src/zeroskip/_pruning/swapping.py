"""New text for a teacher to answer: a student that sees the same sentences again memorises them."""

from collections.abc import Mapping
from typing import Any

import torch

from zeroskip._model.batches import real_tokens

_SHARE = 0.4
_PLAIN_TEXT = {"input_ids", "attention_mask", "token_type_ids", "labels"}


def swap_tokens(batch: Any) -> Any | None:
    """The batch with some tokens replaced by others of its own, or None unless it is plain text.

    Padding stays, and so does a token that every sample has: a model may look for such a marker.
    """
    is_pair = isinstance(batch, tuple | list) and len(batch) > 0
    inputs = batch[0] if is_pair else batch
    if not (isinstance(inputs, Mapping) and inputs.keys() <= _PLAIN_TEXT):
        return None
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) < 2:
        return None
    ranked, first = ids.sort().values.contiguous(), ids[:1].expand_as(ids).contiguous()
    places = torch.searchsorted(ranked, first).clamp_max(ids.shape[1] - 1)
    is_free = ~torch.isin(ids, ids[0].where((ranked.gather(1, places) == first).all(0), -1))
    if (real := real_tokens(batch)) is not None:
        is_free &= real
    donors = torch.randperm(ids.numel(), device=ids.device).view(ids.shape)
    swaps = is_free & is_free.take(donors) & (torch.rand(ids.shape, device=ids.device) < _SHARE)
    varied = {**inputs, "input_ids": ids.take(donors).where(swaps, ids)}
    return (varied, *batch[1:]) if is_pair else varied
