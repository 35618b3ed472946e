"""Loads compiled kernels and launches them on PyTorch's current stream."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from zeroskip._runtime.arguments import parameter_bytes
from zeroskip._runtime.gpu import Gpu, gpu_of
from zeroskip._runtime.nvrtc import Variant, checked, cubin
from zeroskip._runtime.streams import current_stream

_MOST_ARGUMENT_BYTES = 4096
_MOST_COPY_BYTES = 256
_MOST_REMEMBERED_STREAMS = 64


class _Scratch(threading.local):
    """Where arguments wait for the driver to copy them. A launch drops the interpreter lock."""

    def __init__(self) -> None:
        arguments = ctypes.create_string_buffer(_MOST_ARGUMENT_BYTES)
        start = ctypes.addressof(arguments)
        self._tables = [ctypes.c_void_p(start + slot * _MOST_COPY_BYTES) for slot in range(3)]
        first, second, third = map(ctypes.addressof, self._tables)
        self.places = arguments, first
        self.places_of_three = arguments, first, second, third


_scratch = _Scratch()


class Launch:
    """A kernel with its grid and its fixed arguments.

    The kernel takes one struct: `pointers` addresses that change with each call, then the `fixed` bytes.
    Before both come `tensor_maps` descriptors of 128 bytes, which are also given with each call.
    On Hopper it may start while the kernel before it still runs, so it must call `await_previous_kernel`
    before it touches anything but constants. There `cluster` neighbouring blocks can share memory.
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
        layout = struct.Struct("128s" * tensor_maps + f"{pointers}N{len(fixed)}s")
        self._function, size = _load(variant, entry, device)
        # A struct is padded to the alignment of its tensor maps, or else of its pointers.
        if size is not None and not 0 <= size - layout.size < (64 if tensor_maps else 8):
            raise RuntimeError(f"{variant.source.name} takes {size} bytes of arguments, not {layout.size}")
        self._shape = blocks, threads, shared_bytes
        self._cluster = cluster
        self._fixed = fixed
        self._write = layout.pack_into
        self._configs: dict[int, Any] = {}

    def __call__(self, *addresses: int | bytes) -> None:
        self.on(current_stream(self._device_index), *addresses)

    def on(self, stream: int, *addresses: int | bytes) -> None:
        config, (arguments, table) = self._configs.get(stream), _scratch.places
        if config is None:
            config = self._config_for_new(stream)
        self._write(arguments, 0, *addresses, self._fixed)
        if self._launch(config, self._function, table, 0)[0]:
            self._launch_in_context(config, table)

    def on_five_pointers(self) -> Callable[[int, int, int, int, int, int], None]:
        """`on` for five addresses and no tensor map. Naming each halves Python's share of a launch."""
        known_config, write, fixed = self._configs.get, self._write, self._fixed
        launch, function = self._launch, self._function

        def on(stream: int, x: int, scale: int, bias: int, residual: int, y: int) -> None:
            config = known_config(stream)
            if config is None:
                config = self._config_for_new(stream)
            arguments, table = _scratch.places
            write(arguments, 0, x, scale, bias, residual, y, fixed)
            if launch(config, function, table, 0)[0]:
                self._launch_in_context(config, table)

        return on

    def on_between(self, copy_in: "Launch", copy_out: "Launch") -> Callable[..., None]:
        """The same between two copies, with the addresses of their buffers last.

        Three separate calls would cost the host more than a small kernel takes.
        """
        slot = _MOST_COPY_BYTES - struct.calcsize("5N")
        fixed_in, fixed_out, fixed, launch = copy_in._fixed, copy_out._fixed, self._fixed, self._launch
        assert max(len(fixed_in), len(fixed_out)) <= slot
        write = struct.Struct(f"5N{slot}s5N{slot}s5N{len(fixed)}s").pack_into
        known_in, known, known_out = (each._configs.get for each in (copy_in, self, copy_out))
        function_in, function, function_out = (each._function for each in (copy_in, self, copy_out))

        def on(
            stream: int, x: int, scale: int, bias: int, residual: int, y: int, staged_x: int, staged_y: int
        ) -> None:
            first = known_in(stream) or copy_in._config_for_new(stream)
            second = known(stream) or self._config_for_new(stream)
            third = known_out(stream) or copy_out._config_for_new(stream)
            arguments, table_in, table_out, table = _scratch.places_of_three
            write(
                arguments, 0,
                x, 0, 0, 0, staged_x, fixed_in,
                staged_y, 0, 0, residual, y, fixed_out,
                staged_x, scale, bias, 0, staged_y, fixed,
            )  # fmt: skip
            if launch(first, function_in, table_in, 0)[0]:
                copy_in._launch_in_context(first, table_in)
            if launch(second, function, table, 0)[0]:
                self._launch_in_context(second, table)
            if launch(third, function_out, table_out, 0)[0]:
                copy_out._launch_in_context(third, table_out)

        return on

    def _launch_in_context(self, config: Any, table: int) -> None:
        """For a thread that has no context yet, or that of another GPU."""
        with in_context(self._device):
            checked(self._launch(config, self._function, table, 0))

    def _config_for_new(self, stream: int) -> Any:
        is_first_launch = not self._configs
        if len(self._configs) >= _MOST_REMEMBERED_STREAMS:
            self._configs.clear()
        gpu = gpu_of(self._device)
        may_overlap = gpu is not None and gpu.capability >= (9, 0)
        self._configs[stream] = self._config(stream, start_early=may_overlap)
        # The kernel before the very first launch may be the one that wrote the constants.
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
def _load(variant: Variant, entry: str, device: torch.device) -> tuple[Any, int | None]:
    """The kernel, and the size of its argument."""
    from cuda.bindings import driver

    gpu = gpu_of(device)
    assert gpu is not None
    code = cubin(variant, gpu.code_target)
    with in_context(device):
        module = checked(driver.cuModuleLoadData(code))
        function = checked(driver.cuModuleGetFunction(module, entry.encode()))
        attributes = driver.CUfunction_attribute
        static = checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, gpu.shared_bytes - static))
        limit_carveout(function, gpu)
    return function, parameter_bytes(code, entry)


def limit_carveout(function: Any, gpu: Gpu) -> None:
    """Keeps a stand-in from holding more of a kernel's blocks in a multiprocessor than the other card."""
    from cuda.bindings import driver

    if gpu.real is not None:
        percent = 100 * (gpu.shared_bytes + 1024) // (gpu.real.shared_bytes + 1024)
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(driver.cuFuncSetAttribute(function, carveout, percent))


@contextlib.contextmanager
def in_context(device: torch.device) -> Iterator[None]:
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(_primary_context(device.index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@cache
def _primary_context(index: int) -> Any:
    from cuda.bindings import driver

    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
