"""The weight as scatter.cu reads it: a list of nonzeros for each strip of filters and each plane."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.problem import Pair, Problem

MOST_PLANES = 64
"""In one chunk."""

_BANKS = 32
# Bounds the memory that building the lists takes.
_SLAB_ELEMENTS = 2**22
# The exponents for which fixed point's scales are normal floats, and how far a filter's largest may lie
# above its mean.
_MOST_EXPONENT, _WIDEST_SPREAD = 80, 8


class Lists(NamedTuple):
    values: Tensor
    """In order of strip, plane and bank."""
    codes: Tensor
    """16 bits: the filter within its strip in 8, then the tap's row and column within its phase in 4 each."""
    starts: Tensor
    """int32 [strips x planes + 1]"""
    bounds: Tensor
    """float32 [strips, filters]: a power of two above the sum of a filter's magnitudes in any one chunk,
    and above twice its largest."""
    suits_fixed_point: bool


def phases(problem: Problem) -> Pair:
    """Along each axis, the phases up to the last that a tap falls in."""
    stride, _, dilation, _ = problem.convolution
    rows, columns = (
        1 + max(tap * gap % step for tap in range(taps))
        for taps, step, gap in zip(problem.filter, stride, dilation, strict=True)
    )
    return rows, columns


def reach(problem: Problem) -> Pair:
    """How many more rows and columns of a plane a tile reads than it writes."""
    stride, _, dilation, _ = problem.convolution
    rows, columns = (
        (taps - 1) * gap // step for taps, step, gap in zip(problem.filter, stride, dilation, strict=True)
    )
    return rows, columns


def lists_of(problem: Problem, weight: BitmaskWeight, filters: int) -> Lists:
    stride, _, dilation, groups = problem.convolution

    def build() -> Lists:
        slabs = [_lists_of_slab(problem, *slab, filters) for slab in _slabs(weight, groups, filters)]
        values, codes, counts, bounds, suitable = map(torch.cat, zip(*slabs, strict=True))
        starts = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        return Lists(values, codes, starts, bounds, bool(suitable.all()))

    return weight._derive(("scnn", stride, dilation, groups, filters), build)


def _slabs(weight: BitmaskWeight, groups: int, filters: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Runs of whole strips: the mask of their rows, their values, and each row's slot among the strips."""
    (rows, columns), device = weight._matrix_shape, weight.device
    group_rows = rows // groups
    firsts = [group + row for group in range(0, rows, group_rows) for row in range(0, group_rows, filters)]
    edges = [*firsts[:: max(1, _SLAB_ELEMENTS // (min(filters, group_rows) * columns))], rows]
    row = torch.arange(rows, device=device)
    slots = row // group_rows * (len(firsts) // groups * filters) + row % group_rows
    bits, used = 1 << torch.arange(8, dtype=torch.uint8, device=device), 0
    for first, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        mask = (weight._parts["bitmask"][first:end, :, None] & bits).flatten(1)[:, :columns] != 0
        start, used = used, used + int(mask.count_nonzero())
        yield mask, weight._parts["values"][start:used], slots[first:end] - slots[first]


def _lists_of_slab(
    problem: Problem, mask: Tensor, values: Tensor, slots: Tensor, filters: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The parts of `Lists`, with the lists' lengths in place of their starts."""
    stride, _, dilation, groups = problem.convolution
    channels, (phase_rows, phase_columns) = problem.x.shape[1] // groups, phases(problem)
    planes, strips = channels * phase_rows * phase_columns, int(slots[-1]) // filters + 1
    row, column = mask.nonzero(as_tuple=True)
    slot, tap = slots[row], column // channels
    down, across = tap // problem.filter[1] * dilation[0], tap % problem.filter[1] * dilation[1]
    plane = (column % channels * phase_rows + down % stride[0]) * phase_columns + across % stride[1]
    lists = slot // filters * planes + plane
    order = (lists * _BANKS + slot % _BANKS).argsort(stable=True)
    codes = slot % filters | (down // stride[0]) << 8 | (across // stride[1]) << 12
    bounds = values.new_ones(strips * filters, dtype=torch.float32)
    bounds[slots], suitable = _bounds(values, row, plane, (len(mask), planes))
    counts = lists.new_zeros(strips * planes).index_add_(0, lists, torch.ones_like(lists))
    return values[order], codes[order].to(torch.int16), counts, bounds, suitable


def _bounds(values: Tensor, row: Tensor, plane: Tensor, shape: Pair) -> tuple[Tensor, Tensor]:
    """Each row's bound, and whether fixed point is as accurate for it as floats are."""
    rows, planes = shape
    magnitudes = values.double().abs()
    largest = magnitudes.new_zeros(rows).scatter_reduce_(0, row, magnitudes.nan_to_num(torch.inf), "amax")
    top = torch.frexp(largest).exponent
    # Integers make the sums, and so the bounds, the same on every run.
    shares = (magnitudes * torch.exp2(24.0 - top.double())[row]).nan_to_num(0, 0).ceil().long()
    running = (
        shares.new_zeros(rows * planes).index_add_(0, row * planes + plane, shares).view(shape).cumsum(1)
    )
    in_chunks = running - F.pad(running, (MOST_PLANES, 0))[:, :planes]
    exponents = (torch.frexp(in_chunks.amax(1) * 1.01).exponent - 24).clamp_min(1) + top
    below_top = (top[row] - torch.frexp(magnitudes).exponent - _WIDEST_SPREAD).long() * (magnitudes != 0)
    is_narrow = below_top.new_zeros(rows).index_add_(0, row, below_top) <= 0
    suitable = is_narrow & (exponents.abs() <= _MOST_EXPONENT)
    return ((exponents.clamp(-_MOST_EXPONENT, _MOST_EXPONENT) + 127) << 23).view(torch.float32), suitable
