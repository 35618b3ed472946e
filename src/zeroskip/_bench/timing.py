"""Times calls whose data does not sit in the cache, under the settings that a fair comparison needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from rich.table import Table

from zeroskip._report import table
from zeroskip._runtime.timer import Call, copies_to_overflow_cache, microseconds

_MOST_COPIES = 400
_REPEATS = 11


def copies_for(nbytes: int, device: torch.device) -> int:
    return copies_to_overflow_cache(nbytes, device, _MOST_COPIES)


def cold_microseconds(calls: Sequence[Call], device: torch.device) -> float:
    """The time of one call. On a GPU each call writes an output of its own."""
    if device.type != "cuda":
        return microseconds(calls, device, _REPEATS)
    # A freed output would be handed to the next call, which would then write into the cache.
    outputs: list[object] = []
    keeping = [partial(lambda call: outputs.append(call()), call) for call in calls]
    return microseconds(keeping, device, _REPEATS)


@contextmanager
def float32_precision(*, tf32: bool) -> Iterator[None]:
    """Sets whether products and convolutions may round float32 to TF32."""
    # Not `fp32_precision`: after that is set, PyTorch's compiler raises when it reads these.
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with _setting(matmul, "allow_tf32", tf32), _setting(cudnn, "allow_tf32", tf32):
        yield


def cudnn_search(enabled: bool) -> AbstractContextManager[None]:
    """Sets whether cuDNN times its algorithms. PyTorch keeps its first choice for a shape, timed or not."""
    return _setting(torch.backends.cudnn, "benchmark", enabled)


def without_cudnn() -> AbstractContextManager[None]:
    """For a check, which must not choose the algorithm that the baseline then gets."""
    return _setting(torch.backends.cudnn, "enabled", False)


@contextmanager
def _setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def times_table(headers: Sequence[str], rows: Iterable[tuple[Any, ...]], dense: float) -> Table:
    """Each row ends in its microseconds, to which the speed-up over `dense` is added."""
    figures = "Time, us", "Speed-up"
    cells = [(*names, f"{time:,.1f}", f"{dense / time:.2f}x") for *names, time in rows]
    return table((*headers, *figures), cells, right=figures)
