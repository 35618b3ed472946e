"""Finds which rows of a mask keep the same columns.

A grouping is an int64 [groups, V] tensor of row numbers, with -1 in unused slots. Any grouping packs
losslessly; a good one stores few zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# A kept weight can be zero by chance, often after a cast to half precision, so the rows of one group
# need not match exactly. A row may join a group if no more than this share of its columns is new there.
_STRAY_SHARE = 0.25


def rows_by_group(matrix: Tensor, grouping: Tensor) -> Tensor:
    """[groups, V, columns], with zeros in unused slots."""
    return matrix[grouping].masked_fill_(grouping[..., None] < 0, 0)


def kept_columns(mask: Tensor, grouping: Tensor) -> Tensor:
    """bool [groups, columns]: where any row of the group is nonzero."""
    return rows_by_group(mask.view(torch.uint8), grouping).amax(1).bool()


def adjacent_grouping(height: int, length: int, device: torch.device) -> Tensor:
    return _in_groups(torch.arange(height, device=device), length)


def identical_rows(mask: Tensor) -> Tensor:
    """A label for each row, equal where the rows are, by a random hash. A collision only costs bytes."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(2**40, (mask.shape[1],), generator=generator).to(mask.device)
    return torch.cat([(rows * keys).sum(1) for rows in mask.split(256)]).unique(return_inverse=True)[1]


def shuffled_grouping(mask: Tensor, labels: Tensor, length: int, *, force: bool) -> Tensor | None:
    """Groups rows wherever they lie. Without `force`, gives up when they plainly form no such groups."""
    order = labels.argsort(stable=True)
    sizes = labels.bincount()
    label = labels[order]
    place = torch.arange(len(order), device=mask.device) - (sizes.cumsum(0) - sizes)[label]
    # Empty rows wait, since they fit any group that is a row short.
    exact = (place < sizes[label] // length * length) & mask.any(1)[order]
    rest = _group_similar_rows(mask, order[~exact].sort().values, length, force=force)
    return None if rest is None else torch.cat([order[exact].view(-1, length), rest])


def _group_similar_rows(mask: Tensor, rows: Tensor, length: int, *, force: bool) -> Tensor | None:
    """Greedy: the fullest free row starts a group, and takes the fullest rows that fit inside it."""
    support = mask[rows].float()
    sizes = support.sum(1)
    free = torch.ones(len(rows), dtype=torch.bool, device=mask.device)
    groups: list[Tensor] = []
    misfits: list[Tensor] = []
    while (free & (sizes > 0)).any():
        members = torch.where(free, sizes, -1).argmax()[None]
        for _ in range(2):  # The second look sees the columns that the first row lacked by chance.
            inside = support @ support[members].amax(0)
            stray = sizes - inside
            fits = free & (stray <= _STRAY_SHARE * sizes)
            merit = torch.where(fits, inside / (1 + mask.shape[1]) - stray, -torch.inf)
            members = merit.topk(min(length, int(fits.sum()))).indices
        free[members] = False
        (groups if len(members) > length // 2 else misfits).append(members)
        if len(misfits) > 2 + len(groups) // 4:
            if not force:
                return None
            break
    groups.append(torch.cat([*misfits, free.nonzero()[:, 0]]))
    return torch.cat([_in_groups(rows[members].sort().values, length) for members in groups])


def _in_groups(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, -len(rows) % length), value=-1).view(-1, length)
