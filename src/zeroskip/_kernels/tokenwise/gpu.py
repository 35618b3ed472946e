"""Divides rows among the threads of tokenwise.cu and transposing.cu, and launches them."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from zeroskip._kernels.cuda import DTYPE_CODES, MOST_POSITIONS, TYPE_CODES, divisor_bytes, variant_for
from zeroskip._kernels.layout import next_power_of_two, round_up
from zeroskip._kernels.tokenwise.rows import Kind, Rows
from zeroskip._model.rounding import FP8
from zeroskip._runtime import nvrtc
from zeroskip._runtime.arguments import Long, lay_out
from zeroskip._runtime.gpu import Gpu, gpu_of
from zeroskip._runtime.launch import Launch

_SOURCE, _TRANSPOSING = (Path(__file__).with_name(name) for name in ("tokenwise.cu", "transposing.cu"))

_RUN, _BLOCK, _MOST_THREADS, _MOST_RUNS, _LARGEST_CLUSTER, _TRANSPOSED_TOKENS = 8, 128, 1024, 8, 8, 16
# Up to the first, a thread writes feature-major tokens an element at a time. From there to the second, a
# conversion of its own is faster.
_MOST_SCATTERED, _LEAST_TRANSPOSED = 4, 64
# More blocks in clusters hold up the layer that runs next.
_MOST_CLUSTERED_BLOCKS = 32
_MANY_ELEMENTS = 3 * 2**20


class Split(NamedTuple):
    """tokenwise.cu explains the words."""

    runs: int
    team: int
    parts: int


def prepare_on_gpu(rows: Rows) -> Callable[..., None] | None:
    gpu = gpu_of(rows.device)
    if gpu is None or not _can_compile(rows, gpu) or rows.height * rows.width > MOST_POSITIONS:
        return None
    heights = 1, _MOST_CLUSTERED_BLOCKS, MOST_POSITIONS
    every_runs = {split_for(rows._replace(height=each), gpu).runs for each in heights}
    if max(every_runs) > _MOST_RUNS:
        return None
    is_whole = not any(each % _RUN for each in (rows.width, *rows.x, *(rows.other or ())))
    is_bare_norm = rows.formula.kind == "rms_norm" and not (rows.rounding or rows.other or rows.heads > 1)
    # All that another number of tokens may need.
    variants = [variant_of(rows, runs) for runs in every_runs] + [transposing_variant(rows)] * is_bare_norm
    nvrtc.precompile(variants, gpu.code_target)
    split = split_for(rows, gpu)
    ragged = cache(partial(launch_for, rows, split, "ragged"))
    if not _is_transposed(rows):
        aligned = launch_for(rows, split, "kernel") if is_whole else ragged()
    elif rows.height <= _MOST_SCATTERED:
        aligned = ragged()
    elif is_whole and is_bare_norm and rows.height >= _LEAST_TRANSPOSED:
        aligned = transposing_launch(rows, gpu)
    else:
        return None
    return lambda *addresses: (ragged() if reduce(operator.or_, addresses) % 16 else aligned)(*addresses)


def split_for(rows: Rows, gpu: Gpu) -> Split:
    """From timings on an H200. Few tokens want short threads, and many want small blocks."""
    needed, parts = math.ceil(rows.width / _RUN), 1
    if _is_elementwise(rows):
        return split_into(rows, 1, math.ceil(needed / _BLOCK))
    if gpu.is_hopper and (rows.formula.kind == "gate" or _is_transposed(rows)):
        most = min(_LARGEST_CLUSTER, _MOST_CLUSTERED_BLOCKS // rows.height, needed // _BLOCK)
        parts = 1 << max(1, most).bit_length() - 1
    is_heavy = rows.rounding is not None and rows.formula.kind != "copy" and needed >= 4 * _BLOCK
    least = 4 if is_heavy and rows.height * rows.width > _MANY_ELEMENTS else 2
    # A row has at most the warps of two whole blocks.
    runs = next_power_of_two(math.ceil(needed / _MOST_THREADS / min(parts, 2)))
    return split_into(rows, max(least, runs), parts)


def split_into(rows: Rows, runs: int, parts: int) -> Split:
    threads = math.ceil(rows.width / (_RUN * runs * parts))
    return Split(runs, next_power_of_two(threads) if threads <= 32 else round_up(threads, 32), parts)


def variant_of(rows: Rows, runs: int) -> nvrtc.Variant:
    formula, rounding = rows.formula, rows.rounding
    own = DTYPE_CODES[formula.dtype]
    return variant_for(
        _SOURCE,
        formula.dtype,
        formula.activation,
        KIND=get_args(Kind).index(formula.kind),
        RUNS=runs,
        HAS_OTHER=rows.other is not None,
        IS_STATIC=bool(rounding and rounding.is_static),
        X_TYPE=own,
        RESIDUAL_TYPE=own,
        Y_TYPE=TYPE_CODES[rounding.dtype] if rounding else own,
        **_float_inputs(rows),
    )


def transposing_variant(rows: Rows) -> nvrtc.Variant:
    return variant_for(_TRANSPOSING, rows.formula.dtype, None, **_float_inputs(rows))


def launch_for(rows: Rows, split: Split, entry: str) -> Callable[..., None]:
    runs, team, parts = split
    rows_in_block = _BLOCK // team if team <= 32 else 1
    strides = (each for pair in (rows.x, rows.other, rows.y, rows.rounded) for each in pair or (0, 0))
    fixed = lay_out(
        *map(Long, strides),
        *(rows.height, rows.width, rows_in_block, rows.has_fixed_terms),
        *(rows.formula.epsilon, rows.formula.offset, 1 / rows.width),
        divisor_bytes(rows.heads, team, parts),
    )
    return Launch(
        variant_of(rows, runs),
        rows.device,
        blocks=math.ceil(rows.height / rows_in_block) * parts,
        threads=team * rows_in_block,
        pointers=8,
        fixed=fixed,
        entry=entry,
        cluster=1 if _is_elementwise(rows) else parts,
    )


def transposing_launch(rows: Rows, gpu: Gpu) -> Callable[..., None]:
    assert rows.y is not None
    groups = math.ceil(rows.height / _TRANSPOSED_TOKENS)
    part_width = round_up(math.ceil(rows.width / max(1, gpu.multiprocessors // groups)), 16 * _RUN)
    parts = math.ceil(rows.width / part_width)
    fixed = lay_out(
        *(Long(rows.x[0]), Long(rows.y[1]), rows.height, rows.width, part_width),
        *(rows.formula.epsilon, rows.formula.offset, divisor_bytes(parts)),
    )
    threads = 32 * _TRANSPOSED_TOKENS
    launch = Launch(
        transposing_variant(rows),
        rows.device,
        blocks=groups * parts,
        threads=threads,
        pointers=3,
        fixed=fixed,
    )
    return lambda x, other, gain, bias, scales, y, *_: launch(x, gain, y)


def _can_compile(rows: Rows, gpu: Gpu) -> bool:
    dtype = rows.formula.dtype
    is_fp8 = rows.rounding is not None and rows.rounding.dtype == FP8
    oldest = (8, 9) if is_fp8 else (8, 0) if dtype == torch.bfloat16 else (7, 5)
    has_types = dtype in DTYPE_CODES and {rows.x_dtype, rows.gain_dtype} <= {dtype, torch.float32, None}
    return has_types and gpu.capability >= oldest and nvrtc.why_unavailable() is None


def _float_inputs(rows: Rows) -> dict[str, int]:
    return {"X_IS_FLOAT": rows.x_dtype == torch.float32, "GAIN_IS_FLOAT": rows.gain_dtype == torch.float32}


def _is_elementwise(rows: Rows) -> bool:
    return rows.formula.kind == "gate" and rows.rounding is None


def _is_transposed(rows: Rows) -> bool:
    return any(each is not None and each[1] != 1 for each in (rows.y, rows.rounded))
