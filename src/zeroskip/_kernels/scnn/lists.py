"""The weight as scatter.cu reads it: a list of nonzeros for each strip of filters and each plane."""

import itertools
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
    """16 bits: 4096 rows + slots columns + slot, where rows and columns count from the last tap.

    A pixel has `copies` x `filters` slots for sums: one for each filter, then those of `second_slot`.
    """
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


def lists_of(problem: Problem, weight: BitmaskWeight, filters: int, copies: int) -> Lists:
    stride, _, dilation, groups = problem.convolution

    def build() -> Lists:
        slabs = [_lists_of_slab(problem, *slab, filters, copies) for slab in _slabs(weight, groups, filters)]
        values, codes, counts, units, suitable = map(torch.cat, zip(*slabs, strict=True))
        starts = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        return Lists(values, codes, starts, units, bool(suitable.all()))

    return weight.derive(("scnn", stride, dilation, groups, filters, copies), build)


def _slabs(weight: BitmaskWeight, groups: int, filters: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Runs of whole strips: the mask of their rows, their values, and each row's place among the strips."""
    (rows, columns), device = weight.matrix_shape, weight.device
    group_rows = rows // groups
    firsts = [group + row for group in range(0, rows, group_rows) for row in range(0, group_rows, filters)]
    edges = [*firsts[:: max(1, _SLAB_ELEMENTS // (min(filters, group_rows) * columns))], rows]
    row = torch.arange(rows, device=device)
    places = row // group_rows * (len(firsts) // groups * filters) + row % group_rows
    bits, used = 1 << torch.arange(8, dtype=torch.uint8, device=device), 0
    for first, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        mask = (weight.parts["bitmask"][first:end, :, None] & bits).flatten(1)[:, :columns] != 0
        start, used = used, used + int(mask.count_nonzero())
        yield mask, weight.parts["values"][start:used], places[first:end] - places[first]


def _lists_of_slab(
    problem: Problem, mask: Tensor, values: Tensor, places: Tensor, filters: int, copies: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The parts of `Lists`, with the lists' rounds in place of their starts."""
    stride, _, dilation, _ = problem.convolution
    channels, (phase_rows, phase_columns) = problem.group_channels, phases(problem)
    planes, strips = channels * phase_rows * phase_columns, int(places[-1]) // filters + 1
    row, column = mask.nonzero(as_tuple=True)
    place, tap = places[row], column // channels
    down, across = tap // problem.filter[1] * dilation[0], tap % problem.filter[1] * dilation[1]
    plane = (column % channels * phase_rows + down % stride[0]) * phase_columns + across % stride[1]
    reach_rows, reach_columns = reach(problem)
    rows_left, columns_left = reach_rows - down // stride[0], reach_columns - across // stride[1]
    owner, slot = place // filters * planes + plane, place % filters
    if copies > 1:
        choices = slot, second_slot(slot, filters)
        slot = _balanced(owner, choices, tap * (filters // _BANKS) + slot // _BANKS, strips * planes)
    codes = rows_left * 4096 + columns_left * copies * filters + slot
    units = values.new_ones(strips * filters, dtype=torch.float32)
    units[places], suitable = _units(values, row, plane, (len(mask), planes))
    rounds, spots = _deal(owner, slot % _BANKS, strips * planes)
    size = int(rounds.sum()) * _BANKS
    all_values = units.new_zeros(size).index_put_((spots,), values / units[place])
    all_codes = _with_idle_banks(codes.new_full((size,), -1).index_put_((spots,), codes).view(-1, _BANKS))
    return all_values, all_codes.flatten().to(torch.int16), rounds, units, suitable


def second_slot(filter: Tensor, filters: int) -> Tensor:
    """Of a strip's filter. Its bank differs from the first slot's, and in another way for each 32 filters."""
    return filters + (filter & ~3 ^ filter >> 3 & 28) + (filter + 1 & 3)


def _balanced(owner: Tensor, choices: tuple[Tensor, Tensor], turn: Tensor, lists: int) -> Tensor:
    """Gives each entry the slot whose bank has less of its list. The entries of one turn choose together."""
    first, second = (owner * _BANKS + each % _BANKS for each in choices)
    taken, ones = first.clone(), torch.ones_like(first)
    loads = first.new_zeros(lists * _BANKS).index_add_(0, first, ones)
    turns = turn.argsort().split(turn.bincount().tolist())
    # Ties go one way and then the other, which lets a surplus travel on to an emptier bank.
    for tie, entries in itertools.product((0, 1, 0), turns):
        loads.index_add_(0, taken[entries], ones[entries], alpha=-1)
        one, other = first[entries], second[entries]
        taken[entries] = other.where(loads[other] < loads[one] + tie, one)
        loads.index_add_(0, taken[entries], ones[entries])
    return choices[0].where(taken == first, choices[1])


def _deal(owner: Tensor, bank: Tensor, lists: int) -> tuple[Tensor, Tensor]:
    """Each list's rounds, and each entry's place.

    Round r takes the r-th entry of each bank, and the last takes the rest. So a list costs as many cycles as
    its busiest bank has entries, which is the least possible.
    """
    depth = _ranks(owner * _BANKS + bank, lists * _BANKS)
    # The last round is the one in which, counted from the deepest, a 33rd entry would fall.
    from_deepest = depth.argsort(descending=True, stable=True)
    is_33rd = _ranks(owner[from_deepest], lists) == _BANKS
    rounds = owner.new_zeros(lists).index_fill_(0, owner, 1)
    rounds[owner[from_deepest][is_33rd]] = depth[from_deepest][is_33rd] + 2
    own_round = (rounds.cumsum(0) - rounds)[owner] + depth.minimum(rounds[owner] - 1)
    return rounds, own_round * _BANKS + _ranks(own_round, int(rounds.sum()))


def _ranks(keys: Tensor, size: int) -> Tensor:
    """How many earlier entries have each one's key."""
    counts = keys.bincount(minlength=size)
    return keys.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[keys]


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
