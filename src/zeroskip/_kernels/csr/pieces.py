"""The arrangement of a weight that scattered.cu reads.

A piece is 16 bytes: six values, then 4 bits for each of the five gaps between their places, and 12 for the
first one's offset in the patch. A value is what the patch must hold there: the exclusive or of the weights at
that place in the unit's parts so far. Zero weights bridge the gaps that are too long, and a part's last value
is repeated to fill its pieces.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.unstructured.bitmask import TILE_ROWS

CHUNK, PARTS = 256, 4
PLACES = TILE_ROWS * CHUNK // PARTS
"""In a part."""
PIECE_VALUES, LONGEST_GAP = 6, 15

_DEPTH = PLACES // 64
"""Words in one bank of a patch."""
_WEIGHTS_AT_ONCE = 2**23
"""Packing takes some tens of bytes for each."""


def pack_pieces(weight: BitmaskWeight) -> tuple[Tensor, Tensor]:
    """`pieces` and `units` of scattered.cu."""
    matrix = weight.to_matrix().view(torch.int16)
    rows = TILE_ROWS * max(1, _WEIGHTS_AT_ONCE // (TILE_ROWS * matrix.shape[1]))
    slabs = [_pieces_of(_by_place(slab)) for slab in matrix.split(rows)]
    pieces, loads, lanes = (torch.cat(each) for each in zip(*slabs, strict=True))
    counts = (loads * lanes).view(-1, PARTS).sum(1)
    sizes = (lanes - 1 | loads - 1 << 5).byte().view(torch.int32)
    return pieces, torch.stack([(counts.cumsum(0) - counts).int(), sizes], 1)


def _by_place(matrix: Tensor) -> Tensor:
    """[units, parts, places]. Each 512 bytes of the patch are the operand of one product, lane by lane."""
    matrix = F.pad(matrix, (0, -matrix.shape[1] % CHUNK, 0, -len(matrix) % TILE_ROWS))
    # Row 8 a + 2 b + c and column 32 d + 8 e + 4 f + 2 g + h are half h of word (d, f, b) of bank
    # (c, e, g, a). Places run through one half of a bank's words, and then through the half before it.
    axes = matrix.reshape(len(matrix) // TILE_ROWS, 2, 4, 2, -1, 2, 4, 2, 2, 2)
    return torch.einsum("tabcpdefgh->tpcegahdfb", axes).reshape(-1, PARTS, 64, _DEPTH).flip(2).flatten(2)


def _pieces_of(units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """And each part's numbers of loads and of lanes."""
    places, kept = torch.arange(PLACES, device=units.device), units.view(-1, PLACES) != 0
    since = places - torch.where(kept, places, -1).cummax(1).values
    is_between = (since <= places) & (kept.cumsum(1) < kept.sum(1, keepdim=True))
    kept |= is_between & (since % LONGEST_GAP == 0)
    kept[:, 0] |= ~kept.any(1)
    entries = kept.sum(1)
    loads = -(-entries // (32 * PIECE_VALUES))
    lanes = -(-entries // (PIECE_VALUES * loads))

    counts = loads * lanes
    part = torch.repeat_interleave(counts)[:, None]
    slot = torch.arange(len(part), device=units.device)[:, None] - (counts.cumsum(0) - counts)[part]
    rank = slot % lanes[part] * loads[part] + slot // lanes[part]
    entry = torch.minimum(PIECE_VALUES * rank + places[:PIECE_VALUES], entries[part] - 1)
    place = kept.nonzero()[:, 1][(entries.cumsum(0) - entries)[part] + entry]
    offset = place[:, :1] % _DEPTH * 128 + 126 - place[:, :1] // _DEPTH * 2
    control = (place.diff() << 4 * places[: PIECE_VALUES - 1]).sum(1, keepdim=True) | offset << 20

    held = units.clone()
    for i in range(1, PARTS):
        held[:, i] ^= held[:, i - 1]
    return torch.cat([held.view(-1, PLACES)[part, place], control.int().view(torch.int16)], 1), loads, lanes
