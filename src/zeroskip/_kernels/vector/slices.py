"""Orders a weight's columns so that short vectors run on the sparse tensor cores, in banded.cu.

A band has 4 teams of 8 groups of 8 rows. Shorter vectors are joined into such groups, and longer ones split.
The order of a sum's terms is free, so each band packs its columns into quads of which no group keeps more
than two. Eight quads are a slice, which a team multiplies only if it keeps any of its columns. So columns
that the same teams keep are put together.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.vector.schedule import SHORTEST_VECTOR, Schedule, in_bands

TEAMS, TEAM_ROWS = 4, 64
BAND_ROWS = TEAMS * TEAM_ROWS
GROUPS = BAND_ROWS // SHORTEST_VECTOR
SLICE, STAGE_SLICES = 32, 4
HEADER_BYTES = 52 * GROUPS // 2
"""`Header` of banded.cu."""
VECTOR_BYTES = 2 * SHORTEST_VECTOR

_CANDIDATES = 64
# A slice that straddles two neighbours here serves one team in vain. No team at all comes last.
_TEAM_SETS = [1, 3, 2, 6, 7, 5, 4, 12, 13, 15, 14, 10, 11, 9, 8, 0]
_NEXT_SET_COST, _NO_ROOM = 256, 2**16
# For a group that has 0, 1 or 2 columns in the quad. Widely kept columns go first, being the hardest.
_GROUP_COSTS = np.array([-1, 3, _NO_ROOM], np.float32)


def slices_of(weight: VectorWeight, room: int) -> Schedule:
    """No stage takes more than `room` bytes."""
    return weight.derive(("slices", room), lambda: _build(weight, room))


def _build(weight: VectorWeight, room: int) -> Schedule:
    device, split = weight.device, -(-weight.length // SHORTEST_VECTOR)
    rows, kept, (band, column, group), row_in_group = in_bands(weight, GROUPS // split, _in_teams(weight))
    kept = kept.repeat_interleave(split, 2)
    staged = _staged(np.packbits(kept.cpu().numpy()).tobytes(), kept.shape, room)
    columns, starts = (each.to(device) for each in staged)
    band_of_stage = torch.repeat_interleave(starts.diff())
    header, (stage, own_group, place) = _headers(F.pad(kept, (0, 0, 0, 1))[band_of_stage[:, None], columns])

    # Finds each eight rows of the weight's vectors among the stages' vectors.
    width = weight.matrix_shape[1]
    keys, order = ((band_of_stage[stage] * GROUPS + own_group) * width + columns[stage, place]).sort()
    groups = (band * GROUPS + group * split)[:, None] + torch.arange(split, device=device)
    home = order[torch.searchsorted(keys, groups * width + column[:, None])][..., None]

    counts = torch.bincount(stage, minlength=len(columns))
    rank = torch.arange(len(stage), device=device) - (counts.cumsum(0) - counts)[stage]
    values = weight.parts["values"].new_zeros(len(columns), max(1, int(counts.max())), SHORTEST_VECTOR)
    row = row_in_group.unflatten(1, (split, -1)) % SHORTEST_VECTOR
    values[stage[home], rank[home], row] = weight.parts["values"].unflatten(1, (split, -1))
    stages = torch.cat([header.view(torch.uint8), values.flatten(1).view(torch.uint8)], 1)
    return Schedule(stages, columns.int(), rows, starts.int())


def _headers(kept: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """From [stages, places, groups]. Also each vector's stage, group and place, in the kernel's order."""
    # Stage, warp, slice, half of the slice, the warp's group, quad, column.
    kept = kept.view(-1, STAGE_SLICES, 2, 4, 4, GROUPS // 2, 2).permute(0, 5, 1, 2, 6, 3, 4)
    is_needed = kept.unflatten(1, (TEAMS, 4)).flatten(4).any(4).any(2).repeat_interleave(4, 1)
    slices = (~is_needed).byte().argsort(dim=2, stable=True)
    quads = _packed_fields(kept, 1)
    quads = quads.gather(2, slices[..., None, None, None].expand_as(quads))

    # A quad's two slots name two of its columns, in order. They are 0 and 3 wherever that will do.
    first = torch.where(quads & 1 > 0, 0, torch.where(quads & 2 > 0, 1, (quads & 4) >> 1))
    others = quads & ~(1 << first)
    named = torch.stack([first, torch.where(others == 2, 1, torch.where(others == 4, 2, 3))], 6)
    is_taken = quads[..., None] >> named & 1
    metadata = _packed_fields(named.flatten(4), 2).view(-1, GROUPS // 2, 2, 4).mT
    in_warp = is_taken.flatten(2).sum(2)
    products = in_warp.cumsum(1) - in_warp | is_needed.sum(2) << 16 | _packed_fields(slices, 2) << 24
    header = [_packed_fields(is_taken.flatten(3), 1), metadata, products]

    stage, warp, product, half, group, quad, _ = taken = is_taken.nonzero(as_tuple=True)
    place = SLICE * slices[stage, warp, product] + 16 * half + 4 * quad + named[taken]
    return torch.cat([each.int().flatten(1) for each in header], 1), (stage, 2 * warp + group, place)


def _in_teams(weight: VectorWeight) -> Tensor:
    """An order of the groups. The teams take turns to pick the one that shares most of their columns."""
    count, members = len(weight.parts["rows"]), TEAM_ROWS // weight.length
    kept = torch.zeros(count, weight.matrix_shape[1], device=weight.device)
    kept[weight.group_of_each_vector(), weight.parts["columns"].long()] = 1
    order, is_taken = np.arange(count), np.arange(count) % members == 0
    unions = kept[::members].clone()
    for turn in range(1, members):
        shared = (unions @ kept.T).cpu().numpy()
        for team, place in enumerate(range(turn, count, members)):
            order[place] = np.where(is_taken, -1, shared[team]).argmax()
            is_taken[order[place]] = True
        picked = kept[order[turn::members].tolist()]
        unions[: len(picked)] = torch.maximum(unions[: len(picked)], picked)
    return torch.from_numpy(order).to(weight.device)


def _packed_fields(fields: Tensor, bits: int) -> Tensor:
    """The last axis as the fields of one int32, lowest first."""
    shifts = bits * torch.arange(fields.shape[-1], dtype=torch.int32, device=fields.device)
    return (fields.int() << shifts).sum(-1, dtype=torch.int32)


@lru_cache(maxsize=8)  # Tuning meets one mask in several copies of the weight.
def _staged(bits: bytes, size: torch.Size, room: int) -> tuple[Tensor, Tensor]:
    """The columns of each stage, and each band's range of stages."""
    kept = np.unpackbits(np.frombuffer(bits, np.uint8), count=size.numel()).view(np.bool_).reshape(size)
    vectors = np.pad(kept.sum(2), ((0, 0), (0, 1)))
    most = (room - HEADER_BYTES) // VECTOR_BYTES
    bands = [_dealt(*each, most) for each in zip(_in_quads(kept), vectors, strict=True)]
    return torch.from_numpy(np.concatenate(bands)), torch.tensor([0, *map(len, bands)]).cumsum(0)


def _in_quads(kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Each band's columns in order, -1 where none fits. Greedy among the next few, all bands side by side."""
    count, width, _ = kept.shape
    teams = kept.reshape(count, width, TEAMS, -1).any(3) @ (1 << np.arange(TEAMS))
    set_costs = (_NEXT_SET_COST * np.argsort(_TEAM_SETS)[teams]).astype(np.float32)
    set_costs[teams == 0] = _NO_ROOM
    # The queue ends in columns that are never taken.
    queue = np.pad(np.argsort(set_costs, kind="stable"), ((0, 0), (0, _CANDIDATES)), constant_values=width)
    set_costs = np.pad(set_costs, ((0, 0), (0, 1)), constant_values=_NO_ROOM)
    kept = np.pad(kept, ((0, 0), (0, 1), (0, 0)))

    bands, waiting = np.arange(count), queue[:, :_CANDIDATES].copy()
    masks, costs = kept[bands[:, None], waiting].astype(np.float32), set_costs[bands[:, None], waiting]
    ends = np.full(count, _CANDIDATES)
    order: list[NDArray[np.int64]] = []
    while costs.min() < _NO_ROOM or not order:
        in_quad = np.zeros((count, GROUPS), np.int64)
        for _ in range(4):
            total = (masks @ _GROUP_COSTS[in_quad][..., None])[..., 0] + costs
            best = total.argmin(1)
            band = (total[bands, best] < _NO_ROOM / 2).nonzero()[0]
            best, following = best[band], queue[band, ends[band]]
            order.append(np.full(count, -1))
            order[-1][band] = waiting[band, best]
            in_quad[band] += kept[band, waiting[band, best]]
            waiting[band, best] = following
            masks[band, best], costs[band, best] = kept[band, following], set_costs[band, following]
            ends[band] += 1
    return np.stack(order, 1)


def _dealt(order: NDArray[np.int64], vectors: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    """Deals a band's slices to stages of like size, the largest first and every other round backwards."""
    slices = np.pad(order, (0, SLICE + -len(order) % SLICE), constant_values=-1).reshape(-1, SLICE)
    sizes = vectors[slices].sum(1)
    by_size, used = np.argsort(-sizes, kind="stable"), int(np.count_nonzero(sizes))
    count = max(1, -(-used // STAGE_SLICES))
    while True:
        rounds = np.pad(by_size[:used], (0, STAGE_SLICES * count - used), constant_values=-1)
        rounds = rounds.reshape(STAGE_SLICES, count)
        rounds[1::2] = rounds[1::2, ::-1]
        if sizes[rounds].sum(0).max() <= most:
            return slices[rounds.T].reshape(count, -1)
        count += 1
