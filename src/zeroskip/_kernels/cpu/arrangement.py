"""A weight in the order in which the tiled kernel reads it.

The channels are cut into blocks that fit the panel, and the slices into chunks, which are what threads
share out. A run is one slice's entries in one block, sorted by kind. Inside each block and chunk the runs
are sorted by length, so that the processor predicts where each inner loop ends.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu.slices import Slicing, in_parts, kinds_of_entries, slice_rows


class Blocking(NamedTuple):
    groups: int
    slicing: Slicing
    chunk_rows: int
    block_channels: int
    channel_pitch: int
    tap_places: tuple[int, ...]
    """Where each tap of a block's first channel starts in the panel. Places count vectors."""


class Arrangement(NamedTuple):
    """The fields of the same names in layer.h."""

    output_rows: Tensor
    starts: Tensor
    runs: Tensor
    places: Tensor
    values: Tensor


def arrange(weight: StoredWeight, blocking: Blocking) -> Arrangement:
    groups, slicing, chunk_rows, block_channels, channel_pitch, tap_places = blocking
    matrix, channels, taps, share = weight.to_matrix(), weight.shape[1], len(tap_places), slicing.share
    chunk_slices, blocks = chunk_rows // share, -(-channels // block_channels)
    rows = slice_rows(weight, groups, share)
    rows = F.pad(
        rows, (0, 0, 0, -rows.shape[1] % chunk_slices), value=-1
    )  # Empty slices fill the last chunk.
    rows = rows.view(groups, -1, chunk_slices, share)

    kinds = kinds_of_entries(matrix != 0, rows, slicing).view(-1, taps, channels)
    kinds = F.pad(kinds, (0, blocks * block_channels - channels))
    # To [group, block, chunk, slice, tap, channel].
    kinds = kinds.view(groups, -1, chunk_slices, taps, blocks, block_channels).permute(0, 4, 1, 2, 3, 5)
    kinds = kinds.reshape(-1, chunk_slices, taps * block_channels)
    tap, channel = (torch.arange(count, device="cpu") for count in (taps, block_channels))
    columns = (tap[:, None] * channels + channel).flatten()
    places = (torch.tensor(tap_places, device="cpu")[:, None] + channel * channel_pitch).flatten()
    serves = (torch.arange(2**share, device="cpu")[:, None] >> torch.arange(share, device="cpu")) & 1
    chunks = rows.shape[1]

    def in_order(pieces: Tensor) -> tuple[Tensor, ...]:
        """A piece is one chunk in one block."""
        order = (own := kinds[pieces[:, 0]]).count_nonzero(2).argsort(stable=True)
        own = own[pieces - pieces[0], order].flatten(0, 1)
        run, column = own.nonzero(as_tuple=True)
        kind = own[run, column].long()
        key, by_kind = (run * 2**share + kind).sort(stable=True)
        column, kind = column[by_kind], kind[by_kind]
        counts = key.bincount(minlength=len(own) * 2**share).view(*order.shape, -1)

        group, block, chunk = pieces // (blocks * chunks), pieces // chunks % blocks, pieces % chunks
        entry_rows = rows[group, chunk, order].view(-1, share)[run]
        matrix_columns = (block * block_channels).expand_as(order).flatten()[run] + columns[column]
        values = matrix[entry_rows, matrix_columns[:, None]].float().masked_fill_(entry_rows < 0, 0)
        return (
            torch.stack([counts.sum((1, 2)), counts.sum(1) @ serves.sum(1)], 1),
            torch.cat([order[..., None], counts[..., -slicing.kinds :]], -1).to(torch.uint16),
            places[column].to(torch.uint16),
            values[serves.bool()[kind]],
        )

    pieces = torch.arange(len(kinds), device="cpu")[:, None]
    sizes, *tensors = in_parts(in_order, pieces, kinds[0].numel() * share)
    return Arrangement(rows.int(), sizes.cumsum(0) - sizes, *tensors)
