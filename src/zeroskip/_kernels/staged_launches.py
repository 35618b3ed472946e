"""Launches a kernel and its copies on bare memory. Tensors for the buffers would cost the host too much."""

from collections.abc import Callable

from torch import Tensor

from zeroskip._kernels.cuda import CudaStep
from zeroskip._kernels.problem import Epilogue, Step
from zeroskip._runtime.streams import allocate, current_device, current_stream, free


def staged_launches(
    copy_in: CudaStep | None,
    inner: CudaStep,
    copy_out: CudaStep | None,
    x_bytes: int,
    y_bytes: int,
    elsewhere: Step,
) -> Step:
    """Bare memory is on the current GPU, so a layer on another runs `elsewhere`."""
    launch, index, nbytes = _in_turn(copy_in, inner, copy_out), inner.device_index, x_bytes + y_bytes

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> object:
        scale, bias, residual, _ = epilogue
        if current_device() != index:
            return elsewhere(x, epilogue, y)
        stream = current_stream(index)
        buffers = allocate(nbytes, stream)
        try:
            launch(
                stream,
                x.data_ptr(),
                0 if scale is None else scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0 if residual is None else residual.data_ptr(),
                y.data_ptr(),
                buffers,
                buffers + x_bytes,
            )
        finally:
            free(buffers)
        return None

    return step


def _in_turn(copy_in: CudaStep | None, inner: CudaStep, copy_out: CudaStep | None) -> Callable[..., None]:
    if copy_in and copy_in.kernel and inner.kernel and copy_out and copy_out.kernel:
        return inner.kernel.on_between(copy_in.kernel, copy_out.kernel)

    def launch(
        stream: int, x: int, scale: int, bias: int, residual: int, y: int, staged_x: int, staged_y: int
    ) -> None:
        if copy_in is not None:
            copy_in.launch(stream, x, 0, 0, 0, staged_x)
            x = staged_x
        if copy_out is None:
            inner.launch(stream, x, scale, bias, residual, y)
        else:
            inner.launch(stream, x, scale, bias, 0, staged_y)
            copy_out.launch(stream, staged_y, 0, 0, residual, y)

    return launch
