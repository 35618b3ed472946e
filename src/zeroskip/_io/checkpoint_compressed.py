"""Unpacks compressed-tensors' `sparse-bitmask` and `sparse-24-bitmask`, and the quantization under them."""

import numpy as np
import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_masks import State

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_QUANTIZED = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_ACTIVATION_QUANTIZATION = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


def decompress(state: State) -> State:
    state = dict(state)
    for name in list(state):
        prefix, last = _split(name)
        if last == "compressed" and any(f"{prefix}{part}" in state for part in ("bitmask", "shape")):
            # Early versions keep the tensor's own name in the key, and later ones only the module's.
            target = prefix[:-1] if _split(prefix[:-1])[1] in ("weight", "bias") else f"{prefix}weight"
            state[target] = _unpack(state, prefix)
        elif last == "weight_packed" and f"{prefix}weight_scale" in state:
            raise ZeroskipError(f"{name!r} is quantized to fewer than 8 bits. Save the model decompressed.")
    for name in list(state):
        prefix, last = _split(name)
        if last == "weight" and f"{name}_scale" in state and state[name].dtype in _QUANTIZED:
            state[name] = _dequantize(state, prefix)
    return state


def _split(name: str) -> tuple[str, str]:
    """The prefix, with its dot, and the last part."""
    prefix, dot, last = name.rpartition(".")
    return prefix + dot, last


def _unpack(state: State, prefix: str) -> Tensor:
    def damaged(cause: str) -> ZeroskipError:
        return ZeroskipError(
            f"the compressed weight {prefix[:-1]!r} {cause}. The file is damaged or incomplete."
        )

    if missing := next((part for part in ("bitmask", "shape") if f"{prefix}{part}" not in state), None):
        raise damaged(f"lacks its {missing!r}")
    values, bits, sizes = (state.pop(f"{prefix}{part}") for part in ("compressed", "bitmask", "shape"))
    offsets = state.pop(f"{prefix}row_offsets", None)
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


def _dequantize(state: State, prefix: str) -> Tensor:
    """Scales may belong to the whole weight, to rows, to runs of columns or to blocks."""
    name = f"{prefix}weight"
    weight, scale = state[name].float(), state.pop(f"{name}_scale")
    zero_point = state.pop(f"{name}_zero_point", None)
    if f"{name}_g_idx" in state or not scale.is_floating_point() or scale.itemsize == 1 or weight.ndim != 2:
        raise ZeroskipError(f"{name!r} has an unsupported quantization. Save the model decompressed.")
    for part in _ACTIVATION_QUANTIZATION:
        state.pop(f"{prefix}{part}", None)
    if zero_point is not None:
        weight -= _spread(name, zero_point, weight.shape)
    return (weight * _spread(name, scale, weight.shape)).to(scale.dtype)


def _spread(name: str, factors: Tensor, shape: torch.Size) -> Tensor:
    grid = factors.reshape(-1, 1) if factors.ndim < 2 else factors
    if grid.ndim != 2 or not grid.numel() or shape[0] % grid.shape[0] or shape[1] % grid.shape[1]:
        raise ZeroskipError(
            f"{name!r} has the shape {list(shape)} and quantization factors of {list(factors.shape)}, which "
            "do not divide it. Save the model decompressed."
        )
    rows, columns = shape[0] // grid.shape[0], shape[1] // grid.shape[1]
    return grid.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
