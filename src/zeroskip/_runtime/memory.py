"""The shortest ways to PyTorch's allocator and to a tensor's bytes, for calls that are bound by the host."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from zeroskip._runtime.streams import current_device
from zeroskip._runtime.subclass import likeness_check

keeper = ContextVar[list[Tensor] | None]("keeper", default=None)
"""A list that gets the tensors which `tensor_maker` makes on a CPU, since no dispatch mode sees those."""


def tensor_maker(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Gives `torch.empty_strided` of these, on a CPU or the current GPU in half the time."""
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # What the code that torch.compile writes allocates with.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if device.type not in ("cpu", "cuda") or direct is None:
        return anywhere
    sizes, steps, index = tuple(shape), tuple(strides), device.index

    def on_cpu() -> Tensor:
        tensor = direct(sizes, steps, dtype)
        if (kept := keeper.get()) is not None:
            kept.append(tensor)
        return tensor

    if device.type == "cpu":
        return on_cpu
    return lambda: direct(sizes, steps, dtype) if current_device() == index else anywhere()


class ValueSnapshot:
    """The bytes of some vectors on a CPU, which it reads where they lie and does not keep alive."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        self._are_alike, self._addresses = likeness_check(*vectors), list(map(Tensor.data_ptr, vectors))
        spans = [
            ((len(each) - 1) * each.stride(0) + 1) * each.itemsize if len(each) else 0 for each in vectors
        ]
        self._memories = [
            memoryview((ctypes.c_char * span).from_address(address))
            for span, address in zip(spans, self._addresses, strict=True)
        ]
        self._values = b"".join(self._memories)

    def holds_for(self, vectors: Sequence[Tensor]) -> bool:
        is_same_memory = list(map(Tensor.data_ptr, vectors)) == self._addresses and self._are_alike(*vectors)
        return is_same_memory and b"".join(self._memories) == self._values
