"""softmax(query @ key * scale + addends) @ value, where `can_attend`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zeroskip._kernels.attention import MOST_AXES, launch_attention
from zeroskip._ops.library import register
from zeroskip._runtime.subclass import is_traced


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addends: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    scale: float,
    heads_are_inner: bool,
) -> Tensor:
    """Each addend broadcasts to its shape, which is a view of the scores. It has no backward pass.

    With `heads_are_inner` the result is contiguous once its heads and its tokens are swapped.
    """
    sizes = [size for shape in shapes for size in (*[1] * (MOST_AXES - len(shape)), *shape)]
    function = torch.ops.zeroskip.attention if is_traced(query) else _attention
    return function(query, key, value, list(addends), sizes, scale, heads_are_inner)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addends: list[Tensor],
    sizes: list[int],
    scale: float,
    heads_are_inner: bool,
) -> Tensor:
    out = _new_output(query, key, value, heads_are_inner)
    expanded = [each.expand(sizes[MOST_AXES * place :][:MOST_AXES]) for place, each in enumerate(addends)]
    query, key, value, *expanded = (each.resolve_neg() for each in (query, key, value, *expanded))
    launch_attention(query, key, value, expanded, scale, out)
    return out


def _new_output(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    *batch, tokens, _ = query.shape
    if rest[-1]:  # heads_are_inner
        return query.new_empty((*batch[:-1], tokens, batch[-1], value.shape[-1])).transpose(-3, -2)
    return query.new_empty((*batch, tokens, value.shape[-1]))


register(
    "attention(Tensor query, Tensor key, Tensor value, Tensor[] addends, int[] sizes, float scale, "
    "bool heads_are_inner) -> Tensor",
    _attention,
    _new_output,
)
