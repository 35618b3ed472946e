"""Scales a checkpoint's 8-bit weights back to floating point, and refuses any other quantization."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._io.checkpoint_folder import read_json
from zeroskip._io.checkpoint_masks import State
from zeroskip._io.checkpoint_schemes import Group

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_INT8 = (torch.int8, torch.uint8)
_USUAL_BLOCK = 128
_OF_ACTIVATIONS = re.compile(r"(.*\.)?((input|output|q|k|v|kv)_(scale|zero_point)|(\w+_)?activation_scale)")
_OF_WEIGHTS = re.compile(r"(.*\.)?weight_(scale|zero_point|g_idx)")
# Integers under these names are weights, and not masks or indices. GPTQ, AWQ and MXFP4 use the last two.
_WEIGHT = re.compile(r".*(weight|_proj|weight_packed|_blocks)")
_REMEDY = "Save the model dequantized."


class Settings(NamedTuple):
    """What a config.json says that the tensors do not."""

    blocks: frozenset[tuple[int, int]] = frozenset()
    """The rows and columns that share a scale."""
    is_simulated: bool = False
    """Whether scales were saved beside weights that were never rounded."""
    groups: tuple[Group, ...] = ()
    """Of compressed-tensors."""


def names_compressed_tensors(path: Path) -> bool:
    _, settings = _read_config(path)
    return isinstance(settings, dict) and not {"config_groups", "sparsity_config"}.isdisjoint(settings)


def _read_config(path: Path) -> tuple[dict[str, Any], Any]:
    """All of it, and its part on quantization."""
    config = None
    with suppress(ZeroskipError, OSError):  # Any program may have left a file of this name.
        config = read_json(path) if path.is_file() else None
    config = config if isinstance(config, dict) else {}
    return config, config.get("quantization_config") or config.get("compression_config") or {}


def read_settings(path: Path) -> Settings:
    config, settings = _read_config(path)
    try:
        if settings.get("transform_config") or config.get("transform_config"):
            raise ZeroskipError(
                f"its {path.name} has a transform_config: the weights are rotated, and only fit inputs that "
                "are rotated too. Use a checkpoint without transforms."
            )
        listed = (settings.get("config_groups") or {}).values()
        schemes, groups = (
            [each.get("weights") or {} for each in listed],
            tuple(map(Group.from_config, listed)),
        )
        given = [settings.get("weight_block_size"), *(each.get("block_structure") for each in schemes)]
        given += [(1, each["group_size"]) for each in schemes if (each.get("group_size") or 0) > 0]
        pairs = (each.split("x") if isinstance(each, str) else each for each in given if each)
        blocks = frozenset((max(1, int(rows)), max(1, int(columns))) for rows, columns in pairs)
    except ZeroskipError:
        raise
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ZeroskipError(
            f"the quantization_config of its {path.name} makes no sense ({error})."
        ) from error
    return Settings(blocks, bool(schemes) and settings.get("format") in ("dense", "fakequant"), groups)


def with_unpacked_words(state: State) -> State:
    state = dict(state)
    for name in list(state):
        if name.endswith("weight_packed"):
            _unpack_words(state, name.removesuffix("_packed"))
    return state


def dequantize(state: State, settings: Settings) -> State:
    state, is_quantized = dict(state), settings.is_simulated
    for name in [name for name, tensor in state.items() if tensor.dtype in _FP8 + _INT8]:
        if f"{name}_scale" in state or f"{name}_scale_inv" in state:
            state[name], is_quantized = _scaled(state, name, settings), True
    for name, tensor in list(state.items()):
        is_stale = settings.is_simulated and _OF_WEIGHTS.fullmatch(name)
        is_integer = tensor.dtype in (*_INT8, torch.int32) and tensor.ndim > 1
        if is_stale or (is_quantized and _OF_ACTIVATIONS.fullmatch(name)):
            del state[name]
        elif tensor.dtype in _FP8 or (is_integer and _WEIGHT.fullmatch(name)):
            raise ZeroskipError(
                f"{name!r} is {tensor.dtype}, with no {name.rpartition('.')[2]}_scale to bring it back to "
                f"floating point. {_REMEDY}"
            )
    return state


def _unpack_words(state: State, name: str) -> None:
    """compressed-tensors' `pack-quantized`: four values to an int32, each raised by 128."""

    def unpacked(words: Tensor, count: int) -> Tensor:
        if words.dtype != torch.int32 or words.ndim < 2 or count < 1 or words.shape[-1] != -(-count // 4):
            raise ZeroskipError(f"'{name}_packed' is not packed as plain 8-bit values. {_REMEDY}")
        return (
            (words.flatten().view(torch.uint8) ^ 128)
            .view(torch.int8)
            .view(*words.shape[:-1], -1)[..., :count]
        )

    words, shape = state.pop(f"{name}_packed"), state.pop(f"{name}_shape", torch.zeros(0))
    state[name] = unpacked(words, int(shape[-1]) if shape.ndim == 1 and len(shape) == words.ndim > 0 else 0)
    zero_point, rows = state.get(f"{name}_zero_point"), words.shape[-2]
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.ndim > 1:
        state[f"{name}_zero_point"] = unpacked(zero_point.mT, rows).mT


def _scaled(state: State, name: str, settings: Settings) -> Tensor:
    """Despite its name, a `scale_inv` multiplies too. Beside integers it means pairs of 4-bit floats."""
    is_inverse = f"{name}_scale_inv" in state
    weight, scale = state[name], state.pop(f"{name}_scale_inv" if is_inverse else f"{name}_scale")
    is_plain = scale.is_floating_point() and scale.itemsize > 1 and (weight.dtype in _FP8 or not is_inverse)
    further = [f"{name}_{part}" for part in ("scale", "scale_2", "global_scale", "g_idx")]
    if not is_plain or weight.ndim < 2 or any(key in state for key in further):
        raise ZeroskipError(f"{name!r} has an unsupported quantization. {_REMEDY}")
    weight = weight.float()
    if (zero_point := state.pop(f"{name}_zero_point", None)) is not None:
        weight -= _spread(name, zero_point, weight.shape, settings)
    return weight.mul_(_spread(name, scale, weight.shape, settings)).to(scale.dtype)


def _spread(name: str, factors: Tensor, shape: torch.Size, settings: Settings) -> Tensor:
    """Factors belong to the whole weight, to rows, to runs of columns or to blocks. The result broadcasts."""
    grid = factors.float()
    if grid.numel() == 1 or grid.shape == shape[:1]:
        return grid.reshape(-1, *[1] * (len(shape) - 1))
    if grid.ndim == len(shape) and grid.numel():
        trivial = [count in (1, size) for count, size in zip(grid.shape, shape, strict=True)]
        if all(trivial):
            return grid
        if all(trivial[:-2]) and (block := _block(shape[-2:], grid.shape[-2:], settings)):
            rows, columns = (torch.arange(size) // side for size, side in zip(shape[-2:], block, strict=True))
            return grid[..., rows, :][..., columns]
    raise ZeroskipError(
        f"{name!r} has the shape {list(shape)} and scales of {list(factors.shape)}, and it is not clear "
        "which block each is for. Keep the config.json that it was saved with beside it."
    )


def _block(shape: torch.Size, grid: torch.Size, settings: Settings) -> tuple[int, ...] | None:
    """The last block may be cut short, so that the shapes alone do not always tell."""
    even = tuple(max(1, size // count) for size, count in zip(shape, grid, strict=True))
    usual = ((_USUAL_BLOCK, _USUAL_BLOCK), (1, _USUAL_BLOCK))
    fitting = {
        tuple(map(min, block, shape))
        for block in settings.blocks or (even, *usual)
        if all(-(-size // side) == count for size, side, count in zip(shape, block, grid, strict=True))
    }
    return fitting.pop() if len(fitting) == 1 and (settings.blocks or even in fitting) else None
