"""Runs an operation: plans it once for each shape of input, then only launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight, in_form
from zeroskip._formats.stacking import some_rows
from zeroskip._formats.tensor import Choice, Description
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Epilogue, Family, Problem
from zeroskip._ops.operation import (
    Operation,
    allows_tf32,
    check_call,
    describe,
    output_shape,
    output_strides,
    simplified,
)
from zeroskip._ops.tuning import choose
from zeroskip._runtime.memory import tensor_maker
from zeroskip._runtime.subclass import is_forward_ad

Plan = Callable[[Tensor, Epilogue], Tensor]

NO_BACKWARD = (
    "a packed layer has no backward pass. Train the pruned model under zeroskip.hold_masks and "
    "accelerate it afterwards, or take a plain model back with zeroskip.to_dense."
)

# Keeps memory flat when the number of tokens never repeats.
_MOST_PLANS = 128


def run_eagerly(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue, description: str
) -> Tensor:
    plan = plan_for(operation, x, weight, epilogue, description)
    learns = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *epilogue[:3]))
    if learns or is_forward_ad():
        return _WithoutBackward.apply(plan, x, *epilogue[:3])
    return plan(x, epilogue)


def plan_for(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue, description: str
) -> Plan:
    # The key holds all that `check_call` and the kernels look at, so a hit needs no checks.
    dtype, (scale, bias, residual, _) = x.dtype, epilogue
    key = (
        operation,
        description,
        (x.shape, x.stride(), dtype, x.device, x.data_ptr() & 15, x.is_neg()),
        dtype is torch.float32 and x.is_cuda and allows_tf32(operation),
        scale is not None and (scale.shape, scale.is_contiguous(), scale.dtype, scale.device),
        bias is not None and (bias.shape, bias.is_contiguous(), bias.dtype, bias.device, bias.is_neg()),
        residual is not None and (residual.shape, residual.stride(), residual.dtype, residual.device),
        residual is not None and (residual.data_ptr() & 15, residual.is_neg()),
    )
    plan = weight.plans.get(key)
    if plan is None:
        plan = _plan(operation, x, weight, epilogue, description)
        if len(weight.plans) >= _MOST_PLANS:
            weight.plans.clear()
        weight.plans[key] = plan
    return plan


def choice_for(description: str, x: Tensor) -> Choice:
    """What the layer was tuned to use for an input of this size."""
    tuning = Description.parse(description).tuning
    choices = tuning.choices if tuning.holds_for(x.device, x.dtype) else ()
    return next((each for each in choices if each.up_to is None or x.numel() <= each.up_to), Choice())


def resolve(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue, description: str
) -> tuple[Problem, StoredWeight, Family, Any]:
    """For a checked and simplified call: the form of the weight, the family and the configuration."""
    kernel, form, _ = Choice(operation.kernel) if operation.kernel else choice_for(description, x)
    own = weight
    if form is not None or weight.dtype != x.dtype:
        weight = own.derive(
            (form, x.dtype), lambda: (in_form(own.to_dense(), form) if form else own).to(x.dtype)
        )
    problem = describe(operation, x, weight, epilogue)
    if operation.kernel is None and kernel is not None:
        kernel = kernel if kernel in FAMILIES and not FAMILIES[kernel].refusal(problem, weight) else None
    return problem, weight, *choose(problem, weight, kernel)


def _plan(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue, description: str
) -> Plan:
    weight = weight if operation.rows is None else some_rows(weight, *operation.rows)
    check_call(operation, x, weight, epilogue)
    shape = output_shape(operation, x, weight.shape)
    new_output = tensor_maker(shape, output_strides(operation, x, shape), x.dtype, x.device)
    if 0 in shape or x.is_meta:
        return lambda *_: new_output()
    simple_x, simple_epilogue = simplified(operation, x, epilogue)
    problem, weight, family, config = resolve(operation, simple_x, weight, simple_epilogue, description)
    step = family.prepare(problem, weight, config)

    def plan(x: Tensor, epilogue: Epilogue) -> Tensor:
        y = new_output()
        step(x, epilogue, y)
        return y

    if all(given is used for given, used in zip((x, *epilogue), (simple_x, *simple_epilogue), strict=True)):
        return plan
    return lambda x, epilogue: plan(*simplified(operation, x, epilogue))


class _WithoutBackward(torch.autograd.Function):
    """Lets a forward pass run with gradients on, and refuses to give a wrong gradient."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, *epilogue: Any) -> Tensor:
        return plan(x, Epilogue(*epilogue))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ZeroskipError(NO_BACKWARD)

    jvp = backward
