"""Runs an operation: plans it once for each shape of input, then only launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._kernels.problem import Epilogue
from zeroskip._ops.operation import (
    Operation,
    allows_tf32,
    check_call,
    describe,
    has_flat_tokens,
    output_shape,
    output_strides,
)
from zeroskip._ops.tuning import choose
from zeroskip._runtime.memory import tensor_maker

Plan = Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]

NO_BACKWARD = (
    "a packed layer has no backward pass. Train the pruned model under zeroskip.hold_masks and "
    "accelerate it afterwards, or take a plain model back with zeroskip.to_dense."
)

# Keeps memory flat when the number of tokens never repeats.
_MOST_PLANS = 128


def run_eagerly(
    operation: Operation,
    x: Tensor,
    weight: StoredWeight,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    # The key holds all that `check_call` and the kernels look at, so a hit needs no checks. A layer's own
    # bias is the same on every call, and costs the host less by its identity.
    dtype = x.dtype
    key = (
        operation,
        x.shape,
        x.stride(),
        dtype,
        x.device,
        x.data_ptr() & 15,
        dtype is torch.float32 and x.is_cuda and allows_tf32(operation),
        scale is not None and (scale.shape, scale.is_contiguous(), scale.dtype, scale.device),
        (id(bias), bias.data_ptr(), bias.is_contiguous())
        if type(bias) is Parameter
        else bias is not None and (bias.shape, bias.is_contiguous(), bias.dtype, bias.device),
        residual is not None
        and (residual.shape, residual.stride(), residual.dtype, residual.device, residual.data_ptr() & 15),
    )
    plan = weight.plans.get(key)
    if plan is None:
        plan = _plan(operation, x, weight, scale, bias, residual)
        if type(bias) is Parameter:  # So that no other tensor takes its identity or its address.
            vars(plan)["held"] = bias, bias.data
        if len(weight.plans) >= _MOST_PLANS:
            weight.plans.clear()
        weight.plans[key] = plan
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, scale, bias, residual)):
        return _WithoutBackward.apply(plan, x, scale, bias, residual)
    return plan(x, scale, bias, residual)


def simplified(operation: Operation, x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    """The same tensors, copied in the rare cases where no problem can describe their strides."""
    scale, bias, residual = epilogue
    if operation.is_linear:
        x = x if has_flat_tokens(x) else x.contiguous()
        residual = residual if residual is None or has_flat_tokens(residual) else residual.contiguous()
    scale, bias = (None if each is None else each.contiguous() for each in (scale, bias))
    return x, Epilogue(scale, bias, residual)


def _plan(
    operation: Operation,
    x: Tensor,
    weight: StoredWeight,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Plan:
    check_call(operation, x, weight, Epilogue(scale, bias, residual))
    shape = output_shape(operation, x, weight.shape)
    strides, dtype, device = output_strides(operation, x, shape), x.dtype, x.device
    if 0 in shape or x.is_meta:
        return lambda *_: torch.empty_strided(shape, strides, dtype=dtype, device=device)

    given = (x, scale, bias, residual)
    x, epilogue = simplified(operation, x, Epilogue(*given[1:]))
    simple = (x, *epilogue)
    problem = describe(operation, x, weight, epilogue)
    family, config = choose(problem, weight, operation.kernel)
    step, new_output = family.prepare(problem, weight, config), tensor_maker(shape, strides, dtype, device)

    def plan(x: Tensor, scale: Tensor | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = new_output()
        step(x, Epilogue(scale, bias, residual), y)
        return y

    if all(before is after for before, after in zip(given, simple, strict=True)):
        return plan
    return lambda x, *rest: plan((done := simplified(operation, x, Epilogue(*rest)))[0], *done[1])


class _WithoutBackward(torch.autograd.Function):
    """Lets a forward pass run with gradients on, and refuses to give a wrong gradient."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> Tensor:
        return plan(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ZeroskipError(NO_BACKWARD)
