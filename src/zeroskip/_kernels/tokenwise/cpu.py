"""Plans tokenwise.c, which lies with the headers that it includes."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any, get_args

import torch

from zeroskip._kernels.cpu import library
from zeroskip._kernels.cpu.library import named
from zeroskip._kernels.tokenwise.rows import Kind, Rows
from zeroskip._runtime import native

SOURCE = library.SOURCE.with_name("tokenwise.c")


class _Plan(ctypes.Structure):
    _fields_ = (
        *named(ctypes.c_int64, "formula activation count heads width"),
        *named(ctypes.c_int64 * 2, "x other"),
        *named(ctypes.c_int64, "is_static least_elements"),
        *named(ctypes.c_float, "epsilon offset"),
    )


def prepare_on_cpu(rows: Rows) -> Callable[..., None] | None:
    formula, rounding = rows.formula, rows.rounding
    is_float32 = {formula.dtype, rows.x_dtype, rows.gain_dtype} <= {torch.float32, None}
    is_standard = {rows.y, rows.rounded} <= {(rows.width, 1), None}
    if not (is_float32 and is_standard) or (rounding and rounding.dtype != torch.int8):
        return None
    target = native.instruction_set()
    with library.compiling:
        if (function := _entry(target)) is None:
            return None
    plan = library.plan_of(
        _Plan,
        formula=get_args(Kind).index(formula.kind),
        activation=library.ACTIVATIONS.index(formula.activation),
        count=rows.height,
        heads=rows.heads,
        width=rows.width,
        x=rows.x,
        other=rows.other,
        is_static=rounding and rounding.is_static,
        least_elements=math.ceil(library.LEAST_WORK * target.lanes / 10),
        epsilon=formula.epsilon,
        offset=formula.offset,
    )

    def run(*addresses: int) -> None:
        if function(plan, *addresses):
            raise MemoryError(library.NO_SCRATCH)

    return run


@cache
def _entry(target: native.InstructionSet) -> Any:
    """None where no C code can run, which the layers' kernels warn of."""
    try:
        return library.opened(SOURCE, target, {"run_tokenwise": 9}).run_tokenwise
    except native.NativeError:
        return None
