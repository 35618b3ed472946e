"""Spells out the products that PyTorch hides inside one operation, so that each can be fitted by itself."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._pruning.products import PRODUCTS, Weights

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def _attention(known: Weights, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The projections are made apart, and the operation gets identities in their place."""
    given = _ATTENTION.bind(*args, **kwargs).arguments
    names, joint, bias = ("q", "k", "v"), given["in_proj_weight"], given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{name}_proj_weight"] for name in names]
    else:
        weights = list(known.stage.slices.get(id(joint)) or joint.chunk(3))
    biases = [None] * 3 if bias is None else known.stage.slices.get(id(bias)) or bias.chunk(3)
    for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
        given[name] = F.linear(given[name], weight, bias)
    weight, bias = given["out_proj_weight"], given["out_proj_bias"]
    identity = torch.eye(weight.shape[0], dtype=weight.dtype, device=given["query"].device)
    given |= {f"{name}_proj_weight": identity for name in (*names, "out")}
    given |= {"in_proj_weight": None, "in_proj_bias": None, "out_proj_bias": None}
    heads, attention = known.whole(function, **given | {"use_separate_proj_weight": True})
    return F.linear(heads, weight, bias), attention


def _recurrence(known: Weights, function: Any, x: Tensor, *args: Any) -> Any:
    """One layer at a time. Its outputs stand for the states that its recurrent weights meet."""
    sizes, (state, tensors, has_bias, count, *options) = (
        (args[:1], args[1:]) if isinstance(args[3], bool) and not isinstance(args[2], bool) else ((), args)
    )
    directions, finals = 1 + options[2], []
    width = len(tensors) // count // directions

    def run(*arguments: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # cuDNN's, that the weights are not in one block.
            return function(*arguments)

    def unprojected(x: Tensor, cells: Tensor, own: list[Tensor]) -> Tensor:
        """What an LSTM's projections get: its outputs once they are folded into the recurrent weights."""
        parts = (own[place : place + width] for place in range(0, len(own), width))
        folded = [each for ih, hh, *biases, hr in parts for each in (ih, hh @ hr, *biases)]
        return run(x, *sizes, [torch.zeros_like(cells), cells], folded, has_bias, 1, *options)[0]

    for first in range(0, count * directions, directions):
        own = tensors[first * width : (first + directions) * width]
        rows = slice(first, first + directions)
        start = state[rows] if isinstance(state, Tensor) else [each[rows] for each in state]
        arguments = x, *sizes, start, own, has_bias, 1, *options
        for place in range(0, len(own), width):
            F.linear(x, own[place], own[place + 2] if has_bias else None)
        if width % 2:
            for direction, y in enumerate(known.whole(unprojected, x, start[1], own).chunk(directions, -1)):
                F.linear(y, own[(direction + 1) * width - 1])
        for direction, states in enumerate(known.whole(run, *arguments)[0].chunk(directions, -1)):
            F.linear(states, own[direction * width + 1], own[direction * width + 3] if has_bias else None)
        x, *final = known.whole(run, *arguments)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _cell(known: Weights, function: Any, x: Tensor, state: Any, *tensors: Any) -> Any:
    F.linear(x, *tensors[0::2])
    F.linear(state if isinstance(state, Tensor) else state[0], *tensors[1::2])
    return known.whole(function, x, state, *tensors)


LOWERINGS: dict[Any, Callable[..., Any]] = {F.multi_head_attention_forward: _attention, **PRODUCTS}
LOWERINGS |= dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrence)
LOWERINGS |= dict.fromkeys((torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), _cell)
