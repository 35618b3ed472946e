"""What a planner asks about a call: which kernels can run it, and how long each takes."""

import torch
from torch import Tensor

from zeroskip._formats import QuantizedWeight, StoredWeight
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import NO_EPILOGUE, Epilogue
from zeroskip._ops.lowering import lowered
from zeroskip._ops.operation import Operation, check_call, describe, output_shape, output_strides
from zeroskip._ops.tuning import family_named, measure
from zeroskip._runtime.timer import timed

_roundings: dict[object, float] = {}
"""Microseconds, so that all the kernels of a layer are charged the same for rounding its input."""


def refusals(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE
) -> dict[str, str | None]:
    """For each kernel, most promising first, why it cannot run this call, or None if it can."""
    check_call(operation, x, weight, epilogue)
    operation, x, weight, epilogue, _ = lowered(operation, x, weight, epilogue)
    problem = describe(operation, x, weight, epilogue)
    return {name: family.refusal(problem, weight) for name, family in FAMILIES.items()}


@torch.no_grad()
def tune(operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE) -> float:
    """Microseconds of `operation.kernel` at its best, conversions included and host time not.

    The result is cached on disk, and later calls of the same shape and layout use that configuration.
    """
    kernel, given = operation.kernel, (x, epilogue)
    assert kernel is not None
    check_call(operation, x, weight, epilogue)
    is_static = isinstance(weight, QuantizedWeight) and weight.scheme.is_static
    operation, x, weight, epilogue, operands = lowered(operation, x, weight, epilogue)
    problem = describe(operation, x, weight, epilogue)
    shape = output_shape(operation, x, weight.shape)
    y = x.new_empty_strided(shape, output_strides(operation, x, shape), dtype=problem.output_dtype)
    family = family_named(kernel, problem, weight)
    microseconds = measure(family, problem, weight, x, epilogue, y).microseconds
    if operands is None or given[0].dtype == x.dtype:
        return microseconds
    key = given[0].shape, given[0].stride(), given[0].dtype, problem.x, x.dtype, x.device, is_static
    if key not in _roundings:
        _roundings[key] = timed([lambda: operands(*given)], x.device, repeats=3).microseconds
    return microseconds + _roundings[key]
