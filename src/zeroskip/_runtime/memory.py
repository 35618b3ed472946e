"""PyTorch's allocator by its shortest ways in. A small layer's call is bound by the host."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from zeroskip._runtime.streams import current_device


def tensor_maker(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Gives `torch.empty_strided` of these, on the current GPU in half the time."""
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # What the code that torch.compile writes allocates with.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return anywhere
    sizes, steps, index = tuple(shape), tuple(strides), device.index
    return lambda: direct(sizes, steps, dtype) if current_device() == index else anywhere()
