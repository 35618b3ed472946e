"""What a planner asks about a call: which kernels can run it, and how long each takes."""

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import NO_EPILOGUE, Epilogue
from zeroskip._ops.operation import Operation, check_call, describe, output_shape, output_strides, simplified
from zeroskip._ops.tuning import family_named, measure


def refusals(
    operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE
) -> dict[str, str | None]:
    """For each kernel, most promising first, why it cannot run this call, or None if it can."""
    check_call(operation, x, weight, epilogue)
    x, epilogue = simplified(operation, x, epilogue)
    problem = describe(operation, x, weight, epilogue)
    return {name: family.refusal(problem, weight) for name, family in FAMILIES.items()}


@torch.no_grad()
def tune(operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue = NO_EPILOGUE) -> float:
    """Microseconds of `operation.kernel` at its best, conversions included and host time not.

    The result is cached on disk, and later calls of the same shape and layout use that configuration.
    """
    assert operation.kernel is not None
    check_call(operation, x, weight, epilogue)
    x, epilogue = simplified(operation, x, epilogue)
    problem = describe(operation, x, weight, epilogue)
    shape = output_shape(operation, x, weight.shape)
    y = x.new_empty_strided(shape, output_strides(operation, x, shape))
    family = family_named(operation.kernel, problem, weight)
    return measure(family, problem, weight, x, epilogue, y).microseconds
