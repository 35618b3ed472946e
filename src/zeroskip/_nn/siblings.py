"""Lets layers that read one tensor, such as q, k and v, share its conversion without a captured graph."""

import threading
from typing import Any

from torch import Tensor

from zeroskip._kernels.layout import Layout
from zeroskip._ops.compiled import to_layout


class SharedInput:
    """The first layer converts, the others reuse the result in turn, and the last lets go of it."""

    def __init__(self, readers: int, layout: Layout, is_linear: bool) -> None:
        self._settings = readers, layout, is_linear
        self._thread = threading.local()

    def converted(self, x: Tensor, place: int) -> Tensor:
        readers, layout, is_linear = self._settings
        if not is_linear and x.ndim != 4:
            return x
        source, converted, turn = getattr(self._thread, "held", None) or (None, x, 0)
        version = None if x.is_inference() else x._version
        if source is not x or turn != (place, version):
            converted = to_layout(x, layout, is_linear=is_linear)
        self._thread.held = (x, converted, (place + 1, version)) if place + 1 < readers else None
        return converted

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, self._settings
