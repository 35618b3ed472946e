"""The check of a kernel on eight-bit operands against exact arithmetic."""

from typing import NamedTuple

import torch
from gpus import skip_without_fp8
from layer_cases import in_layout, reference

from zeroskip._formats import store
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Epilogue, Scales
from zeroskip._model.rounding import Quantization, dtype_of, in_eight_bits
from zeroskip._ops.operation import describe, output_shape, output_strides


class Types(NamedTuple):
    precision: str = "int8"
    floats: torch.dtype = torch.float16
    rounds_output: bool = False
    rounds_residual: bool = False
    sample_scales: str | None = None
    """Either "one" or "each"."""


def eight_bit_call(case, mask, pattern, types, device, input_zeros=None):
    """The operation, x, the weight as kernels get it, the epilogue, and the exact result before rounding.

    Every scale is a power of two. int8 takes its whole range, and fp8 numbers that it sums exactly.
    With a share of `input_zeros`, x has no negative value.
    """
    dtype = dtype_of(types.precision)
    most = 127 if dtype == torch.int8 else 2

    def integers(shape, least=-most, most=most):
        return torch.randint(least, most + 1, shape, device=device).float()

    def powers(count, around):
        return 2.0 ** (integers((count,), -1, 1) + around)

    def rounded(shape, layout, dtype=dtype, zeros=None):
        values = integers(shape, -most - (dtype == torch.int8))
        if zeros is not None:
            values = integers(shape, 1) * (torch.rand(shape, device=device) >= zeros)
        laid = in_layout(values, layout)
        memory = laid.as_strided((laid.untyped_storage().nbytes() // 4,), (1,), 0).nan_to_num(most).to(dtype)
        return values, memory.as_strided(laid.shape, laid.stride(), laid.storage_offset())

    rows, batch = case.weight[0], case.x[0]
    weight, ones = integers(case.weight) * mask.to(device), torch.ones(max(case.weight))
    exactly = Quantization(types.precision, ones[:rows], ones[: case.weight[1]])
    packed = store(weight.cpu(), pattern, exactly).to(device).rounded
    operation = case.operation._replace(float_dtype=types.floats)
    x_dtype = types.floats if types.precision == "int8-weights" else dtype
    x_values, x = rounded(case.x, case.layout, x_dtype, input_zeros)
    typical = (most**2 // 3 * int(weight[0].numel() ** 0.5)).bit_length()
    samples = {None: None, "one": powers(1, 0), "each": powers(batch, 0)}[types.sample_scales]
    has_rounded_residual = case.residual and types.rounds_residual
    scales = Scales(
        powers(rows, 2 - typical),
        samples,
        powers(rows, 2 - most.bit_length()) if has_rounded_residual else None,
        powers(rows, -4) if types.rounds_output else None,
    )
    scale = powers(rows, 0) * (2 * integers((rows,), 0, 1) - 1) if case.scale else None
    bias = integers((rows,), -2, 2).to(types.floats) if case.bias else None
    unpooled = output_shape(operation._replace(pool=None), x, weight.shape)
    per_channel, added, residual = (-1, *[1] * (x.ndim - 2)), None, None
    if has_rounded_residual:
        added, residual = rounded(unpooled, case.residual)
        added = added * scales.residual.view(per_channel)
    elif case.residual:
        added = residual = in_layout(integers(unpooled, -2, 2).to(types.floats), case.residual)
    x_values = x_values if samples is None else x_values * samples.view(-1, *[1] * (x.ndim - 1))
    operands = x_values, weight, scales.weight * (1 if scale is None else scale), bias, added
    exact = reference(case, *(None if each is None else each.double() for each in operands))
    exact = exact / scales.output.view(per_channel) if types.rounds_output else exact
    return operation, x, packed, Epilogue(scale, bias, residual, scales), exact


def check_eight_bits(
    kernel, case, mask, pattern, types, device, *, wanted=lambda config: True, input_zeros=None
):
    """Checks every wanted configuration on a poisoned output. Without a smooth activation it is exact."""
    if types.precision == "fp8" and device == "cuda" and kernel != "dense":
        skip_without_fp8()
    operation, x, packed, epilogue, exact = eight_bit_call(case, mask, pattern, types, device, input_zeros)
    family, problem = FAMILIES[kernel], describe(operation, x, packed, epilogue)
    assert family.refusal(problem, packed) is None
    dtype = problem.output_dtype
    expected = (in_eight_bits(exact.float(), dtype) if types.rounds_output else exact.to(dtype)).double()
    # A residual that a second pass adds meets a product that was rounded already.
    is_exact = case.activation in (None, "relu", "relu6") and (
        not case.residual or types.floats.itemsize == 4
    )
    allowed = 0 if is_exact else 2 * torch.finfo(types.floats).eps * (exact.abs().max() + 8)
    if types.rounds_output and not is_exact:
        allowed = allowed + (1 if dtype == torch.int8 else expected.abs() / 8 + 2**-9)
    configs = [config for config in family.configs(problem, packed) if wanted(config)]
    passed = []
    for config in configs:
        y = x.new_empty_strided(exact.shape, output_strides(operation, x, tuple(exact.shape)), dtype=dtype)
        y.untyped_storage().fill_(0x7F)
        family.prepare(problem, packed, config)(x, epilogue, y)
        passed.append(((y.double() - expected).abs() <= allowed).all())
    assert configs
    wrong = [config for config, ok in zip(configs, torch.stack(passed).tolist(), strict=True) if not ok]
    assert not wrong, wrong
