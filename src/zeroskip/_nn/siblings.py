"""Lets layers that read one tensor, such as q, k and v, share its conversion without a captured graph."""

import threading
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from zeroskip._kernels.layout import Layout
from zeroskip._ops.compiled import to_layout


class SharedInput:
    """The first layer converts, the others reuse the result in turn, and the last lets go of it."""

    def __init__(self, readers: int, layout: Layout, is_linear: bool) -> None:
        self._settings = readers, layout, is_linear
        self._thread = threading.local()
        self.held: Any = None

    def converted(self, x: Tensor, place: int) -> Tensor:
        readers, layout, is_linear = self._settings
        if not is_linear and x.ndim != 4:
            return x
        # The compiler cannot follow a thread's own storage, and leaves none of this in what it makes.
        holder = self if is_compiling() else self._thread
        version = None if is_compiling() or x.is_inference() else x._version
        source, converted, turn = getattr(holder, "held", None) or (None, x, None)
        if source is not x or turn != (place, version):
            converted = to_layout(x, layout, is_linear=is_linear)
        holder.held = (x, converted, (place + 1, version)) if place + 1 < readers else None
        return converted

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, self._settings
