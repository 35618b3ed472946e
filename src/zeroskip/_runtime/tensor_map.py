"""Describes tensors to TMA, the Tensor Memory Accelerator of Hopper."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from zeroskip._runtime.launch import in_context
from zeroskip._runtime.nvrtc import checked

TensorMap = Callable[[int], bytes]
"""Gives the descriptor of a tensor of one shape that starts at an address."""

NO_TENSOR = bytes(128)

# PyTorch's allocator hands out the same few addresses again and again.
_REMEMBERED_ADDRESSES = 32


class Extent(NamedTuple):
    """A tensor's axes, fastest first. Reads outside it give zeros, and writes there are dropped."""

    sizes: Sequence[int]
    strides: Sequence[int]
    """In elements, of every axis but the first. Each is a multiple of 16 bytes."""
    element_bytes: int = 2


def box_map(device: torch.device, extent: Extent, box: Sequence[int], *, swizzle: int) -> TensorMap:
    """Copies boxes. `swizzle` is the bytes of a box's row in shared memory, or 0 for a plain copy."""
    from cuda.bindings import driver

    shape = [driver.cuuint32_t(size) for size in box], [driver.cuuint32_t(1) for _ in box]
    return _map(driver.cuTensorMapEncodeTiled, device, extent, shape, swizzle)


def window_map(
    device: torch.device,
    extent: Extent,
    *,
    first: Sequence[int],
    last: Sequence[int],
    steps: Sequence[int],
    pixels: int,
    row_bytes: int,
) -> TensorMap:
    """Copies `row_bytes` at `pixels` successive window corners of a (channel, column, row, sample) tensor.

    In (column, row), corners go by `steps` from `first` to `last`, which counts from the image's last pixel.
    """
    from cuda.bindings import driver

    channels = row_bytes // extent.element_bytes
    shape = list(first), list(last), channels, pixels, [driver.cuuint32_t(step) for step in (1, *steps, 1)]
    return _map(driver.cuTensorMapEncodeIm2col, device, extent, shape, row_bytes)


def _map(encode: Any, device: torch.device, extent: Extent, shape: Sequence[Any], swizzle: int) -> TensorMap:
    from cuda.bindings import driver

    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * extent.element_bytes}")
    sizes = [driver.cuuint64_t(size) for size in extent.sizes]
    strides = [driver.cuuint64_t(stride * extent.element_bytes) for stride in extent.strides]
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @lru_cache(_REMEMBERED_ADDRESSES)
    def at(address: int) -> bytes:
        with in_context(device):
            descriptor = checked(encode(kind, len(sizes), address, sizes, strides, *shape, *options))
        return ctypes.string_at(descriptor.getPtr(), len(NO_TENSOR))

    return at
