"""Cuts a weight into slices: a few rows that run together, and so load each input once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import PackedWeight, VectorWeight
from zeroskip._formats.grouping import kept_columns

# The time of one stored value, by the rows in a slice. Fewer rows need more loads for each multiply.
_COSTS = {1: 1.35, 2: 1.1, 4: 1.0}


class Census(NamedTuple):
    share: int
    """The rows in a slice that make the tiled kernel fastest."""
    density: float
    """The values that it then stores, as a share of the dense weight's."""


def census(weight: PackedWeight, groups: int) -> Census:
    def count() -> Census:
        mask = weight._to_matrix() != 0
        stored = {share: stored_values(mask, slice_rows(weight, groups, share)) for share in _COSTS}
        share = min(_COSTS, key=lambda share: stored[share] * _COSTS[share])
        return Census(share, stored[share] / mask.numel())

    return weight._derive(("cpu census", groups), count)


def stored_values(mask: Tensor, rows: Tensor) -> int:
    return int(kept_columns(mask, rows.flatten(0, -2)).count_nonzero()) * rows.shape[-1]


def slice_rows(weight: PackedWeight, groups: int, share: int) -> Tensor:
    """int64 [groups, slices, share], with -1 in unused slots. No slice spans two groups of a convolution."""
    height = weight.shape[0]
    rows = torch.arange(height, device="cpu")
    group = rows // (height // groups)
    # Rows with the same leader keep the same columns, as far as the format tells.
    leader = torch.zeros_like(rows)
    if isinstance(weight, VectorWeight) and 1 < share <= weight._length:
        members = weight._parts["rows"].long()
        present = members >= 0
        leader[members[present]] = members.where(present, height).amin(1, True).expand_as(members)[present]
    team, order = (group * height + leader).sort(stable=True)
    starts_slice = _rank_among_equals(team) % share == 0
    index = starts_slice.cumsum(0) - 1
    within_group = _rank_among_equals(group[starts_slice])[index]
    slots = rows.new_full((groups, int(within_group.max()) + 1, share), -1)
    slots[group, within_group, _rank_among_equals(index)] = order
    return slots


def padded_to(multiple: int, rows: Tensor) -> Tensor:
    """With empty slices added, so that their number is a multiple."""
    return F.pad(rows, (0, 0, 0, -rows.shape[-2] % multiple), value=-1)


def _rank_among_equals(ascending: Tensor) -> Tensor:
    return torch.arange(len(ascending), device="cpu") - torch.searchsorted(ascending, ascending)
