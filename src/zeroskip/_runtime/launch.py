"""Loads compiled kernels and launches them on PyTorch's current stream."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from zeroskip._runtime.gpu import gpu_of
from zeroskip._runtime.nvrtc import Variant, cubin

_MOST_ARGUMENT_BYTES = 4096
_MOST_REMEMBERED_STREAMS = 64


class _Scratch(threading.local):
    """Where arguments wait for the driver to copy them. A launch drops the interpreter lock."""

    def __init__(self) -> None:
        arguments = ctypes.create_string_buffer(_MOST_ARGUMENT_BYTES)
        self._table = ctypes.c_void_p(ctypes.addressof(arguments))
        self.places = arguments, ctypes.addressof(self._table)


_scratch = _Scratch()


class Launch:
    """A kernel with its grid and its fixed arguments.

    The kernel takes one struct: `pointers` addresses that change with each call, then the `fixed` bytes.
    Before both come `tensor_maps` descriptors of 128 bytes, which are also given with each call.
    On Hopper it may start while the kernel before it still runs, so it must call `await_previous_kernel`
    before it touches anything but its weight. There `cluster` neighbouring blocks can share memory.
    """

    def __init__(
        self,
        variant: Variant,
        device: torch.device,
        *,
        blocks: int,
        threads: int,
        pointers: int,
        fixed: bytes,
        shared_bytes: int = 0,
        entry: str = "kernel",
        tensor_maps: int = 0,
        cluster: int = 1,
    ) -> None:
        from cuda.bindings import driver

        self._driver, self._launch = driver, driver.cuLaunchKernelEx
        self._device = device
        self._device_index = device.index
        self._function = _load(variant, entry, device)
        self._shape = blocks, threads, shared_bytes
        self._cluster = cluster
        self._fixed = fixed
        self._write = struct.Struct("128s" * tensor_maps + f"{pointers}Q{len(fixed)}s").pack_into
        self._configs: dict[int, Any] = {}

    def __call__(self, *addresses: int | bytes) -> None:
        self.on(torch._C._cuda_getCurrentRawStream(self._device_index), *addresses)

    def on(self, stream: int, *addresses: int | bytes) -> None:
        config, (arguments, table) = self._configs.get(stream), _scratch.places
        if config is None:
            config = self._config_for_new(stream)
        self._write(arguments, 0, *addresses, self._fixed)
        if self._launch(config, self._function, table, 0)[0]:
            # This thread has no context yet, or that of another GPU.
            with _context(self._device):
                _checked(self._launch(config, self._function, table, 0))

    def _config_for_new(self, stream: int) -> Any:
        is_first_launch = not self._configs
        if len(self._configs) >= _MOST_REMEMBERED_STREAMS:
            self._configs.clear()
        gpu = gpu_of(self._device)
        may_overlap = gpu is not None and gpu.capability >= (9, 0)
        self._configs[stream] = self._config(stream, start_early=may_overlap)
        # The kernel before the very first launch may be the one that wrote the weight.
        return self._config(stream, start_early=False) if is_first_launch else self._configs[stream]

    def _config(self, stream: int, *, start_early: bool) -> Any:
        driver = self._driver
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = self._shape
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = driver.CUstream(stream)
        attributes = []
        if start_early:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            attributes.append(attribute)
        if self._cluster > 1:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = self._cluster, 1, 1
            attributes.append(attribute)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config


@cache
def _load(variant: Variant, entry: str, device: torch.device) -> Any:
    from cuda.bindings import driver

    gpu = gpu_of(device)
    assert gpu is not None
    code = cubin(variant, gpu.architecture)
    with _context(device):
        module = _checked(driver.cuModuleLoadData(code))
        function = _checked(driver.cuModuleGetFunction(module, entry.encode()))
        attributes = driver.CUfunction_attribute
        static = _checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, gpu.shared_bytes - static))
    return function


@contextlib.contextmanager
def _context(device: torch.device) -> Iterator[None]:
    from cuda.bindings import driver

    _checked(driver.cuCtxPushCurrent(_primary_context(device.index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@cache
def _primary_context(index: int) -> Any:
    from cuda.bindings import driver

    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0]!r}")
    return result[-1]
