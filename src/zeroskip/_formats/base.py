"""What every packed format has in common."""

import math
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._patterns import Pattern, from_matrix

T = TypeVar("T")


class PackedWeight(ABC):
    """A Linear or Conv2d weight without its zeros, as `pack` returns it. It never changes."""

    _format: ClassVar[str]
    """The name that files give this format."""
    _part_names: ClassVar[tuple[str, ...]]
    """The tensors that hold it. `values` is the only one in floating point."""
    _by_handle: ClassVar["weakref.WeakValueDictionary[str, PackedWeight]"] = weakref.WeakValueDictionary()
    """Every live weight, so that compiled code can name one."""

    def __init__(self, shape: Sequence[int], pattern: Pattern, parts: Mapping[str, Tensor]) -> None:
        self.shape = torch.Size(shape)
        self._pattern = pattern
        self._parts = dict(parts)
        self._derived: dict[Hashable, Any] = {}
        self._plans: dict[Hashable, Any] = {}
        self._frugal = False
        """Whether a family leaves out the configurations that would hold it twice."""
        self._handle = uuid.uuid4().hex
        self._by_handle[self._handle] = self

    @property
    def pattern(self) -> str:
        return str(self._pattern)

    @property
    def dtype(self) -> torch.dtype:
        return self._parts["values"].dtype

    @property
    def device(self) -> torch.device:
        return self._parts["values"].device

    @property
    def nbytes(self) -> int:
        """Bytes of values and indices."""
        return sum(part.nbytes for part in self._parts.values())

    @property
    def sparsity(self) -> float:
        """The share of the dense weight that is zero."""
        return 1 - int(self._parts["values"].count_nonzero()) / self.shape.numel()

    def to_dense(self) -> Tensor:
        return from_matrix(self._to_matrix(), self.shape)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves or casts the weight, with the arguments of `Tensor.to`."""
        values = self._parts["values"].to(*args, **kwargs)
        if values is self._parts["values"]:
            return self
        if not values.is_floating_point():
            raise ZeroskipError(f"a packed weight must stay floating point, so it cannot be {values.dtype}.")
        indices = {name: part.to(values.device) for name, part in self._parts.items() if name != "values"}
        moved = type(self)(self.shape, self._pattern, {**indices, "values": values})
        moved._frugal = self._frugal
        return moved

    def __repr__(self) -> str:
        return f"PackedWeight({self.pattern}, shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans and derived tensors hold addresses, so a copy makes its own.
        return type(self), (tuple(self.shape), self._pattern, self._parts), {"_frugal": self._frugal}

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])

    def _derive(self, key: Hashable, build: Callable[[], T]) -> T:
        """A kernel's own arrangement of this weight, built once."""
        if key not in self._derived:
            on_gpu = self.device.type == "cuda"
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise ZeroskipError("this layer has not run yet. Call it once before capturing a CUDA graph.")
            with torch.inference_mode(False), torch.no_grad():
                built = build()
            if on_gpu:
                torch.cuda.current_stream(self.device).synchronize()  # Other streams will read it.
            self._derived.setdefault(key, built)
        return self._derived[key]

    def _resident_bytes(self) -> int:
        """`nbytes`, plus the tensors that kernels have derived."""
        own = {part.untyped_storage().data_ptr() for part in self._parts.values()}
        return self.nbytes + sum(size for address, size in self._storages().items() if address not in own)

    def _storages(self) -> dict[int, int]:
        """The bytes at each address."""
        held: list[Any] = list(self._parts.values())
        for derived in self._derived.values():
            held += derived if isinstance(derived, tuple) else [derived]
        storages = [each.untyped_storage() for each in held if isinstance(each, Tensor)]
        inner = [item for each in held if isinstance(each, PackedWeight) for item in each._storages().items()]
        return dict(inner) | {storage.data_ptr(): storage.nbytes() for storage in storages}

    def _require(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        part = self._parts[name]
        if part.dtype != dtype or part.shape != tuple(shape):
            raise ZeroskipError(
                f"'{name}' is {part.dtype} {list(part.shape)} and should be {dtype} {list(shape)}"
            )
        return part

    @abstractmethod
    def _to_matrix(self) -> Tensor:
        """The dense [rows, columns] matrix, made without waiting for the device."""

    @abstractmethod
    def _validate(self) -> None:
        """Raises unless every kernel can trust every index."""
