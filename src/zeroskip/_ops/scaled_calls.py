"""What `input_scale`, `output_scale` and `out_dtype` mean in the public calls."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight
from zeroskip._kernels.problem import Epilogue, Scales
from zeroskip._model.rounding import LARGEST, UNSCALED, dtype_of, in_eight_bits, on_grid
from zeroskip._ops.operation import Operation
from zeroskip._runtime.subclass import is_traced

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A number that changes from call to call is not worth a tensor that stays.
_MOST_CONSTANTS = 8

Run = Callable[[Operation, Tensor, PackedWeight, Epilogue], Tensor]


class Scaling(NamedTuple):
    input_scale: Any
    output_scale: Any
    out_dtype: Any


def run_scaled(
    run: Run, operation: Operation, x: Tensor, weight: PackedWeight, epilogue: Epilogue, scaling: Scaling
) -> Tensor:
    """Kernels take the eight bits that `pack` gave the weight. Any other mix goes through floating point."""
    input_scale, output_scale, out_dtype = _checked(scaling, x, weight)
    stored, (_, bias, residual, _) = weight.stored, epilogue
    own = dtype_of(weight.precision) if weight.precision in ("int8", "fp8") else None
    floats = stored.dtype if x.dtype in LARGEST else x.dtype
    sample = None if input_scale is None else _sample_scales(input_scale, x, weight, operation.is_linear)
    takes_scale = own is not None and UNSCALED in weight.description
    if sample is not None and not (takes_scale and (x.dtype == own or x.dtype not in LARGEST)):
        steps = sample.view(
            () if len(sample) == 1 else (*x.shape[:-1], 1) if operation.is_linear else (-1, 1, 1, 1)
        )
        values = x.float() if own is None or x.dtype in LARGEST else on_grid(x.float() / steps, own)
        x, sample = (values * steps).to(floats), None
    of_output = None
    if own is not None:
        floats = out_dtype if out_dtype in _FLOATS else floats
        bias = bias if bias is None or bias.dtype == floats else bias.float()
        residual = residual.to(floats) if residual is not None and residual.dtype in _FLOATS else residual
        operation = operation._replace(float_dtype=floats)
        if out_dtype == own:
            rows = len(range(*weight.rows)) if weight.rows else stored.shape[0]
            of_output = _constant(output_scale, rows, x, weight)
    y = run(operation, x, weight, Epilogue(None, bias, residual, Scales(None, sample, None, of_output)))
    if out_dtype is None or y.dtype == out_dtype:
        return y
    return in_eight_bits(y.float() / output_scale, out_dtype) if out_dtype in LARGEST else y.to(out_dtype)


def _checked(scaling: Scaling, x: Tensor, weight: PackedWeight) -> Scaling:
    input_scale, output_scale, out_dtype = scaling
    if out_dtype is not None and out_dtype not in (*_FLOATS, *LARGEST):
        raise ZeroskipError(
            f"out_dtype is {out_dtype!r}. Use a dtype such as torch.float16, or torch.int8 or float8_e4m3fn."
        )
    if x.dtype in LARGEST and input_scale is None:
        raise ZeroskipError(f"an input of {x.dtype} stands for x * input_scale, so pass input_scale.")
    if input_scale is not None and x.dtype not in LARGEST and weight.precision not in ("int8", "fp8"):
        raise ZeroskipError(
            f"input_scale is given, but the input is {x.dtype} and this weight does not round it. "
            "Pack the weight with precision='int8' or 'fp8'."
        )
    if (output_scale is not None) != (out_dtype in LARGEST):
        raise ZeroskipError("output_scale and an out_dtype of torch.int8 or float8_e4m3fn need each other.")
    if output_scale is not None:
        _check_number("output_scale", output_scale, "a positive number")
    return scaling


def _check_number(name: str, value: Any, wanted: str) -> None:
    is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_number and 0 < value < math.inf):
        raise ZeroskipError(f"{name} must be {wanted}, not {value!r}.")


def _sample_scales(scale: Any, x: Tensor, weight: PackedWeight, is_linear: bool) -> Tensor:
    if not isinstance(scale, Tensor):
        _check_number("input_scale", scale, "a positive number or a tensor")
        return _constant(scale, 1, x, weight)
    samples = tuple(x.shape[:-1] if is_linear else x.shape[:-3])
    if scale.numel() != 1 and scale.shape not in (samples, (*samples, *[1] * (x.ndim - len(samples)))):
        raise ZeroskipError(
            f"input_scale has shape {list(scale.shape)}. It must be one number, or one for each "
            f"{'token' if is_linear else 'image'}, in the shape {list(samples)}."
        )
    return scale.to(x.device, torch.float32).reshape(-1).contiguous()


def _constant(value: float, size: int, x: Tensor, weight: PackedWeight) -> Tensor:
    """Filling one is a launch. A kept one lasts as long as the weight, since a CUDA graph may read it."""

    def new() -> Tensor:
        return torch.full((size,), float(value), dtype=torch.float32, device=x.device)

    if is_traced(x):
        return new()
    known, key = weight.stored.constants, (float(value), size, x.device)
    if key not in known:
        if len(known) >= _MOST_CONSTANTS or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return new()
        known.add(key)
    return weight.stored.derive(key, new)
