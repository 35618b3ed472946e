"""Tells the zeros that pruning made from those of an initialisation, of padding or of rounding."""

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from zeroskip._model.layers import layer_kind
from zeroskip._model.quantized import values_in
from zeroskip._model.tensors import live_masks
from zeroskip._runtime.shards import Shard, Slot

_PLAINLY_PRUNED = 0.05
_ACCIDENTS = 0.001
"""The share of zeros that rounding may leave in any matrix."""


def pruned_zeros(weight: Tensor, slots: list[Slot], started_blank: bool) -> Tensor | None:
    """The zeros that training must keep, or None if the weight is not pruned."""
    if weight.ndim < 2 or is_blank(weight):
        return None
    zeros = weight == 0
    if slots[0][1].endswith(("_g", "original0")) and weight.squeeze().ndim == 1:
        return zeros if zeros.any() else None  # Each of weight_norm's lengths stands for a whole slice.
    tables = [module for module, _ in slots if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    telling = zeros.squeeze()
    if telling.ndim > 1:
        telling = telling.flatten(1)
        empty_rows = telling.all(1)
        is_padding = int(empty_rows.sum()) == 1 and not any(layer_kind(module) for module, _ in slots)
        # A gradient misses the rows and columns of tokens that did not occur and units that did not fire.
        if tables or is_padding or started_blank:
            telling = telling[~empty_rows]
        if started_blank:
            telling = telling[:, ~telling.all(0)]
    count = int(telling.sum())
    if count <= _ACCIDENTS * telling.numel() + 1:
        return None
    values = values_in(*slots[0], weight)
    if values is not None and values.dtype == torch.int8 and count <= int((values.abs() == 1).sum()):
        return None  # Its zeros are no more than rounding to int8 leaves.
    if count < _PLAINLY_PRUNED * telling.numel():
        # Rounding gives zero about as often as it gives the value next to zero. Pruning leaves a gap.
        sizes = weight.abs().masked_fill_(zeros, torch.inf)
        if count <= _ACCIDENTS * telling.numel() + 2 * int((sizes == sizes.min()).sum()):
            return None
    for table in tables:
        if table.padding_idx is not None:
            zeros[table.padding_idx] = False
    return zeros


def is_blank(weight: Tensor) -> bool:
    """Whether it is all zero, as LoRA's B starts, or an identity."""
    count = int(weight.count_nonzero())
    return count == 0 or (count <= max(weight.shape[:1], default=0) and count == int((weight == 1).sum()))


def is_same_pruning(held: Tensor, found: Tensor) -> bool:
    """Whether `found` is only some of the held zeros, or all of them and a few accidents."""
    added = int((found & ~held).sum())
    return not added or (added <= _ACCIDENTS * held.numel() and not (held & ~found).any())


def remove_live_masks(shards: list[Shard]) -> dict[Slot, Tensor]:
    """Makes torch.nn.utils.prune's masks permanent, and returns their zeros.

    The Parameters stay, for an optimizer or DDP may have them. So a mask on a tied weight has to stay live.
    """
    zeros = {}
    for shard in shards:
        module, stored = shard.slots[0]
        name = stored.removesuffix("_orig")
        if shard.is_whole and len(shard.slots) == 1 and name != stored and name in live_masks(module):
            zeros[module, name] = module.get_buffer(f"{name}_mask") == 0
            prune.remove(module, name)
    return zeros
