"""Spells out the products that PyTorch hides inside one operation, so that each can be fitted by itself.

Each function takes a call's arguments, and `whole`, which runs an operation as it is.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Whole = Callable[..., Any]
Slices = Callable[[Any], Sequence[Tensor] | None]
"""Gives the parts of a tensor that is fitted in parts."""

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def _attention(whole: Whole, slices: Slices, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The projections are made apart, and the operation gets identities in their place."""
    given = _ATTENTION.bind(*args, **kwargs).arguments
    names, joint, bias = ("q", "k", "v"), given["in_proj_weight"], given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{name}_proj_weight"] for name in names]
    else:
        weights = list(slices(joint) or joint.chunk(3))
    biases = [None] * 3 if bias is None else slices(bias) or bias.chunk(3)
    for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
        given[name] = F.linear(given[name], weight, bias)
    weight, bias = given["out_proj_weight"], given["out_proj_bias"]
    identity = torch.eye(weight.shape[0], dtype=weight.dtype, device=given["query"].device)
    given |= {f"{name}_proj_weight": identity for name in (*names, "out")}
    given |= {"in_proj_weight": None, "in_proj_bias": None, "out_proj_bias": None}
    heads, attention = whole(function, **given | {"use_separate_proj_weight": True})
    return F.linear(heads, weight, bias), attention


def _recurrence(whole: Whole, _: Slices, function: Any, x: Tensor, *args: Any) -> Any:
    """One layer at a time. Its outputs stand for the states that its recurrent weights meet."""
    sizes, (state, tensors, has_bias, count, *options) = (
        (args[:1], args[1:]) if isinstance(args[3], bool) and not isinstance(args[2], bool) else ((), args)
    )
    directions, finals = 1 + options[2], []
    width = len(tensors) // count // directions

    def run(*arguments: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # cuDNN's, that the weights are not in one block.
            return function(*arguments)

    for first in range(0, count * directions, directions):
        own = tensors[first * width : (first + directions) * width]
        rows = slice(first, first + directions)
        start = state[rows] if isinstance(state, Tensor) else [each[rows] for each in state]
        arguments = x, *sizes, start, own, has_bias, 1, *options
        for place in range(0, len(own), width):
            F.linear(x, own[place], own[place + 2] if has_bias else None)
        for direction, states in enumerate(whole(run, *arguments)[0].chunk(directions, -1)):
            F.linear(states, own[direction * width + 1], own[direction * width + 3] if has_bias else None)
        x, *final = whole(run, *arguments)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _cell(whole: Whole, _: Slices, function: Any, x: Tensor, state: Any, *tensors: Any) -> Any:
    F.linear(x, *tensors[0::2])
    F.linear(state if isinstance(state, Tensor) else state[0], *tensors[1::2])
    return whole(function, x, state, *tensors)


def _index(whole: Whole, slices: Slices, function: Any, tensor: Tensor, index: Any) -> Any:
    """An expert's weight, which stays known as that."""
    is_one = type(index) is int or (
        isinstance(index, Tensor) and not index.ndim and index.dtype != torch.bool
    )
    experts = slices(tensor) if is_one and tensor.ndim == 3 else None
    return whole(function, tensor, index) if experts is None else experts[int(index)]


def _batched(whole: Whole, slices: Slices, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Every expert on tokens of its own."""
    is_plain = len(args) == 2 and not kwargs and args[0].ndim == args[1].ndim == 3
    experts = slices(args[1]) if is_plain and args[0].shape[0] == args[1].shape[0] else None
    if experts is None:
        return whole(function, *args, **kwargs)
    return torch.stack([x @ weight for x, weight in zip(args[0].unbind(), experts, strict=True)])


LOWERINGS: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: _attention,
    Tensor.__getitem__: _index,
}
LOWERINGS |= dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrence)
LOWERINGS |= dict.fromkeys((torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), _cell)
LOWERINGS |= dict.fromkeys((torch.bmm, Tensor.bmm, torch.matmul, Tensor.matmul), _batched)
