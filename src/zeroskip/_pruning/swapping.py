"""New text for a teacher to answer: a student that sees the same sentences again memorises them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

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
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) < 2:
        return None
    markers = ids[0].where(_is_in_row(ids[0].expand_as(ids), ids).all(0), -1)
    is_free = ~_is_in_row(ids, markers.expand_as(ids))
    if (real := real_tokens(batch)) is not None:
        is_free &= real
    donors = torch.randperm(ids.numel(), device=ids.device).view(ids.shape)
    swaps = is_free & is_free.take(donors) & (torch.rand(ids.shape, device=ids.device) < _SHARE)
    varied = {**inputs, "input_ids": ids.take(donors).where(swaps, ids)}
    return (varied, *batch[1:]) if is_pair else varied


def _is_in_row(values: Tensor, rows: Tensor) -> Tensor:
    """`torch.isin` for each row, without its wait for the GPU."""
    ranked = rows.contiguous().sort().values
    places = torch.searchsorted(ranked, values.contiguous()).clamp_max(rows.shape[1] - 1)
    return ranked.gather(1, places) == values
