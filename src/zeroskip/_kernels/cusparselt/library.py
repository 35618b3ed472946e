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

from zeroskip._model.rounding import FP8
from zeroskip._runtime.streams import current_stream, enter_device, leave_device

_OLDEST_VERSION = 600
_OPAQUE_BYTES = 16384  # More than any version's handles and descriptors take.
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.int8: 3, torch.int32: 10, torch.bfloat16: 14, FP8: 28}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_COMPUTE_IN_INT32, _COMPUTE_IN_FLOAT32 = 0, 2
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

    @property
    def elements(self) -> int:
        return self.pitch * (self.features if self.is_feature_major else self.tokens)


class Product(NamedTuple):
    """y = weight @ x."""

    x: Matrix
    y: Matrix
    dtype: torch.dtype
    device: torch.device

    @property
    def output_dtype(self) -> torch.dtype:
        """Sums of eight-bit operands are not rounded before their scales are applied."""
        return {torch.int8: torch.int32, FP8: torch.float32}.get(self.dtype, self.dtype)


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
    """One product, with the library's first guess at an algorithm until `search` is called.

    Raises RuntimeError where the library does not support the product.
    """

    def __init__(self, product: Product) -> None:
        self._product, self._device = product, product.device
        self.output_dtype = product.output_dtype
        self._created: list[tuple[str, Any]] = []
        self._has_searched = False
        weakref.finalize(self, _destroy, self._created).atexit = False
        with _building, torch.cuda.device(product.device):
            self._handle = _handle(product.device)
            description = self._describe(product)
            selection = self._create("MatmulAlgSelection", description, 0)
            self._plan = self._create("MatmulPlan", description, selection)
            self._workspace_bytes = self._needed_workspace()

    def search(self, compressed: Tensor) -> None:
        """Lets the library time its algorithms, once. Some that it lists fault when chosen by number."""
        x, y, dtype, device = self._product
        with _building:
            if not self._has_searched:
                inputs, outputs = (torch.randn(each.elements, dtype=dtype, device=device) for each in (x, y))
                self._run("MatmulSearch", compressed, inputs, outputs)
                self._workspace_bytes = max(self._workspace_bytes, self._needed_workspace())
                self._has_searched = True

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
        self._run("Matmul", compressed, x, y)

    def _needed_workspace(self) -> int:
        size = c_size_t()
        _call("MatmulGetWorkspace", self._handle, self._plan, ctypes.byref(size))
        return size.value

    def _run(self, name: str, compressed: Tensor, x: Tensor, y: Tensor) -> None:
        workspace = compressed.new_empty(self._workspace_bytes) if self._workspace_bytes else None
        stream = c_void_p(current_stream(self._device.index))
        previous = enter_device(self._device.index)
        status = getattr(_library(), f"cusparseLt{name}")(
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
        leave_device(previous)
        _check(name, status)

    def _describe(self, product: Product) -> Any:
        x, y = product.x, product.y

        def matrix(kind: str, dtype: torch.dtype, rows: int, columns: int, pitch: int, *options: int) -> Any:
            sizes = map(c_int64, (rows, columns, pitch))
            return self._create(kind, *sizes, _ALIGNMENT_BYTES, _DTYPES[dtype], *options)

        weight = matrix(
            "StructuredDescriptor", product.dtype, y.features, x.features, x.features, _ROW_MAJOR, 0
        )
        x_shape = (x.features, x.tokens) if x.is_feature_major else (x.tokens, x.features)
        inputs = matrix("DenseDescriptor", product.dtype, *x_shape, x.pitch, _ROW_MAJOR)
        order = _ROW_MAJOR if y.is_feature_major else _COLUMN_MAJOR
        outputs = matrix("DenseDescriptor", product.output_dtype, *y[:3], order)
        compute = _COMPUTE_IN_INT32 if product.dtype == torch.int8 else _COMPUTE_IN_FLOAT32
        transposes = 0, int(not x.is_feature_major)
        return self._create("MatmulDescriptor", *transposes, weight, inputs, outputs, outputs, compute)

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
    library.cusparseLtMatmul.argtypes = library.cusparseLtMatmulSearch.argtypes = [*[c_void_p] * 10, c_int]
    return library


def _opaque() -> Any:
    room = ctypes.create_string_buffer(_OPAQUE_BYTES + 64)
    return (ctypes.c_char * _OPAQUE_BYTES).from_buffer(room, -ctypes.addressof(room) % 64)


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), f"cusparseLt{name}")(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"cusparseLt{name} failed with status {status}")
