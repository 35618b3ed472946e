"""Shfl-BW's search: which rows should share their kept columns.

Rows that like the same columns are clustered first. Then two steps take turns, and neither can lower the
kept score: each group picks its best columns, and pairs of groups trade rows.
"""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_POOL = 256
"""Rows are traded within pools of this many groups, which bounds the table of gains."""
_SEEDS_AT_ONCE = 64
_PASSES = 8
_TRADES_PER_PASS = 12


def group_rows(
    scores: Tensor, size: int, count: int, time_limit: float, start: Tensor | None = None
) -> Tensor:
    """An order of the rows in which each run of `size` keeps much score in its best `count` columns.

    It is never worse than `start`, or than the rows' own order. Only the last run may be short.
    """
    rows, columns = scores.shape
    own = torch.arange(rows, device=scores.device)
    if rows <= size or count >= columns:
        return own
    deadline = time.monotonic() + time_limit
    scores = scores / scores.max().clamp_min(1e-30)
    starts = [own, _cluster(scores, size, count, deadline)] if start is None else [start]
    starts.sort(key=lambda order: -_kept_score(scores[order], size, count))
    pools = starts[0].split(_POOL * size)
    return torch.cat([pool[_refine(scores[pool], size, count, deadline)] for pool in pools])


def top_columns(scores: Tensor, count: int) -> Tensor:
    """True at the `count` largest entries along the last axis."""
    best = scores.topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)


def row_sums(scores: Tensor, size: int) -> Tensor:
    """Of each run of `size` rows. The last may be short."""
    if short := -len(scores) % size:
        scores = F.pad(scores, (0, 0, 0, short))
    return scores.unflatten(0, (-1, size)).sum(1)


def _kept_score(scores: Tensor, size: int, count: int) -> float:
    return float(row_sums(scores, size).topk(count, sorted=False).values.cpu().double().sum())


def _cluster(scores: Tensor, size: int, count: int, deadline: float) -> Tensor:
    """Takes one free row after another, and groups it with the free rows whose loose masks are most alike."""
    rows, columns = scores.shape
    loose = (top_columns(scores, min(2 * count, (columns + count) // 2)) & (scores > 0)).float()
    features = F.normalize(loose - loose.mean(0), dim=1)
    free = np.ones(rows, dtype=bool)
    groups: list[np.ndarray] = []
    # A row with too few close relatives belongs to the short last group, so it must not found a full one.
    put_off = np.zeros(rows, dtype=bool)
    while free.sum() > size and time.monotonic() < deadline:
        seeds = np.flatnonzero(free)[np.argsort(put_off[free], kind="stable")[:_SEEDS_AT_ONCE]]
        likeness = (features[torch.from_numpy(seeds).to(scores.device)] @ features.T).cpu().numpy()
        for seed, alike in zip(seeds, likeness, strict=True):
            if not free[seed] or free.sum() <= size:
                continue
            if put_off[seed] and (free & ~put_off).any():
                break
            alike[seed] = np.inf
            members = np.argpartition(np.where(free, -alike, np.inf), size - 1)[:size]
            if not put_off[seed] and _is_short_group(alike[members], rows % size):
                put_off[seed] = True
                continue
            free[members] = False
            groups.append(members)
    return torch.from_numpy(np.concatenate([*groups, np.flatnonzero(free)])).to(scores.device)


def _is_short_group(likeness: np.ndarray, short: int) -> bool:
    """Whether the likeness of a seed's nearest rows falls off a cliff after the first `short`."""
    ranked = np.minimum(np.sort(likeness)[::-1], 1)
    return short > 0 and bool(ranked[short] < 0.7 * ranked[short - 1])


def _refine(scores: Tensor, size: int, count: int, deadline: float) -> Tensor:
    rows = len(scores)
    scores = F.pad(scores, (0, 0, 0, -rows % size))
    members = torch.arange(len(scores), device=scores.device).view(-1, size)
    for _ in range(_PASSES):
        if time.monotonic() >= deadline:
            break
        gains = scores @ top_columns(scores[members].sum(1), count).float().T
        gains[rows:, :-1] = -torch.inf  # Padding stays in the last group.
        before = members
        for _ in range(_TRADES_PER_PASS):
            members = _trade(gains, members)
        if torch.equal(members, before):
            break
    return members[members < rows]


def _trade(gains: Tensor, members: Tensor) -> Tensor:
    """Pairs the groups that are each other's best partner, and swaps the rows that gain by it."""
    group = torch.arange(len(members), device=members.device)
    table = gains[members]  # [group, member, other group]
    moves = table - table[group, :, group].unsqueeze(2)
    best = moves.amax(1)
    partner = (best + best.T).argmax(1)
    eagerness, rank = moves[group, :, partner].sort(dim=1, descending=True, stable=True)
    ranked = members.gather(1, rank)
    swaps = (eagerness + eagerness[partner] > 0) & (partner[partner] == group).unsqueeze(1)
    return torch.where(swaps, ranked[partner], ranked).sort(1).values
