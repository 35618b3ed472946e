"""The layer as a registered op, for compilers and exporters. Eager calls go straight to their plan."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight, StoredWeight
from zeroskip._formats.packing import part_names
from zeroskip._formats.quantized import name_of
from zeroskip._formats.stacking import stack
from zeroskip._formats.tensor import Description, stored_from
from zeroskip._kernels.problem import NO_EPILOGUE, NO_SCALES, Convolution, Epilogue, Pool, Scales
from zeroskip._model.rounding import dtype_of
from zeroskip._ops.dispatch import NO_BACKWARD, plan_for, run_eagerly
from zeroskip._ops.operation import Operation, output_shape, output_strides, simplified
from zeroskip._ops.rounding import empty_rounded, round_eagerly
from zeroskip._runtime.subclass import is_traced, run_while_tracing

_library = torch.library.Library("zeroskip", "DEF")


def register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"zeroskip::{name}", fake, lib=_library)


def run(operation: Operation, x: Tensor, weight: PackedWeight, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
    if is_traced(x):
        return _run_traced(operation, x, [weight], epilogue)
    return run_eagerly(operation, x, weight.stored, epilogue, weight.description)


def run_stacked(
    operation: Operation, x: Tensor, weights: Sequence[PackedWeight], epilogue: Epilogue
) -> Tensor:
    """Several Linear layers on one input, as one whose weight is theirs under one another."""
    if is_traced(x):
        x, epilogue = simplified(operation, x, epilogue)
        return _run_traced(operation, x, weights, epilogue)
    stacked = _stacked([each.stored for each in weights])
    return plan_for(operation, x, stacked, epilogue, weights[0].description)(x, epilogue)


def _stacked(weights: Sequence[StoredWeight]) -> StoredWeight:
    first, *others = weights
    return (
        first.derive(("stack", *(each.serial for each in others)), lambda: stack(weights))
        if others
        else first
    )


def _run_traced(operation: Operation, x: Tensor, weights: Sequence[Any], epilogue: Epilogue) -> Tensor:
    parts = [getattr(weight, name) for weight in weights for name in weight.inner_names]
    # In plain lists, since the compiler passes a named tuple on empty.
    fields = [[*field] if isinstance(field, tuple) else field for field in operation]
    fields[-1] = operation.float_dtype and name_of(operation.float_dtype)
    settings = _encode(fields, [weight.description for weight in weights])
    tensors = [x, *epilogue[:3]]
    learning = [
        each for each in tensors if torch.is_grad_enabled() and each is not None and each.requires_grad
    ]
    detached = [each.detach() if learning and each is not None else each for each in tensors]
    scales = list(epilogue.scales)[1:]
    if any(each is not None for each in scales):
        y = torch.ops.zeroskip.scaled_layer(*detached, parts, settings, *scales)
    else:
        y = torch.ops.zeroskip.layer(*detached, parts, settings)
    for tensor in learning:
        y = _RefusesBackward.apply(y, tensor)
    return y


class _RefusesBackward(torch.autograd.Function):
    """Compiling traces the backward pass, so the refusal has to wait inside an op until one runs."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ops.zeroskip.refuse_backward(gradient, ctx.shape, ctx.dtype)


@run_while_tracing
def _encode(operation: list[Any], descriptions: list[str]) -> str:
    """One string costs the host less than a dozen arguments."""
    return json.dumps([operation, [json.loads(each) for each in descriptions]])


@lru_cache(maxsize=4096)
def _decode(settings: str) -> tuple[Operation, list[Description], str]:
    (geometry, activation, pool, *rest, rows, floats), described = json.loads(settings)
    convolution = geometry and Convolution(*map(tuple, geometry[:3]), geometry[3])  # type: ignore[call-arg, arg-type]
    texts = list(map(json.dumps, described))
    operation = Operation(convolution, activation, pool and Pool(*pool), *rest)._replace(
        rows=rows and tuple(rows), float_dtype=floats and getattr(torch, floats)
    )
    return operation, list(map(Description.parse, texts)), texts[0]


def _layer(
    x: Tensor, scale: Any, bias: Any, residual: Any, parts: list[Tensor], settings: str, *scales: Any
) -> Tensor:
    operation, descriptions, text = _decode(settings)
    count = len(part_names(descriptions[0].format, descriptions[0].scheme))
    epilogue = Epilogue(scale, bias, residual, Scales(None, *scales) if scales else NO_SCALES)
    weights = [stored_from(parts[i * count : (i + 1) * count], each) for i, each in enumerate(descriptions)]
    return plan_for(operation, x, _stacked(weights), epilogue, text)(x, epilogue)


def _fake_layer(x: Tensor, *rest: Any) -> Tensor:
    (operation, descriptions, _), scales = _decode(rest[4]), Scales(None, *rest[5:])
    rows = len(range(*operation.rows)) if operation.rows else sum(each.shape[0] for each in descriptions)
    shape = output_shape(operation, x, torch.Size((rows, *descriptions[0].shape[1:])))
    scheme = descriptions[0].scheme
    dtype = dtype_of(scheme.precision) if scheme and scales.output is not None else operation.float_dtype
    return x.new_empty_strided(shape, output_strides(operation, x, shape), dtype=dtype)


def _refuse_backward(*_: Any) -> Tensor:
    raise ZeroskipError(NO_BACKWARD)


register(
    "layer(Tensor x, Tensor? scale, Tensor? bias, Tensor? residual, Tensor[] parts, str settings) -> Tensor",
    _layer,
    _fake_layer,
)
register(
    "scaled_layer(Tensor x, Tensor? scale, Tensor? bias, Tensor? residual, Tensor[] parts, str settings, "
    "Tensor? sample_scales, Tensor? residual_scales, Tensor? output_scales) -> Tensor",
    _layer,
    _fake_layer,
)
register(
    "round_input(Tensor x, Tensor scales, ScalarType dtype, bool is_static, str layout, bool is_linear) "
    "-> (Tensor, Tensor)",
    round_eagerly,
    empty_rounded,
)
register(
    "refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
