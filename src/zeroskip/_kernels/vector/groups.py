"""The tables that tell a vector kernel which vectors and rows make up each of its groups."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import divisor_bytes, layer_bytes
from zeroskip._kernels.problem import Problem
from zeroskip._runtime.arguments import Field

SLAB = 32
"""The kept columns of one eight-bit product."""


class Groups(NamedTuple):
    """The order is that of `Arguments` in groups.cuh."""

    values: Tensor
    columns: Tensor
    rows: Tensor
    """[groups, V], -1 in unused slots."""
    first: Tensor
    last: Tensor
    """A group's vectors are first to last - 1."""
    first_channel: Tensor | None
    """Of each group's input, in a grouped convolution."""

    def fields(self, problem: Problem, *, batch_first: bool = False) -> tuple[Field, ...]:
        count = len(self.rows)
        layer = layer_bytes(problem, batch_first=batch_first)
        fields = *self, layer, divisor_bytes(count), count // problem.convolution.groups
        return (*fields, divisor_bytes(max(1, problem.sample_scales))) if problem.is_eight_bit else fields


class WeightSizes(NamedTuple):
    """All that the choice of a kernel needs to know of a weight."""

    length: int
    groups: int
    vectors: int
    columns: int
    saves_memory: bool

    @classmethod
    def of(cls, weight: VectorWeight) -> "WeightSizes":
        groups, vectors = len(weight.parts["rows"]), len(weight.parts["columns"])
        return cls(weight.length, groups, vectors, weight.matrix_shape[1], weight.saves_memory)


class Load(NamedTuple):
    """The size of a product, from which each vector kernel guesses its time.

    In those guesses a large divisor is elements or clocks a microsecond, and a small factor or term is
    microseconds for one of what it multiplies. They are rounded from timings on an H200.
    """

    groups: int
    kept: float
    """Columns in an average group."""
    columns: int
    positions: int
    positions_are_adjacent: bool
    outputs_are_adjacent: bool
    multiprocessors: int
    problem: Problem

    @classmethod
    def of(cls, problem: Problem, weight: WeightSizes) -> "Load":
        return cls(
            groups=max(weight.groups, problem.convolution.groups),
            kept=weight.vectors / weight.groups,
            columns=weight.columns,
            positions=problem.y.positions,
            positions_are_adjacent=problem.x.strides[1] != 1,
            outputs_are_adjacent=problem.y.strides[1] != 1,
            multiprocessors=problem.gpu.multiprocessors if problem.gpu else 1,
            problem=problem,
        )

    def tiles(self, positions: int) -> int:
        return self.groups * math.ceil(self.positions / positions)

    def busiest(self, blocks: int) -> int:
        """How many of these blocks one multiprocessor gets at most."""
        return math.ceil(blocks / self.multiprocessors)


def groups_of(problem: Problem, weight: VectorWeight, *, slabs: bool = False) -> Groups:
    """With `slabs`, of a second copy of the weight, as `in_slabs` arranges it."""
    parts, conv_groups = weight.parts, problem.convolution.groups
    values, columns, starts = parts["values"], parts["columns"], parts["starts"]
    if slabs:
        values, columns, starts = weight.derive("slabs", lambda: in_slabs(weight))
    whole = Groups(values, columns, parts["rows"], starts[:-1], starts[1:], None)
    if conv_groups == 1:
        return whole
    key = ("conv groups", conv_groups, slabs)
    return weight.derive(key, lambda: _split(whole, weight.shape, conv_groups))


def in_slabs(weight: VectorWeight) -> tuple[Tensor, Tensor, Tensor]:
    """The values, columns and starts of an eight-bit weight, with each group padded to whole slabs.

    Padding has the column -1. A slab's values lie as `plain_matrix` reads them. Of each 16 columns a
    transposing load gives lane q numbers 2 q, 2 q + 1, 2 q + 8 and 2 q + 9, so those four are adjacent.
    """
    values, columns, starts = (weight.parts[name] for name in ("values", "columns", "starts"))
    padded = F.pad(((starts.diff() + SLAB - 1) // SLAB * SLAB).cumsum(0), (1, 0))
    places = (
        torch.arange(len(columns), device=starts.device) + (padded - starts)[weight.group_of_each_vector()]
    )
    count = int(padded[-1])
    slabs = values.new_zeros(count, weight.length, dtype=torch.int8)
    slabs[places] = values.view(torch.int8)
    # Slab, half of it, eight of that half, q, column of the pair, eight of the rows, row.
    slabs = slabs.view(count // SLAB, 2, 2, 4, 2, weight.length // 8, 8).permute(0, 5, 1, 6, 3, 2, 4)
    return slabs.contiguous(), columns.new_full((count,), -1).index_put_((places,), columns), padded.int()


def _split(whole: Groups, shape: torch.Size, conv_groups: int) -> Groups:
    """Rows of different conv groups read different channels, so each such part becomes a group.

    The parts share their vectors, and each ignores the rows of the others. Empty ones fill up the table
    until every conv group has as many.
    """
    device = whole.rows.device
    owner = torch.where(whole.rows >= 0, whole.rows // (shape[0] // conv_groups), conv_groups)
    has_part = torch.zeros(conv_groups + 1, len(owner), dtype=torch.bool, device=device)
    has_part = has_part.scatter_(0, owner.t().long(), True)[:-1]
    members = int(has_part.sum(1).max())
    is_real, group = (each[:, :members].flatten() for each in has_part.sort(descending=True, stable=True))
    conv_group = torch.arange(conv_groups, device=device).repeat_interleave(members)
    return whole._replace(
        rows=torch.where(owner[group] == conv_group[:, None], whole.rows[group], -1),
        first=whole.first[group],
        last=torch.where(is_real, whole.last[group], whole.first[group]),
        first_channel=(conv_group * shape[1]).int(),
    )
