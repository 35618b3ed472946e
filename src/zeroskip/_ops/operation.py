"""A layer's settings, and the checks that turn them and a call's tensors into a problem."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import QuantizedWeight, StoredWeight
from zeroskip._kernels.layout import Layout, Strided, layout_of, merged_stride, strides_for
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Epilogue, Pool, Problem, convolved_size
from zeroskip._model.rounding import LARGEST, UNSCALED


class Operation(NamedTuple):
    """Everything about a call but its tensors."""

    convolution: Convolution | None = None
    """None for a linear layer."""
    activation: str | None = None
    pool: Pool | None = None
    layout: Layout | None = None
    """Of the output. None follows the input."""
    kernel: str | None = None
    """None takes the one that the weight was tuned for, or picks one."""
    casts_weight: bool = False
    """Whether the weight follows the input's dtype, as under autocast."""
    rows: tuple[int, int] | None = None
    """The range of the weight's rows to use, if not all."""
    float_dtype: torch.dtype | None = None
    """Of whichever of the output and the residual is not in eight bits. None follows the input."""

    @property
    def is_linear(self) -> bool:
        return self.convolution is None


def output_shape(operation: Operation, x: Tensor, weight_shape: torch.Size) -> tuple[int, ...]:
    if operation.convolution is None:
        return (*x.shape[:-1], weight_shape[0])
    height, width = convolved_size(x.shape[2:], weight_shape[2:], operation.convolution)
    if operation.pool is not None:
        height, width = operation.pool.output_size(height), operation.pool.output_size(width)
    return x.shape[0], weight_shape[0], height, width


def float_dtype(operation: Operation, x: Tensor, weight: StoredWeight) -> torch.dtype:
    return operation.float_dtype or (weight.dtype if x.dtype in LARGEST else x.dtype)


def output_dtype(operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue) -> torch.dtype:
    return (
        float_dtype(operation, x, weight) if epilogue.scales.output is None else weight.parts["values"].dtype
    )


def output_strides(operation: Operation, x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    layout = operation.layout or layout_of(x, is_linear=operation.is_linear)
    return strides_for(shape, layout, is_linear=operation.is_linear)


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


def allows_tf32(operation: Operation) -> bool:
    """PyTorch's own switch for the dense layer of this kind."""
    backend = torch.backends.cuda.matmul if operation.is_linear else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")


def has_flat_tokens(tensor: Tensor) -> bool:
    return merged_stride(tensor.shape[:-1], tensor.stride()[:-1]) is not None


def simplified(operation: Operation, x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    """The same values, copied in the rare cases where no problem can describe their memory."""

    def plain(tensor: Tensor) -> Tensor:
        tensor = tensor.resolve_neg()
        return tensor.contiguous() if operation.is_linear and not has_flat_tokens(tensor) else tensor

    *terms, residual, scales = epilogue
    scale, bias = (None if each is None else each.resolve_neg().contiguous() for each in terms)
    return plain(x), Epilogue(scale, bias, None if residual is None else plain(residual), scales)


def strided(
    shape: tuple[int, ...], strides: tuple[int, ...], *, is_linear: bool, address: int = 0
) -> Strided:
    aligned = address % 16 == 0
    if not is_linear:
        return Strided.of(shape, strides, aligned)
    token_stride = merged_stride(shape[:-1], strides[:-1])
    assert token_stride is not None
    return Strided.of((math.prod(shape[:-1]), shape[-1], 1, 1), (token_stride, strides[-1], 0, 0), aligned)


def describe(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE
) -> Problem:
    """The problem of a checked call whose tokens are flat."""

    def place(tensor: Tensor) -> Strided:
        return strided(
            tensor.shape, tensor.stride(), is_linear=operation.is_linear, address=tensor.data_ptr()
        )

    shape, (scale, bias, residual, scales) = output_shape(operation, x, weight.shape), epilogue
    floats = operation.float_dtype or x.dtype
    return Problem(
        x=place(x),
        y=strided(shape, output_strides(operation, x, shape), is_linear=operation.is_linear),
        dtype=x.dtype,
        device=x.device,
        filter=(1, 1) if operation.is_linear else (weight.shape[2], weight.shape[3]),
        convolution=operation.convolution or Convolution(),
        has_scale=scale is not None,
        bias_dtype=None if bias is None else bias.dtype,
        residual=None if residual is None else place(residual),
        activation=operation.activation,
        pool=operation.pool,
        weight_dtype=weight.dtype,
        output_dtype=floats if scales.output is None else weight.dtype,
        has_rounded_residual=scales.residual is not None,
        float_dtype=floats,
        sample_scales=0 if scales.sample is None else len(scales.sample),
        allow_tf32=x.dtype == torch.float32 and x.is_cuda and allows_tf32(operation),
    )


def check_call(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    if operation.convolution is None:
        _check_linear(operation, x, weight)
    else:
        _check_convolution(operation, operation.convolution, x, weight)
    unpooled = output_shape(operation._replace(pool=None), x, weight.shape)
    scale, bias, residual, scales = epilogue
    dtype = x.dtype if operation.casts_weight else weight.dtype
    inputs, addends = (dtype,), (dtype,)
    if isinstance(weight, QuantizedWeight) and weight.rounds_input:
        dtype, own = float_dtype(operation, x, weight), weight.rounded.dtype
        inputs = (x.dtype if x.is_floating_point() and x.itemsize > 1 else own,)
        addends = (dtype if scales.residual is None else own,)
        fits_any = weight.input_key.endswith(UNSCALED)
        if operation.convolution and len(weight.parts["input_scales"]) != x.shape[1] and not fits_any:
            raise ZeroskipError(
                f"the weight was rounded for other groups than {operation.convolution.groups}."
            )
    _check_tensor("the input", x, weight, x.shape, inputs)
    _check_tensor("the scale", scale, weight, weight.shape[:1], (torch.float32,))
    _check_tensor("the bias", bias, weight, weight.shape[:1], (dtype, torch.float32))
    _check_tensor("the residual", residual, weight, unpooled, addends)


def _check_linear(operation: Operation, x: Tensor, weight: StoredWeight) -> None:
    if len(weight.shape) != 2:
        raise ZeroskipError(f"linear needs a 2-D weight, and this one is {list(weight.shape)}. Use conv2d.")
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ZeroskipError(
            f"the input's shape is {list(x.shape)}, but a weight of shape {list(weight.shape)} needs "
            f"{weight.shape[1]} features in the last dimension."
        )
    if operation.layout == "channels_last":
        raise ZeroskipError("linear has no channels_last layout. Use 'standard' or 'feature_major'.")


def _check_convolution(
    operation: Operation, convolution: Convolution, x: Tensor, weight: StoredWeight
) -> None:
    if len(weight.shape) != 4:
        raise ZeroskipError(f"conv2d needs a 4-D weight, and this one is {list(weight.shape)}. Use linear.")
    filters, channels = weight.shape[0], weight.shape[1] * convolution.groups
    if filters % convolution.groups:
        raise ZeroskipError(f"groups={convolution.groups} does not divide the weight's {filters} filters.")
    if x.ndim != 4 or x.shape[1] != channels:
        raise ZeroskipError(
            f"the input's shape is {list(x.shape)}, but a weight of shape {list(weight.shape)} with "
            f"groups={convolution.groups} needs [batch, {channels} channels, height, width]."
        )
    sizes = (*convolved_size(x.shape[2:], weight.shape[2:], convolution), *x.shape[2:])
    if min(*sizes, *output_shape(operation, x, weight.shape)[2:]) < 1:
        raise ZeroskipError(
            f"an input of shape {list(x.shape)} is too small for the filter {list(weight.shape[2:])} "
            "with this padding, dilation and pool: the output would be empty."
        )


def _check_tensor(
    name: str,
    tensor: Tensor | None,
    weight: StoredWeight,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
) -> None:
    if tensor is None:
        return
    if tensor.device != weight.device:
        raise ZeroskipError(
            f"{name} is on device {tensor.device} and the weight on {weight.device}. Move one with .to()."
        )
    if tensor.dtype not in dtypes:
        raise ZeroskipError(
            f"{name} has dtype {tensor.dtype} and the weight {weight.dtype}. Cast one with .to()."
        )
    if tensor.shape != shape:
        raise ZeroskipError(f"{name} has shape {list(tensor.shape)} and should have {list(shape)}.")
