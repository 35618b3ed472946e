"""Orders the columns of a sparse weight so that it is 2:4, for a kernel that gathers its input by a table.

Each tile of rows gets an order of its own. Its columns are paired so that few rows use both, and then the
pairs are joined wherever no row would have three nonzeros. A pair that finds no partner is a quad by itself,
so any mask can be ordered, and one that is too dense takes up to twice its columns.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Columns that look for partners among each other. The search costs its square.
_WINDOW = 256
_WINDOWS_AT_ONCE = 512


def conflict_free_quads(kept: Tensor) -> Tensor:
    """For bool [tiles, rows, columns], the int64 [tiles, quads, 4] in which no row keeps more than two.

    Each column that a tile keeps is named once. Unused places hold -1, and unused quads come last.
    """
    tiles, _, columns = kept.shape
    windows = math.ceil(columns / _WINDOW)
    size = 4 * math.ceil(columns / windows / 4)
    kept = F.pad(kept, (0, windows * size - columns)).transpose(1, 2)
    # Dealt like cards, so that each window has dense columns and sparse ones, the densest first.
    counts, order = kept.sum(2, dtype=torch.int32).sort(dim=1, descending=True, stable=True)
    names = order.masked_fill(counts == 0, -1).view(tiles, size, windows).transpose(1, 2).reshape(-1, size)
    owners = torch.arange(tiles, device=kept.device).repeat_interleave(windows)[:, None]
    found = [
        _quads_of((kept[owner, named] & (named >= 0)[..., None]).float(), named)
        for owner, named in zip(owners.split(_WINDOWS_AT_ONCE), names.split(_WINDOWS_AT_ONCE), strict=True)
    ]
    quads = torch.cat(found).view(tiles, -1, 4)
    is_used = quads[..., 0] >= 0
    places = _true_first(is_used)[:, : max(1, int(is_used.sum(1).max()))]
    return quads.take_along_dim(places[..., None], 1)


def _quads_of(uses: Tensor, names: Tensor) -> Tensor:
    """`uses` is [windows, columns, rows] of zeros and ones. Gives [windows, columns / 2, 4]."""
    rows, is_real = uses.shape[2], names >= 0
    # Counts are exact in TF32 too. An unused column is only a last resort, since it would waste a place.
    pairs = _matched((uses @ uses.mT).masked_fill_(~is_real[:, None], rows + 1))[:, : names.shape[1] // 2]
    first, second = (uses.take_along_dim(pairs[..., each, None], 1) for each in (0, 1))
    names = names.gather(1, pairs.flatten(1)).view_as(pairs)
    clashes = (first * second) @ torch.maximum(first, second).mT
    is_real = names[..., 0] >= 0
    fits = (clashes + clashes.mT == 0) & is_real[:, None] & is_real[..., None]
    # The pairs with the fewest partners choose first, and are chosen first.
    order = fits.sum(2).argsort(dim=1, stable=True)
    fits = fits.take_along_dim(order[..., None], 1).take_along_dim(order[:, None], 2)
    names = F.pad(names.take_along_dim(order[..., None], 1), (0, 0, 0, 1), value=-1)
    joined = _matched(torch.where(fits, 0.0, math.inf)) % names.shape[1]
    return names.take_along_dim(joined.flatten(1)[..., None], 1).view(len(names), -1, 4)


def _matched(costs: Tensor) -> Tensor:
    """Each free item in turn takes its cheapest free partner, the earliest of equals.

    For [windows, items, items], gives [windows, items, 2]: the matches in order, and -1 where there is none.
    """
    windows, items, _ = costs.shape
    is_taken = torch.zeros(windows, items, dtype=torch.bool, device=costs.device)
    partners = torch.full((windows, items), -1, device=costs.device)
    for item in range(items - 1):
        cost, partner = costs[:, item, item + 1 :].masked_fill(is_taken[:, item + 1 :], math.inf).min(1)
        partner = torch.where((cost < math.inf) & ~is_taken[:, item], partner + item + 1, -1)
        partners[:, item] = partner
        is_taken |= partner[:, None] == torch.arange(items, device=costs.device)
    leaders = _true_first(~is_taken)
    matches = torch.stack([leaders, partners.gather(1, leaders)], 2)
    return matches.masked_fill(is_taken.gather(1, leaders)[..., None], -1)


def _true_first(flags: Tensor) -> Tensor:
    return flags.byte().argsort(dim=1, descending=True, stable=True)
