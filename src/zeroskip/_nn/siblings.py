"""Lets layers that read one tensor, such as q, k and v, share work without a captured graph."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from zeroskip._formats import StoredWeight
from zeroskip._formats.stacking import stack_in_place
from zeroskip._kernels.layout import Layout
from zeroskip._ops.compiled import to_layout
from zeroskip._ops.operation import Operation


class _Relay:
    """Each reader hands a result on to the next, if that reads the same tensor. The last lets go of it."""

    def __init__(self, readers: int) -> None:
        self._readers = readers
        self._thread = threading.local()
        self.held: Any = None

    def take(self, x: Tensor, place: int) -> Any:
        source, result, turn = getattr(self._holder(), "held", None) or (None, None, None)
        return result if source is x and turn == (place, _version(x)) else None

    def hand_on(self, x: Tensor, place: int, result: Any) -> None:
        is_wanted = place + 1 < self._readers and result is not None
        self._holder().held = (x, result, (place + 1, _version(x))) if is_wanted else None

    def _holder(self) -> Any:
        # The compiler cannot follow a thread's own storage, and leaves none of this in what it makes.
        return self if is_compiling() else self._thread


def _version(x: Tensor) -> int | None:
    return None if is_compiling() or x.is_inference() else x._version


class SharedInput(_Relay):
    """One conversion of the input for all the layers."""

    def __init__(self, readers: int, layout: Layout, is_linear: bool) -> None:
        super().__init__(readers)
        self._layout, self._is_linear = layout, is_linear

    def converted(self, x: Tensor, place: int) -> Tensor:
        if not self._is_linear and x.ndim != 4:
            return x
        converted = self.take(x, place)
        if converted is None:
            converted = to_layout(x, self._layout, is_linear=self._is_linear)
        self.hand_on(x, place, converted)
        return converted

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, (self._readers, self._layout, self._is_linear)


class SharedProduct(_Relay):
    """One launch for all the layers, on a single token: only then is each share of its output contiguous."""

    def __init__(self, weights: Sequence[StoredWeight], kernel: str) -> None:
        super().__init__(len(weights))
        self._weights = list(weights)
        self.heights = [weight.shape[0] for weight in weights]
        self.stacked = stack_in_place(weights) if weights else None
        self.operation = Operation(layout="standard", kernel=kernel)

    def dissolve(self) -> None:
        """For when one of the layers gets another weight. Each then runs by itself."""
        self._weights, self.stacked = [], None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedProduct, (self._weights, self.operation.kernel)
