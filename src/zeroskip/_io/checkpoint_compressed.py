"""Unpacks compressed-tensors' `sparse-bitmask` and `sparse-24-bitmask`."""

import numpy as np
import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_masks import State

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def decompress(state: State) -> State:
    state = dict(state)
    prefixes = [name.removesuffix("compressed") for name in state if f".{name}".endswith(".compressed")]
    prefixes = [prefix for prefix in prefixes if f"{prefix}bitmask" in state or f"{prefix}shape" in state]
    # Up to 0.8 every tensor is compressed, under its own name. Later only weights are, under their module's.
    is_early = any(f".{prefix}".endswith((".weight.", ".bias.", ".weight_scale.")) for prefix in prefixes)
    for prefix in prefixes:
        name = prefix[:-1] if is_early else f"{prefix}weight"
        if name in state:
            raise ZeroskipError(f"it holds {name!r} twice, compressed and plain. Save the model again.")
        state[name] = _unpack(state, prefix)
    return state


def _unpack(state: State, prefix: str) -> Tensor:
    def damaged(cause: str) -> ZeroskipError:
        return ZeroskipError(
            f"the compressed weight {prefix[:-1]!r} {cause}. The file is damaged or incomplete."
        )

    if missing := next((part for part in ("bitmask", "shape") if f"{prefix}{part}" not in state), None):
        raise damaged(f"lacks its {missing!r}")
    values, bits, sizes = (state.pop(f"{prefix}{part}") for part in ("compressed", "bitmask", "shape"))
    offsets = state.pop(f"{prefix}row_offsets", None)
    if not sizes.numel() and values.numel() < 2:  # A single number, such as a norm's count of batches.
        return values.reshape(()) if values.numel() else values.new_zeros(())
    if sizes.dtype not in (torch.int32, torch.int64) or not 0 < sizes.numel() <= 8 or sizes.min() < 1:
        raise damaged("has no list of sizes for its 'shape'")
    *outer, columns = shape = sizes.flatten().tolist()
    if bits.dtype != torch.uint8 or list(bits.shape) != [*outer, -(-columns // 8)]:
        raise damaged(f"has a bitmask of {bits.dtype} {list(bits.shape)} for the shape {shape}")
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), axis=-1, count=columns, bitorder="little").view(bool))
    counts = kept.sum(-1).flatten()
    if counts.sum() != values.numel() or values.is_complex():
        raise damaged(f"has {values.numel():,} values for {int(counts.sum()):,} set bits")
    if values.ndim == 2 and (counts != values.shape[1]).any():
        raise damaged(f"does not keep {values.shape[1]} values in every row")
    starts = counts.cumsum(0) - counts
    if offsets is not None and len(shape) == 2 and offsets.flatten().tolist() != starts.tolist():
        raise damaged("has 'row_offsets' that differ from its bitmask")
    # As integers, since the 8-bit floats have no scatter.
    raw = values.flatten().contiguous().view(_SAME_SIZE[values.itemsize])
    return raw.new_zeros(shape).masked_scatter_(kept, raw).view(values.dtype)
