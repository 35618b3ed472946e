"""What a CUDA graph is to a GPU: one run of a function is recorded, and then repeated without its Python.

On a token or two, the Python around a kernel takes about as long as the kernel.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.library import NativeCall
from zeroskip._runtime.memory import keeper
from zeroskip._runtime.subclass import DispatchMode, is_written_in_place, on_this_thread

Result = TypeVar("Result")

_MOST_ARGUMENTS = 12  # As in kernels.c.
# No tensor is freed. A run that needs more, as by unpacking its weights, gains nothing anyway.
_MOST_BYTES = 2**27
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


def replaying(function: Callable[[], Result]) -> Callable[[], Result]:
    """Its first call may plan, the second is recorded, and the others do the same to the same memory.

    The function's Python must not depend on a tensor's values, and its inputs must stay where they are.
    """

    def results() -> Iterator[Result]:
        yield function()
        recorder = _Recorder()
        with on_this_thread(recorder), _set(library.listener, recorder.calls), _set(keeper, recorder.tensors):
            result = function()
        yield result
        while not recorder.is_repeatable or library.why_unavailable():
            yield function()
        calls: list[Callable[[], object]] = []
        for is_native, group in itertools.groupby(recorder.calls, lambda call: isinstance(call, NativeCall)):
            some = list(group)
            calls += [_as_one_call(some)] if is_native else some
        while True:
            for call in calls:
                call()
            yield result

    return results().__next__


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.is_repeatable, self.tensors, self._bytes = True, list[Tensor](), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        with _set(library.listener, None):  # An op is repeated as a whole, with any kernel that it calls.
            result = call()
        self.is_repeatable = self.is_repeatable and self._noted(op, call, _as_list(result))
        if not self.is_repeatable:
            self.calls.clear()
            self.tensors.clear()
        return result

    def _noted(self, op: Any, call: partial[Any], outputs: list[Any]) -> bool:
        if (name := op.overloadpacket.__name__) == "detach_":
            return True
        if not _UNREPEATABLE.isdisjoint(op.tags) or not all(map(_is_plain, outputs)):
            return False
        self.tensors += outputs
        if is_written_in_place(op):
            self.calls.append(call)
        elif name == "lift_fresh":  # Of torch.tensor.
            self.calls.append(partial(_write, outputs[0].clone().detach, outputs))
        elif not _are_views(outputs, call.args):
            self._bytes += sum(each.nbytes for each in outputs)
            self.calls += [] if name in _ALLOCATIONS else [partial(_write, call, outputs)]
        return self._bytes <= _MOST_BYTES


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _are_views(outputs: list[Tensor], args: tuple[Any, ...]) -> bool:
    memories = [each.untyped_storage() for given in args for each in _as_list(given) if _is_plain(each)]
    return all(any(output.untyped_storage() is each for each in memories) for output in outputs)


def _write(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, new in zip(outputs, _as_list(call()), strict=True):
        output.copy_(new)


def _as_one_call(calls: list[NativeCall]) -> Callable[[], None]:
    row = ctypes.c_void_p * (1 + _MOST_ARGUMENTS)
    table = (row * len(calls))(*(row(*map(_address, (entry, *given))) for entry, given in calls))
    run = library.entry_named("run_calls")

    def call() -> None:
        if run(table, len(table)):
            raise MemoryError(library.NO_SCRATCH)

    return call


def _address(value: Any) -> int | None:
    return value if value is None or isinstance(value, int) else ctypes.cast(value, ctypes.c_void_p).value
