"""The compiled kernels, and the structures of layer.h."""

import ctypes
import threading
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Epilogue, Step
from zeroskip._runtime import native

SOURCE = Path(__file__).with_name("kernels.c")

ACTIVATIONS = (None, "relu", "relu6", "hardswish", "gelu", "gelu_tanh", "silu")
"""As activation.h numbers them. Only a CPU fuses relu6 and hardswish."""

LEAST_WORK = 20_000
"""Waking a thread takes about as long as this many multiplies of a vector."""

_ENTRIES = ("run_layer", "run_one_token", "run_depthwise", "run_direct", "run_pool")
_compiling = threading.Lock()


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


_Strides = ctypes.c_int64 * 4


class Layer(ctypes.Structure):
    _fields_ = (
        *_fields(_Strides, "x y residual"),
        *_fields(ctypes.c_int64, "x_span height width stride_y stride_x activation"),
        *_fields(ctypes.c_int64, "batch line_height line_width samples_run_fastest rows"),
        *_fields(ctypes.c_int64, "tile_rows tile_vectors row_tiles line_tiles copies panel_rows"),
        *_fields(ctypes.c_void_p, "copy_shifts row_shifts"),
        *_fields(ctypes.c_int64, "groups channels block_channels blocks"),
        *_fields(ctypes.c_int64, "share kinds reach chunk_slices chunks chunks_at_once"),
        *_fields(ctypes.c_void_p, "output_rows starts runs places values"),
        *_fields(ctypes.c_int64, "grain"),
    )


class OneToken(ctypes.Structure):
    _fields_ = (
        *_fields(_Strides, "x y residual"),
        *_fields(ctypes.c_int64, "features activation share paired reordered bands"),
        *_fields(ctypes.c_void_p, "orders output_rows starts places values"),
        *_fields(ctypes.c_int64, "grain"),
    )


class ChannelsLast(ctypes.Structure):
    _fields_ = (
        *_fields(_Strides, "x y residual"),
        *_fields(ctypes.c_int64, "batch channels height width filters output_height output_width"),
        *_fields(ctypes.c_int64, "filter_height filter_width stride_y stride_x padding_y padding_x"),
        *_fields(ctypes.c_int64, "dilation_y dilation_x activation"),
        *_fields(ctypes.c_void_p, "weights offsets"),
        *_fields(ctypes.c_int64, "grain"),
    )


class Pool(ctypes.Structure):
    _fields_ = _fields(
        ctypes.c_int64, "planes height width depth pooled_height pooled_width size stride padding grain"
    )


def why_unavailable() -> str | None:
    """Compiles the kernels if need be. Warns the first time that it finds they cannot run."""
    library = _library()
    return library if isinstance(library, str) else None


def native_step(entry: str, kind: type[ctypes.Structure], **fields: int | Tensor | Strided | None) -> Step:
    """A call of one entry, with the fields of its structure. The step keeps their tensors alive."""
    structure = kind(**{name: _in_c(value) for name, value in fields.items() if value is not None})
    structure.tensors = [value for value in fields.values() if isinstance(value, Tensor)]
    function, plan = getattr(_library(), entry), ctypes.byref(structure)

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
            raise MemoryError("the CPU kernels found no memory for their scratch space")

    return step


def _in_c(value: int | Tensor | Strided) -> Any:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return value.data_ptr()
    return _Strides(*value.strides) if isinstance(value, Strided) else value


def _library() -> ctypes.CDLL | str:
    with _compiling:
        return _load(native.instruction_set())


@cache
def _load(target: native.InstructionSet) -> ctypes.CDLL | str:
    try:
        library = native.load(SOURCE, target)
        if library.initialize(native.torch_parallel_for()):
            raise native.NativeError("the process has no thread-local storage left")
    except native.NativeError as error:
        warnings.warn(f"zeroskip runs dense on this CPU, since {error}.", stacklevel=1)
        return str(error)
    for entry in _ENTRIES:
        getattr(library, entry).argtypes = [ctypes.c_void_p] * 6
    return library
