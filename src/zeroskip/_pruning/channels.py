"""An order of a layer's input channels in which 2:4 keeps more."""

import time

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

_ROUNDS = 16
_POOL = 128
"""Channels move among this many quads at a time."""
_ROWS = 4096


def order_channels(scores: Tensor, time_limit: float) -> Tensor:
    """`scores` is [rows, channels], and 4 divides the channels. Each run of four of the result is a quad.

    Strong channels are first dealt out evenly. Then, again and again, one channel leaves each quad and an
    optimal assignment finds them new places. The result is never worse than the channels' own order.
    """
    deadline = time.monotonic() + time_limit
    own = torch.arange(scores.shape[1], device=scores.device).view(-1, 4)
    columns = (scores / scores.max().clamp_min(1e-30)).T.contiguous()
    ranked = columns.sum(1).argsort(stable=True).view(4, -1)
    quads = torch.stack([ranked[0], ranked[1].flip(0), ranked[2], ranked[3].flip(0)], 1)
    generator = torch.Generator().manual_seed(0)
    some = columns[:, torch.randperm(len(scores), generator=generator)[:_ROWS].to(scores.device)]
    for _ in range(_ROUNDS):
        quads = quads[torch.randperm(len(quads), generator=generator).to(scores.device)]
        quads = quads.gather(1, torch.rand(quads.shape, generator=generator).argsort(1).to(scores.device))
        for pool in quads.split(_POOL):
            if time.monotonic() < deadline:
                _reassign(some, pool)
    return max(own, quads, key=lambda order: float(columns[order].topk(2, dim=1).values.sum())).flatten()


def _reassign(columns: Tensor, quads: Tensor) -> None:
    # A newcomer gains max(0, its score - the middle one of the other three) in each row. That is half of
    # their distance, plus terms that are the same for every assignment.
    a, b, c = columns[quads[:, 1:]].unbind(1)
    middle = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
    gains = torch.cdist(middle, columns[quads[:, 0]], p=1)
    _, newcomers = linear_sum_assignment(gains.cpu().numpy(), maximize=True)
    quads[:, 0] = quads[torch.from_numpy(newcomers).to(quads.device), 0]
