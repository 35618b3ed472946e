"""Configurations and launcher of depthwise.cu."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cuda import Grid, KernelConfig, divisor_bytes, layer_bytes
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Pair, Problem, Step

_THREADS, _REGISTERS = 128, 2**16


@dataclass(frozen=True)
class Depthwise(KernelConfig):
    rows: int
    columns: int
    """Of a thread's tile of y."""

    constants = ("ROWS", "COLUMNS")

    def registers(self, problem: Problem) -> int:
        """For the sums, the filter's rows in use, two rows of the patch, and addresses."""
        size, stride = problem.filter[0], problem.convolution.stride[0]
        taps = size * min(size, (self.rows - 1) * stride + 2)
        return 2 * (self.rows * self.columns + taps + (self.columns - 1) * stride + size) + 36

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {
            "SIZE": problem.filter[0],
            "STRIDE": problem.convolution.stride[0],
            "BLOCKS": _REGISTERS // _THREADS // round_up(self.registers(problem), 8),
            "X_PITCH": problem.x.strides[3],
            "Y_PITCH": problem.y.strides[3],
        }

    def tiles(self, problem: Problem) -> Pair:
        """Down and across one sample."""
        _, _, height, width = problem.unpooled_shape
        return math.ceil(height / self.rows), math.ceil(width / self.columns)

    def threads(self, problem: Problem) -> int:
        batch, channels, _, _ = problem.y.shape
        return batch * math.prod(self.tiles(problem)) * (channels // 2)

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        down, across = self.tiles(problem)
        return self.step(
            problem,
            Grid(math.ceil(self.threads(problem) / _THREADS), _THREADS),
            weight.derive("depthwise", lambda: _by_warps(weight)),
            layer_bytes(problem),
            divisor_bytes(problem.y.shape[1] // 2, across, down),
        )


CONFIGS = (Depthwise(2, 7), Depthwise(4, 4), Depthwise(4, 7), Depthwise(1, 7))


def _by_warps(weight: StoredWeight) -> Tensor:
    """In float32, and with each tap at a distance from a thread's first that no size changes."""
    padded = F.pad(weight.to_matrix().float(), (0, 0, 0, -weight.shape[0] % 64))
    return padded.view(len(padded) // 64, 64, -1).transpose(1, 2).contiguous()
