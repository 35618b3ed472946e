"""Orders a weight's columns so that any mask looks balanced to streamed.cu.

A band of groups shares the input that passes through shared memory, a stage at a time. A stage has eight
bins, one for each set of banks, and a group reads one column from each at once. So a bin may hold only so
many columns, and only so many of those may be kept by one group. The order of a sum's terms is free, which
makes this a problem of bin packing. A column that fits nowhere whole is loaded more than once.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from zeroskip._formats import VectorWeight

BINS = 8
SHORTEST_VECTOR = 8
"""Shorter groups are joined until they have this many rows."""

# Costs that outweigh any load.
_GROUP_IS_FULL, _BIN_IS_FULL = 1e4, 1e7


class Shape(NamedTuple):
    groups: int
    """In a band."""
    depth: int
    """Columns in a stage."""
    products: int
    """Of 16 vectors, for each group in a stage."""


class Schedule(NamedTuple):
    """The order is that of `Arguments` in band_loads.cuh."""

    stages: Tensor
    """uint8 [stages, bytes]: in streamed.cu each product's weights, then [16, products] rows to gather."""
    columns: Tensor
    """[stages, depth], -1 in unused rows."""
    rows: Tensor
    """[bands, rows], -1 in unused slots."""
    starts: Tensor
    """[bands + 1], each band's range of stages."""


def schedule_of(weight: VectorWeight, shape: Shape) -> Schedule:
    return weight.derive(("schedule", shape), lambda: _build(weight, shape))


class Bands(NamedTuple):
    rows: Tensor
    """[bands, rows], -1 in unused slots."""
    kept: Tensor
    """bool [bands, columns, groups]."""
    places: tuple[Tensor, Tensor, Tensor]
    """Of each vector in `kept`."""
    row_in_group: Tensor
    """[vectors, V]."""


def in_bands(weight: VectorWeight, groups: int, order: Tensor | None = None) -> Bands:
    """Takes the weight's groups in the `order` given, and joins short ones."""
    parts, device = weight.parts, weight.device
    length = max(weight.length, SHORTEST_VECTOR)
    order = torch.arange(len(parts["rows"]), device=device) if order is None else order
    rows = parts["rows"][order].flatten()
    rows = F.pad(rows, (0, -len(rows) % (groups * length)), value=-1).view(-1, groups * length)
    first_row = order.argsort()[weight.group_of_each_vector()] * weight.length
    places = first_row // rows.shape[1], parts["columns"].long(), first_row // length % groups
    kept = torch.zeros(len(rows), weight.matrix_shape[1], groups, dtype=torch.bool, device=device)
    kept[places] = True
    return Bands(
        rows, kept, places, (first_row % length)[:, None] + torch.arange(weight.length, device=device)
    )


def _build(weight: VectorWeight, shape: Shape) -> Schedule:
    parts, device = weight.parts, weight.device
    length = max(weight.length, SHORTEST_VECTOR)
    rows, kept, (band, column, group), row = in_bands(weight, shape.groups)

    stage_counts, homes = _packed(np.packbits(kept.cpu().numpy()).tobytes(), kept.shape, shape)
    starts = F.pad(stage_counts.cumsum(0), (1, 0)).to(device)
    home = homes.to(device)[band, column, group].long()
    bin_, place, turn = home >> 8, home >> 3 & 31, home & 7
    stage, bank, count = starts[band] + bin_ // BINS, bin_ % BINS, int(starts[-1])
    product, half = turn // 2 * shape.groups + group, turn % 2

    columns = torch.full((count, shape.depth), -1, dtype=torch.int32, device=device)
    columns[stage, place * BINS + bank] = parts["columns"]
    # A place that no vector takes reads the rows of zeros that follow a stage.
    products = shape.products * shape.groups
    gathers = torch.full((count, 2, BINS, products), shape.depth, dtype=torch.uint8, device=device)
    gathers[stage, half, bank, product] = (place * BINS).byte()
    # wgmma reads 8 x 8 matrices.
    values = parts["values"].new_zeros(count, products, length // 8, 2, 8, BINS)
    places = (stage[:, None], product[:, None], row // 8, half[:, None], row % 8, bank[:, None])
    values[places] = parts["values"]
    stages = torch.cat([values.flatten(1).view(torch.uint8), gathers.flatten(1)], 1)
    return Schedule(stages, columns, rows, starts.int())


@lru_cache(maxsize=8)  # Tuning meets one mask in several copies of the weight.
def _packed(bits: bytes, size: torch.Size, shape: Shape) -> tuple[Tensor, Tensor]:
    kept = np.unpackbits(np.frombuffer(bits, np.uint8), count=size.numel()).view(np.bool_)
    packing = _Packing(kept.reshape(size), shape)
    return torch.from_numpy(packing.stages), torch.from_numpy(packing.homes)


class _Packing:
    """Greedy, the most widely kept columns first, and all bands side by side."""

    def __init__(self, kept: NDArray[np.bool_], shape: Shape) -> None:
        self._most_columns, self._most_vectors = shape.depth // BINS, 2 * shape.products
        self._waiting = kept.copy()
        by_vectors = kept.sum(1).max(1) / (16 * shape.products)
        by_columns = kept.any(2).sum(1) / shape.depth
        self.stages = np.ceil(np.maximum(by_vectors, by_columns)).astype(np.int64).clip(1)
        self.homes = np.zeros(kept.shape, np.int32)
        """For each band, column and group: the bin, then five bits of place and three of turn."""
        self._columns = np.zeros((len(kept), 0), np.int32)
        self._vectors = np.zeros((len(kept), shape.groups, 0), np.int32)
        while self._waiting.any():
            self._place_waiting_columns()
            self._add_stages()

    def _place_waiting_columns(self) -> None:
        new_bins = (0, BINS * int(self.stages.max()) - self._columns.shape[1])
        columns = self._columns = np.pad(self._columns, ((0, 0), new_bins))
        vectors = self._vectors = np.pad(self._vectors, ((0, 0), (0, 0), new_bins))
        group_costs = np.append(np.arange(self._most_vectors) ** 2, _GROUP_IS_FULL).astype(np.float32)
        bin_costs = np.append(np.arange(self._most_columns) / 8, _BIN_IS_FULL).astype(np.float32)
        group_cost, bin_cost = group_costs[vectors], bin_costs[columns]
        bin_cost[np.arange(columns.shape[1]) >= BINS * self.stages[:, None]] = _BIN_IS_FULL

        bands, counts = np.arange(len(columns)), self._waiting.sum(2)
        for column in np.argsort(-counts, kind="stable").T[: (counts > 0).sum(1).max()]:
            wanted = self._waiting[bands, column]
            best = ((wanted[:, None].astype(np.float32) @ group_cost)[:, 0] + bin_cost).argmin(1)
            turns, place = vectors[bands, :, best], columns[bands, best]
            is_open = bin_cost[bands, best] < _BIN_IS_FULL
            band, group = (wanted & (turns < self._most_vectors) & is_open[:, None]).nonzero()
            self.homes[band, column[band], group] = best[band] << 8 | place[band] << 3 | turns[band, group]
            self._waiting[band, column[band], group] = False
            vectors[band, group, best[band]] += 1
            group_cost[band, group, best[band]] = group_costs[turns[band, group] + 1]
            columns[band, best[band]] = place[band] + 1
            bin_cost[band, best[band]] = bin_costs[place[band] + 1]

    def _add_stages(self) -> None:
        """To the bands in which no waiting vector can find room."""
        is_open = np.arange(self._columns.shape[1]) < BINS * self.stages[:, None]
        is_open &= self._columns < self._most_columns
        has_room = ((self._vectors < self._most_vectors) & is_open[:, None]).any(2)
        self.stages += (self._waiting.any(1) & ~has_room).any(1)
