"""The tables that tell a vector kernel which vectors and rows make up each of its groups."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import cuda_step, layer_bytes
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.nvrtc import Variant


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


def groups_of(problem: Problem, weight: VectorWeight) -> Groups:
    parts, conv_groups = weight._parts, problem.convolution.groups
    starts = parts["starts"]
    whole = Groups(parts["values"], parts["columns"], parts["rows"], starts[:-1], starts[1:], None)
    if conv_groups == 1:
        return whole
    return weight._derive(("conv groups", conv_groups), lambda: _split(whole, weight.shape, conv_groups))


def _split(whole: Groups, shape: torch.Size, conv_groups: int) -> Groups:
    """Rows of different conv groups read different channels, so each such part becomes a group.

    The parts share their vectors, and each ignores the rows of the others.
    """
    owner = torch.where(whole.rows >= 0, whole.rows // (shape[0] // conv_groups), -1)
    group = torch.arange(len(owner), device=owner.device)[:, None]
    parts = (group * conv_groups + owner)[owner >= 0].unique()
    group, conv_group = parts // conv_groups, parts % conv_groups
    return whole._replace(
        rows=torch.where(owner[group] == conv_group[:, None], whole.rows[group], -1),
        first=whole.first[group],
        last=whole.last[group],
        first_channel=(conv_group * shape[1]).int(),
    )


def group_step(
    variant: Variant, problem: Problem, groups: Groups, *, blocks: int, threads: int, shared_bytes: int
) -> Step:
    """Launches a CUDA kernel that takes `Arguments` of groups.cuh."""
    return cuda_step(
        variant,
        problem.device,
        blocks=blocks,
        threads=threads,
        tensors=groups,
        fixed=layer_bytes(problem) + struct.pack("2i", *groups.rows.shape),
        shared_bytes=shared_bytes,
    )
