"""Calls the cuSPARSELt that PyTorch has loaded.

PyTorch's own operator builds a new plan for every call, which costs the host far more than the product.
"""

import ctypes
import threading
import weakref
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OLDEST_VERSION = 600
_OPAQUE_BYTES = 16384  # More than any version's handles and descriptors take.
_DTYPES = {torch.float16: 2, torch.bfloat16: 14}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_COMPUTE_IN_FLOAT32 = 2
_ALGORITHM, _ALGORITHM_COUNT = 0, 1
_ALIGNMENT_BYTES = 16
_DESTRUCTORS = {
    "StructuredDescriptor": "cusparseLtMatDescriptorDestroy",
    "DenseDescriptor": "cusparseLtMatDescriptorDestroy",
    "MatmulAlgSelection": "cusparseLtMatmulAlgSelectionDestroy",
    "MatmulPlan": "cusparseLtMatmulPlanDestroy",
}

_ONE, _ZERO = ctypes.pointer(c_float(1)), ctypes.pointer(c_float(0))
_building = threading.RLock()


class Matrix(NamedTuple):
    """[features, tokens]."""

    features: int
    tokens: int
    pitch: int
    is_feature_major: bool


class Product(NamedTuple):
    """y = weight @ x."""

    x: Matrix
    y: Matrix
    dtype: torch.dtype
    device: torch.device


@cache
def why_unavailable() -> str | None:
    if (torch.backends.cusparselt.version() or 0) < _OLDEST_VERSION:
        return "this build of PyTorch has no cuSPARSELt, or one older than 0.6"
    try:
        _library()
    except OSError as error:
        return f"cuSPARSELt cannot be loaded ({error})"
    return None


class Plan:
    """One algorithm for one product. Raises RuntimeError where the library does not support it."""

    def __init__(self, product: Product, algorithm: int) -> None:
        self._device = product.device
        self._created: list[tuple[str, Any]] = []
        weakref.finalize(self, _destroy, self._created).atexit = False
        with _building, torch.cuda.device(product.device):
            self._handle = handle = _handle(product.device)
            description = self._describe(product)
            selection = self._create("MatmulAlgSelection", description, 0)
            count, workspace = c_int(), c_size_t()
            _call("MatmulAlgGetAttribute", handle, selection, _ALGORITHM_COUNT, *_by_reference(count))
            _call("MatmulAlgSetAttribute", handle, selection, _ALGORITHM, *_by_reference(c_int(algorithm)))
            self._plan = self._create("MatmulPlan", description, selection)
            _call("MatmulGetWorkspace", handle, self._plan, ctypes.byref(workspace))
        self.algorithms = count.value
        self._workspace_bytes = workspace.value
        self._multiply = _library().cusparseLtMatmul

    def compress(self, matrix: Tensor) -> Tensor:
        """The library's own form of a contiguous 2:4 matrix."""
        sizes = c_size_t(), c_size_t()
        with _building, torch.cuda.device(self._device):
            _call("SpMMACompressedSize", self._handle, self._plan, *map(ctypes.byref, sizes))
            compressed, scratch = (matrix.new_empty(size.value, dtype=torch.uint8) for size in sizes)
            addresses = (c_void_p(each.data_ptr()) for each in (matrix, compressed, scratch))
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            _call("SpMMACompress", self._handle, self._plan, *addresses, stream)
        return compressed

    def __call__(self, compressed: Tensor, x: Tensor, y: Tensor) -> None:
        workspace = compressed.new_empty(self._workspace_bytes) if self._workspace_bytes else None
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._device.index))
        previous = torch._C._cuda_exchangeDevice(self._device.index)
        status = self._multiply(
            self._handle,
            self._plan,
            _ONE,
            compressed.data_ptr(),
            x.data_ptr(),
            _ZERO,
            y.data_ptr(),
            y.data_ptr(),
            None if workspace is None else workspace.data_ptr(),
            ctypes.byref(stream),
            1,
        )
        torch._C._cuda_maybeExchangeDevice(previous)
        _check("Matmul", status)

    def _describe(self, product: Product) -> Any:
        x, y = product.x, product.y

        def matrix(kind: str, rows: int, columns: int, pitch: int, *options: int) -> Any:
            sizes = map(c_int64, (rows, columns, pitch))
            return self._create(kind, *sizes, _ALIGNMENT_BYTES, _DTYPES[product.dtype], *options)

        weight = matrix("StructuredDescriptor", y.features, x.features, x.features, _ROW_MAJOR, 0)
        x_shape = (x.features, x.tokens) if x.is_feature_major else (x.tokens, x.features)
        inputs = matrix("DenseDescriptor", *x_shape, x.pitch, _ROW_MAJOR)
        outputs = matrix("DenseDescriptor", *y[:3], _ROW_MAJOR if y.is_feature_major else _COLUMN_MAJOR)
        transposes = 0, int(not x.is_feature_major)
        return self._create(
            "MatmulDescriptor", *transposes, weight, inputs, outputs, outputs, _COMPUTE_IN_FLOAT32
        )

    def _create(self, kind: str, *arguments: Any) -> Any:
        """An opaque struct that lives as long as the plan."""
        struct = _opaque()
        _call(f"{kind}Init", self._handle, struct, *arguments)
        self._created.append((kind, struct))
        return struct


def _destroy(created: list[tuple[str, Any]]) -> None:
    for kind, struct in reversed(created):
        if kind in _DESTRUCTORS and hasattr(_library(), _DESTRUCTORS[kind]):
            getattr(_library(), _DESTRUCTORS[kind])(struct)


@cache
def _handle(device: torch.device) -> Any:
    handle = _opaque()
    _call("Init", handle)
    return handle


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcusparseLt.so.0")
    library.cusparseLtMatmul.argtypes = [*[c_void_p] * 10, c_int]
    return library


def _opaque() -> Any:
    room = ctypes.create_string_buffer(_OPAQUE_BYTES + 64)
    return (ctypes.c_char * _OPAQUE_BYTES).from_buffer(room, -ctypes.addressof(room) % 64)


def _by_reference(value: c_int) -> tuple[Any, c_size_t]:
    return ctypes.byref(value), c_size_t(ctypes.sizeof(value))


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), f"cusparseLt{name}")(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"cusparseLt{name} failed with status {status}")
