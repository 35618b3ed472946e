"""Times calls whose data does not sit in the cache, under the settings that a fair comparison needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from zeroskip._runtime.timer import Call, copies_to_overflow_cache, microseconds

_MOST_COPIES = 400
_REPEATS = 11


def copies_for(nbytes: int, device: torch.device) -> int:
    return copies_to_overflow_cache(nbytes, device, _MOST_COPIES)


def cold_microseconds(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of one call. On a GPU each call writes an output of its own."""
    if device.type != "cuda":
        return microseconds(calls, device, _REPEATS)
    # A freed output would be handed to the next call, which would then write into the cache.
    outputs: list[object] = []

    def keeping(call: Call) -> Callable[[], None]:
        return lambda: outputs.append(call())

    return microseconds([keeping(call) for call in calls], device, _REPEATS)


@contextmanager
def library_settings(*, tf32: bool, search: bool) -> Iterator[None]:
    """Sets whether float32 may be rounded to TF32, and whether cuDNN times its algorithms."""
    precision = "tf32" if tf32 else "ieee"
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for owner, name, value in (
            (torch.backends.cuda.matmul, "fp32_precision", precision),
            (cudnn.conv, "fp32_precision", precision),
            (cudnn, "benchmark", search),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
