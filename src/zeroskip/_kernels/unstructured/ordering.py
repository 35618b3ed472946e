"""The two reorderings of Tetris: of filters into groups, and of nonzeros within a list."""

import numpy as np
import torch
from torch import Tensor

# How far down the order of length a group looks for its members.
_REACH = 512
_BIDDING_ROUNDS = (4, 3)
"""For the first turn of each bank, and for the second."""


def group_filters(counts: np.ndarray, size: int) -> np.ndarray:
    """An order of the filters, longest first, in which each `size` have lists of like length in every stage.

    Lists that are walked in step all take as long as the longest. `counts` is [filters, stages].
    """
    waiting = np.argsort(-counts.sum(1), kind="stable")
    if size == 1 or counts.shape[1] == 1:
        return waiting
    counts = counts.astype(np.int32)
    totals = counts.sum(1)
    for place in range(len(waiting)):
        near, members = waiting[place : place + _REACH], place % size
        if members:
            longest = counts[waiting[place - members : place]].max(0)
            padding = (members + 1) * np.maximum(counts[near], longest).sum(1) - totals[near]
            best = padding.argmin()
            near[: best + 1] = np.roll(near[: best + 1], 1)
    return waiting


def to_and_fro(numbers: np.ndarray, hands: int) -> tuple[np.ndarray, np.ndarray]:
    """Deals a sorted sequence so that all hands get like sums. Gives each number's round and hand."""
    rounds, hand = np.divmod(numbers, hands)
    return rounds, np.where(rounds % 2, hands - 1 - hand, hand)


def order_by_bank(lists: Tensor, banks: Tensor, lengths: Tensor, width: int) -> Tensor:
    """A place in its list for each nonzero, such that few of those at one place share a bank.

    Each `width` adjacent lists load at once, from `width` banks, and `lengths` has the room of each such
    set. Place by place, the lanes bid for free banks. A lane that wins none waits if it has room to spare,
    and otherwise accepts the conflict, so no list grows.
    """
    sets, device = len(lengths), lists.device
    keys = lists * width + banks
    counts = torch.bincount(keys, minlength=sets * width * width).view(sets, width, width).int()
    lanes = torch.arange(width, device=device)
    # Lanes prefer the fullest banks, each in its own way so that they do not all bid for one.
    taste = ((lanes - lanes[:, None]) % width + 1).int()
    chosen = torch.empty(sets, width, int(lengths.max()), dtype=torch.int8, device=device)
    for place in range(chosen.shape[2]):
        left = counts.sum(2)
        fullness = counts.sum(1, keepdim=True, dtype=torch.int32) + counts
        appeal = torch.where(counts > 0, fullness * 4 + taste, 0)
        priority = left * width + lanes + 1
        must_go = left >= (lengths[:, None] - place).clamp(min=1)
        bank = torch.full_like(left, width)
        for rounds, may_bid in zip(_BIDDING_ROUNDS, (left > 0, must_go), strict=True):
            taken = torch.zeros_like(left)
            for _ in range(rounds):
                best, wanted = (appeal * (taken == 0)[:, None]).max(2)
                bids = priority * ((best > 0) & (bank == width) & may_bid)
                taken = taken.scatter_reduce(1, wanted, bids, "amax")
                bank = torch.where((bids > 0) & (taken.gather(1, wanted) == bids), wanted, bank)
        bank = torch.where(must_go & (bank == width), appeal.argmax(2), bank)
        counts -= (bank[..., None] == lanes).int()
        chosen[..., place] = bank
    in_order, places = chosen.sort(dim=2, stable=True)
    return torch.empty_like(keys).index_put_((keys.argsort(stable=True),), places[in_order < width])
