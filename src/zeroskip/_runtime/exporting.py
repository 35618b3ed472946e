"""The private parts of PyTorch that it takes to compute a constant while a model is being exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_core: Any = torch._C


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Operations on real tensors run for real, and neither torch.export nor TorchScript records them."""
    state = _core._get_tracing_state()
    _core._set_tracing_state(None)
    try:
        with _core.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            yield
    finally:
        _core._set_tracing_state(state)


def real_tensor(tensor: Tensor) -> Tensor | None:
    """The tensor that torch.export's fake one stands for, if that can be told. A real one is its own."""
    if (mode := getattr(tensor, "fake_mode", None)) is None:
        return tensor
    try:
        converter = mode.fake_tensor_converter.meta_converter
        pairs = converter.describer.lookup_tensor.items()
        return next((real for real, key in pairs if converter.tensor_memo.get(key) is tensor), None)
    except AttributeError:  # Another version of PyTorch.
        return None
