"""Two kernels with channels in the lanes. They skip no zeros, and serve layers that wait for memory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.native import instruction_set

_POSITIONS = 6
"""In a tile of direct.h."""


@dataclass(frozen=True)
class Depthwise:
    @staticmethod
    def fits(problem: Problem) -> bool:
        is_depthwise = problem.group_channels == problem.group_filters == 1
        return is_depthwise and problem.x.strides[1] == 1 and _writes_whole_vectors(problem)

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        _, channels, _, width = problem.y.shape
        taps = weight.derive("cpu taps", lambda: weight.to_matrix().float().t().contiguous())
        work = math.prod(problem.filter) * width * channels / instruction_set().lanes
        return _step("run_depthwise", problem, taps, work)


@dataclass(frozen=True)
class Direct:
    @staticmethod
    def fits(problem: Problem) -> bool:
        is_large = problem.y.positions >= _POSITIONS
        return problem.convolution.groups == 1 and is_large and _writes_whole_vectors(problem)

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        lanes, (_, channel, row, column) = instruction_set().lanes, problem.x.strides
        blocks = weight.derive(("cpu blocks", lanes), lambda: _in_blocks(weight.to_matrix().float(), lanes))
        (height, width), (down, right) = problem.filter, problem.convolution.dilation
        offsets = [
            r * down * row + s * right * column + c * channel
            for r in range(height)
            for s in range(width)
            for c in range(problem.x.shape[1])
        ]
        both = torch.tensor([offsets, range(len(offsets))], device="cpu")
        return _step("run_direct", problem, blocks, _POSITIONS * blocks.numel() / lanes, both)


def _writes_whole_vectors(problem: Problem) -> bool:
    is_channels_last = all(each.strides[1] == 1 for each in problem.outputs)
    return is_channels_last and problem.y.shape[1] >= instruction_set().lanes


def _in_blocks(matrix: Tensor, lanes: int) -> Tensor:
    """[blocks, depth, two vectors of filters]. A vector that would overhang moves back."""
    firsts = torch.arange(math.ceil(len(matrix) / (2 * lanes)) * 2, device="cpu") * lanes
    rows = firsts.clamp_max(len(matrix) - lanes)[:, None] + torch.arange(lanes, device="cpu")
    return matrix[rows.view(-1, 2 * lanes)].transpose(1, 2).contiguous()


def _step(entry: str, problem: Problem, weights: Tensor, work: float, offsets: Tensor | None = None) -> Step:
    grain, fields = math.ceil(library.LEAST_WORK / work), library.convolution_fields(problem)
    return library.native_step(
        entry, library.ChannelsLast, weights=weights, offsets=offsets, grain=grain, **fields
    )
