"""The weight as scatter.cu reads it: a list of nonzeros for each strip of filters and each plane."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.problem import Pair, Problem

MOST_PLANES = 128
"""In one chunk."""

_BANKS = 32
# Bounds the memory that building the lists takes.
_SLAB_ELEMENTS = 2**22
# The exponents for which fixed point's scales are normal floats, and how far a filter's largest may lie
# above its mean.
_MOST_EXPONENT, _WIDEST_SPREAD = 80, 8


class Lists(NamedTuple):
    """Lists are in order of strip and plane. Each is padded with zeros to whole rounds of 32 entries."""

    values: Tensor
    """float32, in their filter's unit."""
    codes: Tensor
    """16 bits: 4096 rows + filters columns + filter, where rows and columns count from the last tap."""
    starts: Tensor
    """int32 [strips x planes + 1], in rounds."""
    units: Tensor
    """float32 [strips, filters]: a power of two, such that a filter's weights are below 2^31 units, and
    their magnitudes sum to less than 2^32 in any one chunk. It is 1 where that would lose accuracy."""
    suits_fixed_point: bool


def phases(problem: Problem) -> Pair:
    """Along each axis, the phases up to the last that a tap falls in."""
    rows, columns = (1 + max(tap * gap % step for tap in range(taps)) for taps, step, gap in _axes(problem))
    return rows, columns


def reach(problem: Problem) -> Pair:
    """How many more rows and columns of a plane a tile reads than it writes."""
    rows, columns = ((taps - 1) * gap // step for taps, step, gap in _axes(problem))
    return rows, columns


def _axes(problem: Problem) -> Iterator[tuple[int, int, int]]:
    return zip(problem.filter, problem.convolution.stride, problem.convolution.dilation, strict=True)


def lists_of(problem: Problem, weight: BitmaskWeight, filters: int) -> Lists:
    stride, _, dilation, groups = problem.convolution

    def build() -> Lists:
        slabs = [_lists_of_slab(problem, *slab, filters) for slab in _slabs(weight, groups, filters)]
        values, codes, counts, units, suitable = map(torch.cat, zip(*slabs, strict=True))
        starts = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        return Lists(values, codes, starts, units, bool(suitable.all()))

    return weight.derive(("scnn", stride, dilation, groups, filters), build)


def _slabs(weight: BitmaskWeight, groups: int, filters: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Runs of whole strips: the mask of their rows, their values, and each row's slot among the strips."""
    (rows, columns), device = weight.matrix_shape, weight.device
    group_rows = rows // groups
    firsts = [group + row for group in range(0, rows, group_rows) for row in range(0, group_rows, filters)]
    edges = [*firsts[:: max(1, _SLAB_ELEMENTS // (min(filters, group_rows) * columns))], rows]
    row = torch.arange(rows, device=device)
    slots = row // group_rows * (len(firsts) // groups * filters) + row % group_rows
    bits, used = 1 << torch.arange(8, dtype=torch.uint8, device=device), 0
    for first, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        mask = (weight.parts["bitmask"][first:end, :, None] & bits).flatten(1)[:, :columns] != 0
        start, used = used, used + int(mask.count_nonzero())
        yield mask, weight.parts["values"][start:used], slots[first:end] - slots[first]


def _lists_of_slab(
    problem: Problem, mask: Tensor, values: Tensor, slots: Tensor, filters: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The parts of `Lists`, with the lists' rounds in place of their starts."""
    stride, _, dilation, _ = problem.convolution
    channels, (phase_rows, phase_columns) = problem.group_channels, phases(problem)
    planes, strips = channels * phase_rows * phase_columns, int(slots[-1]) // filters + 1
    row, column = mask.nonzero(as_tuple=True)
    slot, tap = slots[row], column // channels
    down, across = tap // problem.filter[1] * dilation[0], tap % problem.filter[1] * dilation[1]
    plane = (column % channels * phase_rows + down % stride[0]) * phase_columns + across % stride[1]
    reach_rows, reach_columns = reach(problem)
    rows_left, columns_left = reach_rows - down // stride[0], reach_columns - across // stride[1]
    codes = rows_left * 4096 + columns_left * filters + slot % filters
    units = values.new_ones(strips * filters, dtype=torch.float32)
    units[slots], suitable = _units(values, row, plane, (len(mask), planes))
    rounds, places = _deal(slot // filters * planes + plane, slot % _BANKS, strips * planes)
    size = int(rounds.sum()) * _BANKS
    all_values = units.new_zeros(size).index_put_((places,), values / units[slot])
    all_codes = _with_idle_banks(codes.new_full((size,), -1).index_put_((places,), codes).view(-1, _BANKS))
    return all_values, all_codes.flatten().to(torch.int16), rounds, units, suitable


def _deal(owner: Tensor, bank: Tensor, lists: int) -> tuple[Tensor, Tensor]:
    """Each list's rounds, and each entry's place. Entries of one bank go to different rounds in turn."""
    counts = owner.new_zeros(lists).index_add_(0, owner, torch.ones_like(owner))
    rounds = (counts + _BANKS - 1) // _BANKS
    rank = (owner * _BANKS + bank).argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[owner]
    own_round = (rounds.cumsum(0) - rounds)[owner] + rank % rounds[owner]
    return rounds, own_round * _BANKS + rank // rounds[owner]


def _with_idle_banks(codes: Tensor) -> Tensor:
    """Aims the padding at the end of each round, marked by -1, at banks that the round leaves unused."""
    is_used = torch.zeros_like(codes).scatter_add_(1, codes % _BANKS, (codes >= 0).long()) > 0
    return torch.where(codes < 0, (~is_used).to(torch.uint8).argsort(dim=1, stable=True), codes)


def _units(values: Tensor, row: Tensor, plane: Tensor, shape: Pair) -> tuple[Tensor, Tensor]:
    """Each row's unit, and whether fixed point is as accurate for it as floats are."""
    rows, planes = shape
    magnitudes = values.double().abs().nan_to_num(2.0**200, 2.0**200)
    top = torch.frexp(magnitudes.new_zeros(rows).scatter_reduce_(0, row, magnitudes, "amax")).exponent
    # Integers make the sums, and so the units, the same on every run.
    shares = (magnitudes * torch.exp2(24.0 - top.double())[row]).ceil().long()
    in_planes = shares.new_zeros(rows * planes).index_add_(0, row * planes + plane, shares)
    running = in_planes.view(shape).cumsum(1)
    in_chunks = running - F.pad(running, (MOST_PLANES, 0))[:, :planes]
    exponents = (torch.frexp(in_chunks.amax(1) * 1.01).exponent - 24).clamp_min(1) + top
    below_top = (top[row] - torch.frexp(magnitudes).exponent - _WIDEST_SPREAD).long() * (magnitudes != 0)
    is_narrow = below_top.new_zeros(rows).index_add_(0, row, below_top) <= 0
    suitable = is_narrow & (exponents.abs() <= _MOST_EXPONENT)
    return (((exponents - 32) * suitable + 127) << 23).view(torch.float32), suitable
