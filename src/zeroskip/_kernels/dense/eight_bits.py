"""The dense family's product of eight-bit operands."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._formats.patterns import from_matrix
from zeroskip._formats.quantized import values_matrix
from zeroskip._kernels.epilogue import prepare_epilogue
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Convolution, Epilogue, Problem, Step


@dataclass(frozen=True)
class Widened:
    """Widens both operands to floating point, which any device can multiply."""

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        twin = type(weight)(weight.shape, weight.pattern, weight.parts)
        shape = (problem.y.shape[1], problem.group_channels, *problem.filter)

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            filters = from_matrix(values_matrix(twin).float(), shape)
            with torch.autocast(problem.device.type, enabled=False):
                sums = F.conv2d(problem.x.view(x).float(), filters, None, *problem.convolution)
            place = Strided.of(sums.shape, sums.stride())
            rest = replace(problem, x=place, dtype=sums.dtype, filter=(1, 1), convolution=Convolution())
            prepare_epilogue(rest)(sums, epilogue, y)

        return step


def eight_bit_configs(problem: Problem, weight: StoredWeight) -> list[Widened]:
    return [Widened()]
