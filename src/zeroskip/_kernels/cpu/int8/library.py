"""The compiled kernels for eight bits, and the structures of call.h and rounding.h."""

import ctypes
from functools import cache
from typing import Any

from torch import Tensor

from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.library import named
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._runtime import native

SOURCE = library.SOURCE.with_name("int8_kernels.c")

_ENTRIES = {"run_rows": 10, "run_columns": 10, "run_sums": 10, "run_byte_pool": 10, "run_rounding": 5}


class Layer(ctypes.Structure):
    _fields_ = (
        *library.CONVOLUTION,
        *named(ctypes.c_int64, "groups samples_run_fastest sample_step"),
        *named(ctypes.c_int64, "pitch panel_positions teams share uses_tiles plane_bytes"),
        *named(ctypes.c_void_p, "starts places values first_sums output_rows"),
        *named(ctypes.c_int64, "grain write_grain"),
    )


class Rounding(ctypes.Structure):
    _fields_ = (
        *named(ctypes.c_int64 * 3, "sizes x y"),
        *named(ctypes.c_int64, "sample_axis channel_axis is_static grain"),
    )


def why_unavailable() -> str | None:
    """Compiles the kernels if need be. Warns the first time that it finds they cannot run."""
    found = _library()
    return found if isinstance(found, str) else None


def integer_set() -> native.InstructionSet:
    """The one that the kernels were built for."""
    found = _library()
    assert not isinstance(found, str)
    return found[1]


def skips_inputs() -> bool:
    """Whether nonzeros.h was built."""
    return integer_set() == native.AVX2


def entry_named(name: str) -> Any:
    return getattr(_library()[0], name)


def native_step(entry: str, problem: Problem, **fields: int | Tensor | None) -> Step:
    order = {
        "samples_run_fastest": problem.y.strides[0] == 1,
        "sample_step": problem.sample_scales > 1,
    }
    plan = library.plan_of(Layer, **library.convolution_fields(problem), **order, **fields)
    function = entry_named(entry)

    def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
        scale, bias, residual, (weight_scales, sample_scales, residual_scales, output_scales) = epilogue
        if function(
            plan,
            x.data_ptr(),
            None if scale is None else scale.data_ptr(),
            None if bias is None else bias.data_ptr(),
            None if residual is None else residual.data_ptr(),
            None if weight_scales is None else weight_scales.data_ptr(),
            None if sample_scales is None else sample_scales.data_ptr(),
            None if residual_scales is None else residual_scales.data_ptr(),
            None if output_scales is None else output_scales.data_ptr(),
            y.data_ptr(),
        ):
            raise MemoryError(library.NO_SCRATCH)

    return step


def _library() -> tuple[ctypes.CDLL, native.InstructionSet] | str:
    with library.compiling:
        return _load(native.integer_sets(native.instruction_set()))


@cache
def _load(targets: tuple[native.InstructionSet, ...]) -> tuple[ctypes.CDLL, native.InstructionSet] | str:
    try:
        return library.opened(SOURCE, targets[0], _ENTRIES), targets[0]
    except native.NativeError as error:
        return _load(targets[1:]) if targets[1:] else library.warned(error)
