"""Rounds a layer's weight: to nearest, or so that the columns still to come make up for each error."""

import torch
from torch import Tensor

from zeroskip._formats.grouping import identical_rows
from zeroskip._formats.patterns import as_matrix
from zeroskip._model.rounding import LARGEST, Quantization, on_grid
from zeroskip._pruning.solver import Problem

_MOST_STEPS = 192
"""Columns are rounded several at a time, since each step is a few launches."""


def compensated(problem: Problem, weight: Tensor, steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Values on the grid whose product is close to `weight`'s on the problem's samples. Zeros stay.

    This is the nearest-plane rounding of GPTQ. `weight` and `steps` are [rows, columns].
    """
    columns = weight.shape[1]
    width = -(-columns // _MOST_STEPS)
    # The columns whose errors cost most go first. Neighbours in this order are seldom alike.
    order = (problem.scale * steps.mean(0)).argsort(descending=True, stable=True)
    factor = problem.inverse_factor(order)
    scale = problem.scale[order, None]
    wanted, units, kept = weight.T[order] * scale, steps.T[order] * scale, problem.support.T[order]
    values, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, columns, width):
        own = slice(start, start + width)
        goal = torch.addmm(wanted[own], factor[:start, own].T, errors[:start], alpha=-1)
        values[own] = on_grid((goal / units[own]).clamp_(min=-LARGEST[dtype]), dtype) * kept[own]
        missed = torch.addcmul(goal, values[own], units[own], value=-1)
        errors[own] = torch.linalg.solve_triangular(factor[own, own].T, missed, upper=False)
    return values[order.argsort()].T


def stored_weight(values: Tensor, quantization: Quantization, before: Tensor) -> Tensor:
    """What the values stand for, in float32. `before` is the weight that was rounded.

    Vector patterns are found again by their rows' equal zeros. So there a kept weight that rounds to zero is
    left as float16's smallest number, which every later rounding takes to zero too.
    """
    steps = quantization.steps(values.shape)
    weight, kept = values.float() * steps + 0.0, before != 0
    if kept.all() or 2 * (int(identical_rows(as_matrix(kept)).max()) + 1) > len(kept):
        return weight
    return torch.where(kept & (weight == 0), quantization.least_weights(values.shape), weight)
