"""PyTorch's private ways to the current GPU, stream and allocator. The public ones cost microseconds."""

from typing import Any

import torch


def _bound(name: str) -> Any:
    """None in a build of PyTorch without CUDA, where nothing calls it."""
    return getattr(torch._C, f"_cuda_{name}", None)


current_device, current_stream = _bound("getDevice"), _bound("getCurrentRawStream")
enter_device, leave_device = _bound("exchangeDevice"), _bound("maybeExchangeDevice")
allocate, free = _bound("cudaCachingAllocator_raw_alloc"), _bound("cudaCachingAllocator_raw_delete")
