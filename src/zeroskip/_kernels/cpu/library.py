"""The compiled kernels, and the structures of layer.h."""

import ctypes
import threading
import warnings
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._runtime import native

SOURCE = Path(__file__).with_name("kernels.c")

ACTIVATIONS = (None, "relu", "relu6", "hardswish", "gelu", "gelu_tanh", "silu")
"""As activation.h numbers them. Only a CPU fuses relu6 and hardswish."""

LEAST_WORK = 20_000
"""Waking a thread takes about as long as this many multiplies of a vector."""

WORK_OF_A_BYTE = 0.25
"""Of a weight that comes from memory, in the same multiplies."""

NO_SCRATCH = "the CPU kernels found no memory for their scratch space"

_ENTRIES = ("run_layer", "run_one_token", "run_depthwise", "run_direct", "run_pool")
compiling = threading.Lock()


class NativeCall(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]


listener = ContextVar[list[NativeCall] | None]("listener", default=None)
"""A list that gets this thread's calls of every library's entries."""


def named(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


Strides = ctypes.c_int64 * 4


class Layer(ctypes.Structure):
    _fields_ = (
        *named(Strides, "x y residual"),
        *named(ctypes.c_int64, "x_span height width stride_y stride_x activation"),
        *named(ctypes.c_int64, "batch line_height line_width samples_run_fastest rows"),
        *named(ctypes.c_int64, "tile_rows tile_vectors row_tiles line_tiles copies panel_rows"),
        *named(ctypes.c_void_p, "copy_shifts row_shifts"),
        *named(ctypes.c_int64, "groups channels block_channels blocks"),
        *named(ctypes.c_int64, "share kinds reach chunk_slices chunks chunks_at_once"),
        *named(ctypes.c_void_p, "output_rows starts runs places values"),
        *named(ctypes.c_int64, "grain"),
    )


class OneToken(ctypes.Structure):
    _fields_ = (
        *named(Strides, "x y residual"),
        *named(ctypes.c_int64, "features activation share paired reordered bands"),
        *named(ctypes.c_void_p, "orders output_rows starts places values"),
        *named(ctypes.c_int64, "grain"),
    )


class FewTokens(ctypes.Structure):
    _fields_ = (
        *named(Strides, "x y residual"),
        *named(ctypes.c_int64, "tokens features rows activation type plane_bytes"),
        *named(ctypes.c_void_p, "planes codes"),
        *named(ctypes.c_int64, "grain"),
    )


CONVOLUTION = (
    *named(Strides, "x y residual"),
    *named(ctypes.c_int64, "batch channels height width filters output_height output_width"),
    *named(ctypes.c_int64, "filter_height filter_width stride_y stride_x padding_y padding_x"),
    *named(ctypes.c_int64, "dilation_y dilation_x activation"),
)


def convolution_fields(problem: Problem) -> dict[str, Any]:
    stride, padding, dilation, _ = problem.convolution
    sizes = *problem.x.shape, *problem.y.shape[1:], *problem.filter, *stride, *padding, *dilation
    values = problem.x, problem.y, problem.residual, *sizes, ACTIVATIONS.index(problem.activation)
    return {name: value for (name, _), value in zip(CONVOLUTION, values, strict=True)}


class ChannelsLast(ctypes.Structure):
    _fields_ = (
        *CONVOLUTION,
        *named(ctypes.c_void_p, "weights offsets"),
        *named(ctypes.c_int64, "grain"),
    )


class Pool(ctypes.Structure):
    _fields_ = named(
        ctypes.c_int64, "planes height width depth pooled_height pooled_width size stride padding grain"
    )


def why_unavailable() -> str | None:
    """Compiles the kernels if need be. Warns the first time that it finds they cannot run."""
    library = _library()
    return library if isinstance(library, str) else None


def entry_named(name: str) -> Any:
    return getattr(_library(), name)


def native_step(entry: str, kind: type[ctypes.Structure], **fields: int | Tensor | Strided | None) -> Step:
    """A call of one entry, with the fields of its structure."""
    function, plan = entry_named(entry), plan_of(kind, **fields)

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        scale, bias, residual, _ = epilogue
        if function(
            plan,
            x.data_ptr(),
            None if scale is None else scale.data_ptr(),
            None if bias is None else bias.data_ptr(),
            None if residual is None else residual.data_ptr(),
            y.data_ptr(),
        ):
            raise MemoryError(NO_SCRATCH)

    return step


def plan_of(kind: type[ctypes.Structure], **fields: Any) -> Any:
    """A pointer to the structure, which keeps its tensors alive."""
    structure = kind(**{name: _in_c(value) for name, value in fields.items() if value is not None})
    structure.tensors = [value for value in fields.values() if isinstance(value, Tensor)]
    return ctypes.byref(structure)


def _in_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return value.data_ptr()
    return Strides(*value.strides) if isinstance(value, Strided) else value


def _library() -> ctypes.CDLL | str:
    with compiling:
        return _load(native.instruction_set())


@cache
def _load(target: native.InstructionSet) -> ctypes.CDLL | str:
    try:
        return opened(SOURCE, target, dict.fromkeys(_ENTRIES, 6) | {"run_few_tokens": 8, "run_calls": 2})
    except native.NativeError as error:
        return warned(error)


def opened(source: Path, target: native.InstructionSet, entries: dict[str, int]) -> ctypes.CDLL:
    """Each entry takes so many pointers."""
    library = native.load(source, target)
    if library.initialize(native.torch_parallel_for()):
        raise native.NativeError("the process has no thread-local storage left")
    for entry, count in entries.items():
        function = getattr(library, entry)
        function.argtypes, function.errcheck = [ctypes.c_void_p] * count, _tell_listener
    return library


def _tell_listener(result: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    if (calls := listener.get()) is not None:
        calls.append(NativeCall(function, arguments))
    return result


def warned(error: native.NativeError) -> str:
    warnings.warn(f"zeroskip runs dense on this CPU, since {error}.", stacklevel=1)
    return str(error)
