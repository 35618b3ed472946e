"""A convolution with no aligned runs, as unfold.cu followed by the pipelined product.

Only the input is expanded. The weight stays packed, and the product gathers its kept columns as ever.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, cuda_step, divisor_bytes, layer_bytes, type_constants, variant_for
from zeroskip._kernels.layout import Strided, alignment_of, row_pitch
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Epilogue, Problem, Step
from zeroskip._kernels.vector.groups import Load
from zeroskip._kernels.vector.pipelined import Pipelined
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_name("unfold.cu")

_BLOCK_COLUMNS, _BLOCK_POSITIONS, _THREADS = 32, 128, 128


def unfolded_input(problem: Problem) -> Strided:
    """Each output position as a token, with a feature for each column of the weight."""
    batch, _, height, width = problem.unpooled_shape
    positions, columns = batch * height * width, problem.x.shape[1] * math.prod(problem.filter)
    return Strided((positions, columns, 1, 1), (1, row_pitch(positions, alignment_of(problem.dtype)), 0, 0))


def unfold_variant(problem: Problem) -> Variant:
    if not problem.is_eight_bit:
        return variant_for(_SOURCE, problem.dtype, None)
    copy = Problem(problem.x, problem.x, torch.int8, problem.device)  # It moves fp8 just as well.
    return variant_for(_SOURCE, torch.float16, None, **type_constants(copy))


@dataclass(frozen=True)
class Unfolded:
    product: Pipelined

    @property
    def run(self) -> int:
        return self.product.run

    def guess_microseconds(self, load: Load) -> float:
        """A launch that writes the unfolded input, then the product."""
        return 1.2 + load.columns * load.positions / 1.6e6 + self.product.guess_microseconds(load)

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        tokens, y = unfolded_input(problem), problem.y.as_tokens()
        assert y is not None
        residual = problem.residual and problem.residual.as_tokens()
        product = replace(problem, x=tokens, y=y, residual=residual, filter=(1, 1), convolution=Convolution())
        multiply = self.product.prepare(product, weight)
        columns, pitch = tokens.shape[1], tokens.strides[1]
        strips = math.ceil(pitch / _BLOCK_POSITIONS)
        grid = Grid(strips * math.ceil(columns / _BLOCK_COLUMNS), _THREADS)
        fields = (layer_bytes(problem, batch_first=True), divisor_bytes(strips), columns, pitch)
        unfold = cuda_step(unfold_variant(problem), problem.device, grid, *fields)

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            unfolded = torch.empty(columns * pitch, dtype=problem.dtype, device=problem.device)
            unfold(x, NO_EPILOGUE, unfolded)
            multiply(unfolded, epilogue, y)

        return step
