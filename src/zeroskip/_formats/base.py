"""What every packed format has in common."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.patterns import Pattern, from_matrix

T = TypeVar("T")

_serials = itertools.count()


class StoredWeight(ABC):
    """A Linear or Conv2d weight in one of the formats, with what kernels derive from it. It never changes."""

    format: ClassVar[str]
    """The name that files give this format."""
    part_names: ClassVar[tuple[str, ...]]
    """The tensors that hold it. `values` is the only one that a cast changes."""

    def __init__(
        self, shape: Sequence[int], pattern: Pattern, parts: Mapping[str, Tensor], saves_memory: bool = False
    ) -> None:
        self.shape = torch.Size(shape)
        self.pattern = pattern
        self.parts = dict(parts)
        self._derived: dict[Hashable, Any] = {}
        self.plans: dict[Hashable, Any] = {}
        self.constants: set[Hashable] = set()
        """The keys of the derived tensors that hold a number which a call gave."""
        self.saves_memory = saves_memory
        """Whether a family leaves out the configurations that would hold it twice."""
        self.serial = next(_serials)
        """Unlike an address, it is never used again."""

    @property
    def is_sparse(self) -> bool:
        return self.pattern.kind != "dense"

    @property
    def rounds_input(self) -> bool:
        """Whether its product has both operands in eight bits."""
        return False

    @property
    def dtype(self) -> torch.dtype:
        return self.parts["values"].dtype

    @property
    def device(self) -> torch.device:
        return self.parts["values"].device

    @property
    def nbytes(self) -> int:
        """Bytes of values and indices."""
        return sum(part.nbytes for part in self.parts.values())

    @property
    def sparsity(self) -> float:
        """The share of the dense weight that is zero."""
        return 1 - count_nonzero(self.parts["values"]) / self.shape.numel()

    def to_dense(self) -> Tensor:
        return from_matrix(self.to_matrix(), self.shape)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves or casts the weight, with the arguments of `Tensor.to`."""
        with torch.inference_mode(False):
            values = self.parts["values"].to(*args, **kwargs)
            parts = {name: part.to(values.device) for name, part in self.parts.items() if name != "values"}
        if values is self.parts["values"]:
            return self
        return type(self)(self.shape, self.pattern, {**parts, "values": values}, self.saves_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans and derived tensors hold addresses, so a copy makes its own.
        return type(self), (tuple(self.shape), self.pattern, self.parts, self.saves_memory)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])

    def derive(self, key: Hashable, build: Callable[[], T]) -> T:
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

    def resident_bytes(self) -> int:
        """`nbytes`, plus the tensors that kernels have derived."""
        own = {part.untyped_storage().data_ptr() for part in self.parts.values()}
        return self.nbytes + sum(size for address, size in self._storages().items() if address not in own)

    def _storages(self) -> dict[int, int]:
        """The bytes at each address."""
        held: list[Any] = list(self.parts.values())
        for derived in self._derived.values():
            held += derived if isinstance(derived, tuple) else [derived]
        storages = [each.untyped_storage() for each in held if isinstance(each, Tensor)]
        inner = [item for each in held if isinstance(each, StoredWeight) for item in each._storages().items()]
        return dict(inner) | {storage.data_ptr(): storage.nbytes() for storage in storages}

    def require(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        part = self.parts[name]
        if part.dtype != dtype or part.shape != tuple(shape):
            raise ZeroskipError(
                f"'{name}' is {part.dtype} {list(part.shape)} and should be {dtype} {list(shape)}"
            )
        return part

    @abstractmethod
    def to_matrix(self) -> Tensor:
        """The dense [rows, columns] matrix, made without waiting for the device."""

    @abstractmethod
    def validate(self) -> None:
        """Raises unless every kernel can trust every index."""
