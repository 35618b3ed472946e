"""What `accelerate` was asked for, as a file keeps it. An example is described by its shapes alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import Arguments

MOST_ELEMENTS = 2**30
"""In all the tensors of one example."""
_MOST_TOKENS = 2**20
_MOST_SIZES = 64


class Request(NamedTuple):
    goal: str
    cuda_graph: bool | None
    compile: bool
    example: Any = None
    tune_for: Sequence[Any] = ()

    @classmethod
    def from_manifest(cls, saved: Any) -> "Request":
        if saved["goal"] not in ("speed", "memory"):
            raise ValueError("an unknown goal")
        cuda_graph = None if saved["cuda_graph"] is None else bool(saved["cuda_graph"])
        sizes = list(saved["tune_for"])[:_MOST_SIZES]
        return cls(saved["goal"], cuda_graph, bool(saved.get("compile", True)), saved["example"], sizes)

    def stand_ins(self, device: torch.device, dtype: torch.dtype | None) -> tuple[Arguments, list[Any]]:
        """For the example and the further sizes. They steer the timing, and never the results."""
        if self.example is None or device.type == "meta":
            raise ZeroskipError("there is no example to run.")
        try:
            return _make_example(self.example, device, dtype), [
                size if type(size) is int else _make_example(size, device, dtype)
                for size in self.tune_for
                if size is not None and (type(size) is not int or 0 < size <= _MOST_TOKENS)
            ]
        except (ValueError, TypeError, LookupError, RuntimeError, ArithmeticError) as error:
            raise ZeroskipError(f"the saved example could not be made: {error}.") from error


class _UndescribableError(Exception):
    pass


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_example(example: Arguments) -> dict[str, Any] | None:
    """Plain values for JSON, with none of the example's data. None if its arguments hold other objects.

    A keyword argument that does, such as a cache of keys and values, is taken to be optional and left out.
    """
    args, kwargs = example
    described = {key: found for key, value in kwargs.items() if (found := _try_describe(value))}
    return (positional := _try_describe(args)) and {"tuple": [positional, {"dict": described}]}


def _try_describe(value: Any) -> dict[str, Any] | None:
    try:
        return _describe(value)
    except _UndescribableError:
        return None


def _describe(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor) and not value.is_nested:
        # An attention mask of zeros would hide every token, and an index above 1 might be out of range.
        is_one = not (value.is_floating_point() or value.is_complex()) and bool((value > 0).any())
        is_padding = value.dtype == torch.bool and 2 * int(value.sum()) < value.numel()
        fill, order = int(is_one and not is_padding), list(range(value.ndim))
        if not value.is_contiguous():
            order.sort(key=lambda axis: -value.stride()[axis])
        return {"tensor": list(value.shape), "dtype": dtype_name(value.dtype), "order": order, "fill": fill}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item) for key, item in value.items()}}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_describe(item) for item in value]}
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return {"value": value}
    raise _UndescribableError


def _make_example(description: Any, device: torch.device, dtype: torch.dtype | None) -> Arguments:
    """Raises ValueError, TypeError, KeyError or RuntimeError for a description that makes no sense."""
    room = MOST_ELEMENTS
    generator = torch.Generator(device).manual_seed(0)

    def make(item: Any) -> Any:
        nonlocal room
        if "tensor" in item:
            room -= abs(math.prod(int(size) for size in item["tensor"]))
            if room < 0:
                raise ValueError(f"the example has more than {MOST_ELEMENTS} elements")
            if not isinstance(own := vars(torch).get(item["dtype"]), torch.dtype):
                raise ValueError(f"{item['dtype']!r} is not a dtype")
            kind = dtype if dtype is not None and own.is_floating_point else own
            tensor = torch.empty_permuted(item["tensor"], item["order"], dtype=kind, device=device)
            if own.is_floating_point:
                return tensor.normal_(generator=generator)
            return tensor.fill_(item["fill"])
        if "dict" in item:
            return {key: make(each) for key, each in dict(item["dict"]).items()}
        if "value" in item:
            return item["value"]
        return tuple(map(make, item["tuple"])) if "tuple" in item else list(map(make, item["list"]))

    args, kwargs = make(description)
    return tuple(args), dict(kwargs)
