"""Sends eager calls straight to their plan, and calls under `torch.compile` through registered ops.

The compiler never sees a packed weight, only a name that stands for it: kernels keep plans and derived
tensors on the weight itself, and a compiler is free to copy any tensor that it is shown.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_tracing_state
from torch.compiler import is_compiling

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._kernels.layout import Layout, strides_for
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._ops import conversion, normalization
from zeroskip._ops.dispatch import NO_BACKWARD, run_eagerly
from zeroskip._ops.operation import Operation, output_shape, output_strides


def is_traced(x: Tensor) -> bool:
    """Whether PyTorch has to see the call. A tracer would miss a launch, and a fake tensor has no memory."""
    return is_compiling() or type(x) is not Tensor or _get_tracing_state() is not None


def run(
    operation: Operation,
    x: Tensor,
    weight: StoredWeight,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if is_traced(x):
        return _run_traced(operation, x, weight, scale, bias, residual, adapt=False)
    return run_eagerly(operation, x, weight, scale, bias, residual)


def run_adapting(
    operation: Operation,
    x: Tensor,
    weight: StoredWeight,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`run` for a planned layer: the weight takes the input's dtype, and the kernel is only a preference."""
    if is_traced(x):
        return _run_traced(operation, x, weight, scale, bias, residual, adapt=True)
    return _adapt_eagerly(operation, x, weight, scale, bias, residual)


def _adapt_eagerly(operation: Operation, x: Tensor, weight: StoredWeight, *rest: Tensor | None) -> Tensor:
    if weight.dtype != x.dtype:
        original = weight
        weight = original.derive(("cast", x.dtype), lambda: original.to(x.dtype))
    try:
        return run_eagerly(operation, x, weight, *rest)
    except ZeroskipError:
        if operation.kernel is None:
            raise
    return run_eagerly(operation._replace(kernel=None), x, weight, *rest)


def to_layout(x: Tensor, layout: Layout, *, is_linear: bool) -> Tensor:
    """`x` in `layout`, with no copy if its memory is in that order already."""
    if not is_traced(x):
        return conversion.to_layout(x, layout, is_linear=is_linear)
    strides = strides_for(x.shape, layout, is_linear=is_linear)
    if all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    if x.requires_grad:
        return x.new_empty_strided(x.shape, strides).copy_(x)
    return torch.ops.zeroskip.convert(x, layout, is_linear)


def unpack_traced(weight: StoredWeight) -> Tensor:
    """`weight.to_dense()` under the compiler, which drops the call if only the shape or dtype is read."""
    return torch.ops.zeroskip.unpack(weight._handle, list(weight.shape), weight.dtype, weight.device)


def _weight_named(handle: str) -> StoredWeight:
    weight = StoredWeight._by_handle.get(handle)
    if weight is None:
        raise ZeroskipError(
            "this graph names a packed weight that no longer exists. A compiled or exported graph works only "
            "while its model is alive in the same process: keep models with zeroskip.save."
        )
    return weight


def _run_traced(
    operation: Operation,
    x: Tensor,
    weight: StoredWeight,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    adapt: bool,
) -> Tensor:
    convolution, activation, pool, layout, kernel = operation
    geometry = (
        [] if convolution is None else [*convolution[0], *convolution[1], *convolution[2], convolution[3]]
    )
    tensors = [x, scale, bias, residual]
    y = torch.ops.zeroskip.layer(
        *[None if tensor is None else tensor.detach() for tensor in tensors],
        weight._handle,
        list(weight.shape),
        geometry,
        [] if pool is None else list(pool),
        activation,
        layout,
        kernel,
        adapt,
    )
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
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


def _operation(geometry: Sequence[int], pool: Sequence[int], *names: Any) -> Operation:
    activation, layout, kernel = names
    convolution = None
    if geometry:
        stride, padding, dilation = ((geometry[i], geometry[i + 1]) for i in (0, 2, 4))
        convolution = Convolution(stride, padding, dilation, geometry[6])
    return Operation(convolution, activation, Pool(*pool) if pool else None, layout, kernel)


_known_operation = lru_cache(maxsize=1024)(_operation)


def _layer(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> Tensor:
    handle, _, geometry, pool, activation, layout, kernel, adapt = rest
    operation = _known_operation(tuple(geometry), tuple(pool), activation, layout, kernel)
    runner: Any = _adapt_eagerly if adapt else run_eagerly
    return runner(operation, x, _weight_named(handle), scale, bias, residual)


def _fake_layer(x: Tensor, *rest: Any) -> Tensor:
    *_, weight_shape, geometry, pool, activation, layout, kernel, _ = rest
    operation = _operation(geometry, pool, activation, layout, kernel)
    shape = output_shape(operation, x, weight_shape)
    return x.new_empty_strided(shape, output_strides(operation, x, shape))


def _convert(x: Tensor, layout: Layout, is_linear: bool) -> Tensor:
    y = conversion.to_layout(x, layout, is_linear=is_linear)
    # An op may not return a view of its input.
    return _fake_convert(x, layout, is_linear).copy_(x) if y.data_ptr() == x.data_ptr() else y


def _fake_convert(x: Tensor, layout: Layout, is_linear: bool) -> Tensor:
    return x.new_empty_strided(x.shape, strides_for(x.shape, layout, is_linear=is_linear))


def _refuse_backward(*_: Any) -> Tensor:
    raise ZeroskipError(NO_BACKWARD)


_library = torch.library.Library("zeroskip", "DEF")


def _register(schema: str, real: Any, fake: Any) -> None:
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"zeroskip::{name}", fake, lib=_library)


_register(
    "layer(Tensor x, Tensor? scale, Tensor? bias, Tensor? residual, str weight, int[] shape, int[] geometry, "
    "int[] pool, str? activation, str? layout, str? kernel, bool adapt) -> Tensor",
    _layer,
    _fake_layer,
)
_register("convert(Tensor x, str layout, bool is_linear) -> Tensor", _convert, _fake_convert)
_register(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, str layout) -> Tensor",
    normalization.layer_norm,
    lambda x, *rest: _fake_convert(x, rest[-1], True),
)
_register(
    "unpack(str weight, int[] shape, ScalarType dtype, Device device) -> Tensor",
    lambda handle, *_: _weight_named(handle).to_dense(),
    lambda _, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
)
_register(
    "refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
