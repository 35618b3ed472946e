"""Norms and gates as calls of a rewritten graph: one launch each, and PyTorch's own ops for a compiler."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._kernels.layout import Layout, alignment_of, layout_of, merged_stride, strides_for
from zeroskip._kernels.tokenwise import prepare_tokenwise
from zeroskip._kernels.tokenwise.rows import Formula, Rounding, Rows
from zeroskip._ops.conversion import to_layout
from zeroskip._ops.operation import activate
from zeroskip._runtime.memory import tensor_maker
from zeroskip._runtime.subclass import is_forward_ad, is_inside_vmap, is_traced


def tokenwise(formula: Formula) -> Callable[..., Tensor]:
    own_layout = tokenwise(formula._replace(layout=None)) if formula.layout else None

    def call(x: Tensor, other: Any = None, gain: Any = None, bias: Any = None) -> Tensor:
        if not is_traced(x) and (results := _launch(formula, None, True, x, other, gain, bias, None)):
            return results[0]
        if own_layout and formula.layout:
            return to_layout(own_layout(x, other, gain, bias), formula.layout, is_linear=True)
        return _in_torch(formula, x, other, gain, bias)

    return _named(call, "gate" if formula.kind == "gate" else "norm")


def rounded_tokenwise(
    formula: Formula, rounding: Rounding, round_apart: Callable[..., Any], keeps_floats: bool
) -> Callable[..., Any]:
    """For the input of `weight`. It gives the values, the tokens' scales, and with `keeps_floats` y too."""
    in_floats = tokenwise(formula)

    def call(weight: Any, x: Tensor, other: Any = None, gain: Any = None, bias: Any = None) -> Sequence[Any]:
        if not is_traced(x):
            scales = weight.inner_input_scales
            if results := _launch(formula, rounding, keeps_floats, x, other, gain, bias, scales):
                return results[1], results[2], results[0]
        y = x if formula.kind == "copy" else in_floats(x, other, gain, bias)
        return *round_apart(y, weight), y

    return _named(call, "rounding" if formula.kind == "copy" else f"rounded_{in_floats.__name__}")


def _named(function: Any, name: str) -> Any:
    function.__name__, function.reads_any_strides = name, True
    return function


def _in_torch(formula: Formula, x: Tensor, other: Any, gain: Any, bias: Any) -> Tensor:
    if formula.kind == "gate":
        return activate(x, formula.activation) * other
    if formula.kind == "layer_norm":
        return F.layer_norm(x, x.shape[-1:], gain, bias, formula.epsilon).to(formula.dtype)
    y = x.float()
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + formula.epsilon)
    if gain is not None:
        y = y * (gain.float() + formula.offset if formula.offset else gain)
    return (y if other is None else y + other).to(formula.dtype)


class _Place(NamedTuple):
    kind: type
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_negated: bool


def _launch(
    formula: Formula,
    rounding: Rounding | None,
    keeps_floats: bool,
    x: Tensor,
    other: Any,
    gain: Any,
    bias: Any,
    scales: Any,
) -> tuple[Any, Any, Any] | None:
    """y, its rounded values and the tokens' scales. None where no kernel serves, or gradients flow."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, other, gain, bias)):
        return None
    if is_inside_vmap() or is_forward_ad():
        return None
    # Written out, since on one token this function takes a CPU longer than the kernel does.
    places: Any = (
        (Tensor, x.shape, x.stride(), x.dtype, x.is_neg()),
        None if other is None else (type(other), other.shape, other.stride(), other.dtype, other.is_neg()),
        None if gain is None else (type(gain), gain.shape, gain.stride(), gain.dtype, gain.is_neg()),
        None if bias is None else (type(bias), bias.shape, bias.stride(), bias.dtype, bias.is_neg()),
    )
    if (plan := _plan(formula, rounding, keeps_floats, x.device, places)) is None:
        return None
    run, new_y, new_values, new_scales = plan
    y = new_y and new_y()
    values, sample = (new_values(), new_scales()) if rounding else (None, None)
    run(
        x.data_ptr(),
        0 if other is None else other.data_ptr(),
        0 if gain is None else gain.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        0 if y is None else y.data_ptr(),
        0 if values is None else values.data_ptr(),
        0 if sample is None else sample.data_ptr(),
    )
    return y, values, sample


@lru_cache(maxsize=1024)
def _plan(
    formula: Formula, rounding: Rounding | None, keeps_floats: bool, device: torch.device, given: Any
) -> tuple[Any, ...] | None:
    """The kernel, and what makes each of its results."""
    places = [each and _Place(*each) for each in given]
    x, other, *terms = places
    terms, shape = list(filter(None, terms)), x.shape
    if any(each.kind not in (Tensor, nn.Parameter) or each.is_negated for each in filter(None, places)):
        return None
    if 0 in shape or (other and (other.shape, other.dtype) != (shape, formula.dtype)):
        return None
    if any((each.shape, each.strides, each.dtype) != (shape[-1:], (1,), terms[0].dtype) for each in terms):
        return None
    y = _result_strides(formula, x) if keeps_floats else None
    values = rounding and _strides_in(shape, rounding.layout, rounding.dtype)
    is_elementwise = formula.kind == "gate" and rounding is None
    geometry = is_elementwise and _as_one_row(shape, x.strides, other.strides, y)
    geometry = geometry or _as_rows(shape, x.strides, other and other.strides, y, values)
    if not geometry:
        return None
    gain_dtype = terms[0].dtype if terms else None
    has_fixed_terms = all(each.kind is nn.Parameter for each in terms)
    rows = Rows(formula, rounding, device, x.dtype, gain_dtype, has_fixed_terms, *geometry)
    if (run := prepare_tokenwise(rows)) is None:
        return None
    return (
        run,
        y and tensor_maker(shape, y, formula.dtype, device),
        rounding and values and tensor_maker(shape, values, rounding.dtype, device),
        tensor_maker((rows.height,), (1,), torch.float32, device),
    )


def _result_strides(formula: Formula, x: _Place) -> tuple[int, ...]:
    like = torch.empty_strided(x.shape, x.strides, device="meta")
    if formula.layout or (formula.kind == "gate" and layout_of(like, is_linear=True) == "feature_major"):
        return _strides_in(x.shape, formula.layout or "feature_major", formula.dtype)
    return (like if formula.kind != "layer_norm" else like.contiguous()).clone().stride()


def _strides_in(shape: Sequence[int], layout: Layout, dtype: torch.dtype) -> tuple[int, ...]:
    return strides_for(shape, layout, is_linear=True, alignment=alignment_of(dtype))


def _as_one_row(shape: Sequence[int], *tensors: Any) -> tuple[Any, ...] | None:
    """If all lie alike in memory. The padding of feature-major rows is then computed with the rest."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len({tuple(strides[axis] for axis in axes) for strides in tensors}) > 1:
        return None
    span = 1 + sum((shape[axis] - 1) * tensors[0][axis] for axis in axes)
    return 1, 1, span, (0, 0), (0, 0), (span, 1), None


def _as_rows(shape: Sequence[int], x: Any, other: Any, y: Any, values: Any) -> tuple[Any, ...] | None:
    """The end of `Rows`. They are numbered in the order in which they are written."""
    if shape[-1] > 1 and (x[-1] != 1 or (other and other[-1] != 1)):
        return None
    axes = sorted((axis for axis, size in enumerate(shape[:-1]) if size > 1), key=lambda i: -(values or y)[i])

    def pitch(strides: Any, some: list[int]) -> int | None:
        return merged_stride([shape[i] for i in some], [strides[i] for i in some]) if some else 0

    written = [each and (pitch(each, axes) if axes else shape[-1], each[-1]) for each in (y, values)]
    for place in (len(axes), len(axes) - 1)[: 1 if values else 2]:
        tokens, heads = axes[:place], axes[place:]
        read = [each and (pitch(each, tokens), pitch(each, heads)) for each in (x, other)]
        if not any(each and None in each for each in (*read, *written)):
            return math.prod(shape[:-1]), math.prod(shape[i] for i in heads), shape[-1], *read, *written
    return None
