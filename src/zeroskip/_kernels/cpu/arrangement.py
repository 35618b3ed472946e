"""A weight in the order in which the tiled kernel reads it.

The channels are cut into blocks that fit the panel, and the slices into chunks, which are what threads
share out. An entry is one kept column of one slice. Inside each block and chunk the slices are sorted by
their number of entries, so that the processor predicts where each inner loop ends.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._formats.grouping import kept_columns
from zeroskip._kernels.cpu.slices import padded_to, slice_rows


class Blocking(NamedTuple):
    groups: int
    share: int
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


def arranged(weight: PackedWeight, blocking: Blocking) -> Arrangement:
    return weight._derive(("cpu tiles", blocking), lambda: _arrange(weight, blocking))


def _arrange(weight: PackedWeight, blocking: Blocking) -> Arrangement:
    groups, share, chunk_rows, block_channels, channel_pitch, tap_places = blocking
    matrix, channels, taps = weight._to_matrix(), weight.shape[1], len(tap_places)
    chunk_slices, blocks = chunk_rows // share, -(-channels // block_channels)
    rows = padded_to(chunk_slices, slice_rows(weight, groups, share)).view(groups, -1, chunk_slices, share)

    kept = kept_columns(matrix != 0, rows.view(-1, share)).view(-1, taps, channels)
    kept = F.pad(kept, (0, blocks * block_channels - channels))
    # To [group, block, chunk, slice, tap, channel].
    kept = kept.view(groups, -1, chunk_slices, taps, blocks, block_channels).permute(0, 4, 1, 2, 3, 5)
    kept = kept.reshape(-1, chunk_slices, taps * block_channels)
    counts, order = kept.sum(2).sort(stable=True)
    pieces = torch.arange(len(kept), device="cpu")[:, None]
    run, column = kept[pieces, order].flatten(0, 1).nonzero(as_tuple=True)

    chunks = rows.shape[1]
    group, block, chunk = pieces // (blocks * chunks), pieces // chunks % blocks, pieces % chunks
    entry_rows = rows[group, chunk, order].view(-1, share)[run]
    tap = torch.arange(taps, device="cpu")[:, None]
    channel = torch.arange(block_channels, device="cpu")
    first_channels = (block * block_channels).expand_as(order).flatten()
    matrix_columns = first_channels[run] + (tap * channels + channel).flatten()[column]
    places = (torch.tensor(tap_places, device="cpu")[tap] + channel * channel_pitch).flatten()
    return Arrangement(
        output_rows=rows.int(),
        starts=counts.sum(1).cumsum(0) - counts.sum(1),
        runs=torch.stack([order, counts], -1).to(torch.uint16),
        places=places[column].to(torch.uint16),
        values=matrix[entry_rows, matrix_columns[:, None]].float().masked_fill_(entry_rows < 0, 0),
    )
