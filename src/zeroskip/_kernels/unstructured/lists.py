"""The stride-packed filter format of tiled.cu.

For each block of filters and each stage of channels there is one chunk, in units of 16 bytes:

    header  int32 [warps x passes + 1]   where each set of lists starts, and the end
    steps   [steps, lists]               for each set in turn; its lists are padded with zeros to one length

A unit holds two float32 nonzeros as (byte offset, value), or four in half precision as (value, cell) of 16
bits each. So a warp reads its next nonzeros with one load of adjacent addresses.
"""

import math
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.unstructured.ordering import group_filters, order_by_bank, to_and_fro

_SMALL_WEIGHT = 2**22
# Threads that pack side by side fight over the interpreter, and take several times as long as in turn.
_packing_on_cpu = threading.Lock()


@dataclass(frozen=True)
class Packing:
    """All that the lists depend on, besides the weight."""

    warps: int
    passes: int
    lists: int
    """That a warp walks in step."""
    splits: int
    groups: int
    merged: int
    """Groups of the convolution that one block takes together."""
    stage_channels: int
    plane: int
    tap_offsets: tuple[int, ...]
    cell_bytes: int
    orders_banks: bool
    groups_filters: bool

    @property
    def filters(self) -> int:
        """In a block."""
        return self.warps * self.passes * self.lists // self.splits


class Lists(NamedTuple):
    units: Tensor
    """int32 [units, 4]."""
    starts: Tensor
    """Of each chunk, and the end."""
    rows: Tensor
    """[blocks, filters], with -1 for none."""
    longest_chunk: int


def lists_of(weight: BitmaskWeight, packing: Packing) -> Lists:
    """A small weight is packed on the CPU, where the many short steps take less time than on a GPU."""
    if weight.shape.numel() > _SMALL_WEIGHT:
        return pack_lists(weight, packing)
    content = _ByContent(weight.to("cpu"))
    with _packing_on_cpu:
        units, starts, rows, longest = _pack_on_cpu(content, packing)
    return Lists(units.to(weight.device), starts.to(weight.device), rows.to(weight.device), longest)


@dataclass(frozen=True, eq=False)
class _ByContent:
    """Timing a layer runs it on many copies of one weight, which so are packed only once."""

    weight: BitmaskWeight

    def __hash__(self) -> int:
        return hash(self.weight.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _ByContent)
            and (self.weight.shape, self.weight.dtype) == (other.weight.shape, other.weight.dtype)
            and all(torch.equal(part, other.weight.parts[name]) for name, part in self.weight.parts.items())
        )


@lru_cache(maxsize=32)
def _pack_on_cpu(content: _ByContent, packing: Packing) -> Lists:
    return pack_lists(content.weight, packing)


def pack_lists(weight: BitmaskWeight, packing: Packing) -> Lists:
    values, device = weight.parts["values"], weight.device
    height, group_channels = weight.shape[:2]
    row, column = weight.bits().nonzero().unbind(1)
    channel = column % group_channels + row // (height // packing.groups) % packing.merged * group_channels
    stage = channel // packing.stage_channels
    stages = math.ceil(packing.merged * group_channels / packing.stage_channels)
    tap_offsets = torch.tensor(packing.tap_offsets, device=device)
    cell = channel % packing.stage_channels * packing.plane + tap_offsets[column // group_channels]

    counts, rank = _count_and_rank(row * stages + stage, height * stages)
    rows, seats = _seat_filters(counts.view(height, stages).cpu().numpy(), packing)
    block, seat = np.divmod(seats, packing.filters)
    block_of, seat_of = (torch.from_numpy(each).to(device)[row] for each in (block, seat))
    # A filter's nonzeros are dealt in turn to its lists, which are numbered (pass, warp, list).
    number, place = seat_of * packing.splits + rank % packing.splits, rank // packing.splits
    in_warp, walk = number % packing.lists, number // packing.lists
    sets_in_chunk, chunks = packing.warps * packing.passes, len(rows) * stages
    in_chunk = walk % packing.warps * packing.passes + walk // packing.warps
    set_ = (block_of * stages + stage) * sets_in_chunk + in_chunk
    list_ = set_ * packing.lists + in_warp

    in_unit = 8 // values.element_size()
    lengths = torch.bincount(list_, minlength=chunks * sets_in_chunk * packing.lists)
    steps = (lengths.view(-1, packing.lists).amax(1) + in_unit - 1) // in_unit
    if packing.orders_banks and packing.lists == 32:
        width = 128 // packing.cell_bytes
        place = order_by_bank(list_, cell % width, (steps * in_unit).repeat_interleave(32 // width), width)

    header_units = sets_in_chunk // 4 + 1
    headers = header_units + F.pad((steps * packing.lists).view(chunks, -1).cumsum(1), (1, 0))
    starts = F.pad(headers[:, -1].cumsum(0), (1, 0))
    total, longest = torch.stack([starts[-1], headers[:, -1].max()]).tolist()
    words = torch.zeros(4 * total, dtype=torch.int32, device=device)
    words[4 * starts[:-1, None] + torch.arange(sets_in_chunk + 1, device=device)] = headers.int()
    unit = (starts[:-1, None] + headers[:, :-1]).flatten()[set_] + place // in_unit * packing.lists + in_warp
    nonzeros = encoded(cell, values, packing.cell_bytes)
    words.view(total * in_unit, -1)[unit * in_unit + place % in_unit] = nonzeros
    return Lists(words.view(-1, 4), starts.int(), torch.from_numpy(rows).to(device), longest)


def encoded(cells: Tensor, values: Tensor, cell_bytes: int) -> Tensor:
    """int32 [nonzeros, words]."""
    if values.dtype == torch.float32:
        return torch.stack([(cells * cell_bytes).int(), values.view(torch.int32)], 1)
    return torch.stack([values.view(torch.int16), cells.short()], 1).view(torch.int32)


def _count_and_rank(keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """How often each key occurs, and for each element how many equal ones come before it."""
    counts = torch.bincount(keys, minlength=size)
    in_order, order = keys.sort(stable=True)
    ranks = torch.arange(len(keys), device=keys.device) - (counts.cumsum(0) - counts)[in_order]
    return counts, torch.empty_like(ranks).index_put_((order,), ranks)


def _seat_filters(counts: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """The row at each seat, as [blocks, filters], and the seat of each row."""
    parts = packing.groups // packing.merged
    height = len(counts) // parts
    blocks = math.ceil(height / packing.filters)
    seats, order = np.arange(height), np.arange(len(counts)).reshape(parts, height)
    if packing.groups_filters:
        size = max(1, packing.lists // packing.splits)
        order = np.stack([part[group_filters(counts[part], size)] for part in order])
        in_pass = packing.filters // size // packing.passes
        turn, block = to_and_fro(seats // size, blocks)
        pass_, team = to_and_fro(turn, in_pass)
        seats = block * packing.filters + (pass_ * in_pass + team) * size + seats % size
    seat_of = np.empty(len(counts), dtype=np.int64)
    seat_of[order] = np.arange(parts)[:, None] * blocks * packing.filters + seats
    rows = np.full(parts * blocks * packing.filters, -1, dtype=np.int32)
    rows[seat_of] = np.arange(len(counts))
    return rows.reshape(-1, packing.filters), seat_of
