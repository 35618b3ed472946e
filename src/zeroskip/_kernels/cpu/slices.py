"""Cuts a weight into slices: a few rows that run together, and so load each input once."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight, VectorWeight
from zeroskip._formats.grouping import rows_by_group
from zeroskip._runtime.native import instruction_set

# Arranging one takes a hundred bytes of indices.
_WEIGHTS_AT_ONCE = 2**21


class Slicing(NamedTuple):
    """An entry is one column of a slice. Its kind has a bit for each row that it multiplies."""

    share: int
    """The rows in a slice."""
    kinds: int
    """With one kind every entry serves every row, zeros included. Otherwise no zero is stored."""
    reach: int
    """How many vectors of each row fit in the registers."""


def slicings() -> tuple[Slicing, ...]:
    """Those that product.h builds."""
    if instruction_set().registers == 32:
        return Slicing(1, 1, 14), Slicing(4, 1, 6), Slicing(4, 15, 6)
    return Slicing(1, 1, 14), Slicing(4, 1, 3), Slicing(2, 3, 6)


def in_parts(arrange: Callable[[Tensor], tuple[Tensor, ...]], items: Tensor, weights: int) -> list[Tensor]:
    """Joins what `arrange` gives for a few of the items at a time, each of which has that many weights."""
    parts = map(arrange, items.split(max(1, _WEIGHTS_AT_ONCE // max(1, weights))))
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def kinds_of_entries(mask: Tensor, rows: Tensor, slicing: Slicing) -> Tensor:
    """uint8 [slices, columns], with zero where there is no entry."""
    kept = rows_by_group(mask.view(torch.uint8), rows.flatten(0, -2))
    if slicing.kinds == 1:
        return kept.amax(1) * (2**slicing.share - 1)
    return reduce(torch.bitwise_or, (kept[:, row] << row for row in range(slicing.share)))


def census(weight: StoredWeight, groups: int) -> dict[Slicing, list[int]]:
    """For each slicing, how many entries serve one row, two rows, and so on."""

    def count(mask: Tensor, slicing: Slicing) -> list[int]:
        kinds = kinds_of_entries(mask, slice_rows(weight, groups, slicing.share), slicing)
        counts = list(enumerate(kinds.flatten().bincount().tolist()))
        return [sum(n for kind, n in counts if kind.bit_count() == rows + 1) for rows in range(slicing.share)]

    def count_all() -> dict[Slicing, list[int]]:
        mask = weight.to_matrix() != 0
        return {slicing: count(mask, slicing) for slicing in slicings()}

    return weight.derive(("cpu census", groups, slicings()), count_all)


def slice_rows(weight: StoredWeight, groups: int, share: int) -> Tensor:
    """int64 [groups, slices, share], with -1 in unused slots. No slice spans two groups of a convolution."""
    height = weight.shape[0]
    rows = torch.arange(height, device="cpu")
    group = rows // (height // groups)
    # Rows with the same leader keep the same columns, as far as the format tells.
    leader = torch.zeros_like(rows)
    if isinstance(weight, VectorWeight) and share > 1:
        members = weight.parts["rows"].long()
        present = members >= 0
        leader[members[present]] = members.where(present, height).amin(1, True).expand_as(members)[present]
    team, order = (group * height + leader).sort(stable=True)
    if not isinstance(weight, VectorWeight) or weight.length < share:
        team = group  # A slice then takes several teams.
    starts_slice = _rank_among_equals(team) % share == 0
    index = starts_slice.cumsum(0) - 1
    within_group = _rank_among_equals(group[starts_slice])[index]
    slots = rows.new_full((groups, int(within_group.max()) + 1, share), -1)
    slots[group, within_group, _rank_among_equals(index)] = order
    return slots


def _rank_among_equals(ascending: Tensor) -> Tensor:
    return torch.arange(len(ascending), device="cpu") - torch.searchsorted(ascending, ascending)
