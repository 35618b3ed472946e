"""Turns a call with a quantized weight into what a kernel takes: eight-bit operands and their scales."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._formats import QuantizedWeight, StoredWeight, VectorWeight, store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.layout import Layout, layout_of
from zeroskip._kernels.problem import Epilogue, Scales
from zeroskip._model.rounding import LARGEST, UNSCALED
from zeroskip._ops.operation import Operation, describe, float_dtype, simplified
from zeroskip._ops.rounding import as_scales, round_eagerly, rounding_plan

_FEW_POSITIONS = 128

Operands = Callable[[Tensor, Epilogue], tuple[Tensor, Epilogue]]


class Lowered(NamedTuple):
    """A call as its kernel gets it."""

    operation: Operation
    x: Tensor
    weight: StoredWeight
    epilogue: Epilogue
    operands: Operands | None = None
    """Gives the kernel's x and epilogue for any call like this one. None if they are the call's own."""


def lowered(operation: Operation, x: Tensor, weight: StoredWeight, epilogue: Epilogue) -> Lowered:
    """For a checked call. It rounds x if that is called for."""
    given = x, *epilogue
    x, epilogue = simplified(operation, x, epilogue)
    is_simple = all(old is new for old, new in zip(given, (x, *epilogue), strict=True))
    simple: Operands | None = None if is_simple else lambda *own: simplified(operation, *own)
    if not isinstance(weight, QuantizedWeight):
        return Lowered(operation, x, weight, epilogue, simple)
    if not weight.rounds_input:
        return _weights_only(Lowered(operation, x, weight, epilogue, simple), weight)
    scaled = _scaling(operation, x, weight, epilogue.scales)
    operands: Operands = scaled if is_simple else lambda *own: scaled(*simplified(operation, *own))
    layout = operation.layout or layout_of(x, is_linear=operation.is_linear)
    inner = operation._replace(layout=layout, float_dtype=float_dtype(operation, x, weight))
    x, epilogue = scaled(x, epilogue)
    return Lowered(inner, x, weight.rounded, epilogue, operands)


def layout_for_rounding(device: torch.device, own: Layout, has_vectors: bool, is_linear: bool) -> Layout:
    """Rounding copies x anyway, so on a GPU it writes the layout that the weight's kernels read."""
    if device.type != "cuda":
        return own
    if has_vectors:
        return "feature_major"
    return "standard" if is_linear else "channels_last"


def _weights_only(call: Lowered, weight: QuantizedWeight) -> Lowered:
    """A kernel that widens the weight as it reads gains where memory is the limit. Others run a copy."""
    operation, x, _, epilogue, simple = call
    scales = Scales(weight.parts["scales"])
    problem = describe(operation, x, weight.rounded, epilogue._replace(scales=scales))
    families = [family for name, family in FAMILIES.items() if operation.kernel in (None, name)]
    is_wanted = weight.saves_memory or problem.y.positions <= _FEW_POSITIONS
    is_served = is_wanted and any(family.refusal(problem, weight.rounded) is None for family in families)
    if not (is_served and weight.input_key.endswith(UNSCALED)):
        if weight.saves_memory:  # It is unpacked for each call.
            return call
        return call._replace(
            weight=weight.derive("copy", lambda: store(weight.to_dense(), str(weight.pattern)))
        )

    def operands(x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        x, (scale, bias, residual, _) = simple(x, epilogue) if simple else (x, epilogue)
        return x, Epilogue(scale, bias, residual, scales)

    return Lowered(operation, x, weight.rounded, epilogue._replace(scales=scales), operands)


def _scaling(operation: Operation, x: Tensor, weight: QuantizedWeight, given: Scales) -> Operands:
    row_scales, input_scales = weight.parts["scales"], weight.parts["input_scales"]

    def with_scales(epilogue: Epilogue, sample: Tensor | None) -> Epilogue:
        scale, bias, residual, (_, _, of_residual, of_output) = epilogue
        of_residual = None if of_residual is None else as_scales(of_residual)
        of_output = None if of_output is None else as_scales(of_output)
        return Epilogue(scale, bias, residual, Scales(row_scales, sample, of_residual, of_output))

    if not operation.is_linear and len(input_scales) != x.shape[1]:  # `pack` cannot know the groups.
        input_scales = weight.derive(x.shape[1], lambda: input_scales.new_ones(x.shape[1]))
    if x.dtype in LARGEST:
        return lambda x, epilogue: (x, with_scales(epilogue, epilogue.scales.sample))
    dtype, is_linear = weight.rounded.dtype, operation.is_linear
    layout = layout_for_rounding(
        x.device, layout_of(x, is_linear=is_linear), weight.kind is VectorWeight, is_linear
    )
    place = x.shape, x.stride(), x.data_ptr() % 16, x.dtype, x.device
    rounding = rounding_plan(*place, dtype, weight.scheme.is_static, layout, is_linear)

    def by_own_scales(x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        values, sample = rounding(x, input_scales)
        return values, with_scales(epilogue, sample)

    def by_given_scales(x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        sample, scales = epilogue.scales.sample, input_scales
        assert sample is not None
        if len(sample) == 1:
            scales = input_scales * sample
        else:
            x = x.to(torch.float32) / sample.view((*x.shape[:-1], 1) if is_linear else (-1, 1, 1, 1))
        values, one_or_nan = round_eagerly(x, scales, dtype, True, layout, is_linear)
        return values, with_scales(epilogue, one_or_nan.mul_(sample))

    return by_own_scales if given.sample is None else by_given_scales
