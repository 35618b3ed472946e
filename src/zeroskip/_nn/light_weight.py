"""The `.weight` of a packed layer: it has the shape, dtype and device of the dense one, and no memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._nn.route import run_like_torch
from zeroskip._ops.operation import Operation

READ_ONLY = (
    "the weight of a packed layer cannot be changed in place. Use load_state_dict, or change the model "
    "that zeroskip.to_dense gives back and accelerate it again."
)


class LightWeight(Tensor):
    """`F.linear` runs it packed. Anything else that needs its values unpacks it for that call."""

    _packed: StoredWeight
    _transposed: bool

    @staticmethod
    def __new__(cls, packed: StoredWeight, transposed: bool) -> "LightWeight":
        shape = packed.shape[::-1] if transposed else packed.shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=packed.dtype, device=packed.device)
        weight._packed, weight._transposed = packed, transposed
        return weight

    def __init__(self, packed: StoredWeight, transposed: bool) -> None:
        pass

    def unpacked(self) -> Tensor:
        dense = self._packed.to_dense()
        return dense.t().contiguous() if self._transposed else dense

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._packed)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return LightWeight, (self._packed, self._transposed)

    def __deepcopy__(self, memo: Any) -> "LightWeight":
        return LightWeight(self._packed, self._transposed)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, weight = given["input"], given["weight"]
            if isinstance(weight, cls) and not weight._transposed and not isinstance(x, cls):
                operation = Operation(layout="standard")
                return run_like_torch(operation, x, weight._packed, None, given.get("bias"), None)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise ZeroskipError(READ_ONLY)
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            return func(args[0].unpacked(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return LightWeight(args[0]._packed, args[0]._transposed)
        if func._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise ZeroskipError(READ_ONLY)
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)
