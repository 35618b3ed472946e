"""A convolution with no aligned runs, as a pass that unfolds its input, followed by a product of rows.

Only the input is expanded. The weight stays packed, and the product gathers its kept columns as ever.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.cuda import Grid, cuda_step, divisor_bytes, layer_bytes, type_constants, variant_for
from zeroskip._kernels.epilogue.realign import Rows, prepare_realign
from zeroskip._kernels.layout import ALIGNMENT, Strided, alignment_of, round_up, row_pitch
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Epilogue, Problem, Step
from zeroskip._kernels.vector.gathered import Gathered
from zeroskip._kernels.vector.groups import Load
from zeroskip._kernels.vector.pipelined import Pipelined
from zeroskip._runtime.nvrtc import Variant

_SOURCE = Path(__file__).with_name("unfold.cu")

_BLOCK_COLUMNS, _BLOCK_POSITIONS, _THREADS = 32, 128, 128
_MOST_ELEMENTS = 2**27
_SECTOR = 16
"""Elements of half precision in 32 bytes."""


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
    product: Pipelined | Gathered
    by_lines: bool = False
    """Whether only the filter's columns are unfolded. Its rows are then whole, padded lines apart."""

    @property
    def run(self) -> int:
        return self.product.run

    def guess_microseconds(self, load: Load) -> float:
        """A launch that writes the unfolded input, then the product."""
        product = (_product_of_lines if self.by_lines else _product_of_tokens)(load.problem)
        return 1.6 + product.x.span / 1.4e6 + self.product.guess_microseconds(load._replace(problem=product))

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        product = (_product_of_lines if self.by_lines else _product_of_tokens)(problem)
        multiply = self.product.prepare(product, weight)
        unfold = (_unfold_lines if self.by_lines else _unfold_windows)(problem, product.x)
        size = product.x.shape[1] * product.x.strides[1]

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            unfolded = torch.empty(size, dtype=problem.dtype, device=problem.device)
            unfold(x, NO_EPILOGUE, unfolded)
            multiply(unfolded, epilogue, y)

        return step


def unfolded_configs(problem: Problem, products: list[Pipelined | Gathered]) -> list[Unfolded]:
    """None where x has runs of its own, or where the unfolded input would take too much memory."""
    batch, channels, height, width = problem.x.shape
    if batch % ALIGNMENT == 0 or height == width == 1 or problem.convolution.groups > 1:
        return []
    sizes = {False: unfolded_input(problem).span}
    if (
        problem.filter[0] > 1
        and not problem.is_eight_bit
        and all(isinstance(each, Pipelined) for each in products)
    ):
        sizes[True] = (
            channels * problem.filter[1] * height * round_up(batch * problem.unpooled_shape[3], _SECTOR)
        )
    ways = [by_lines for by_lines, size in sizes.items() if size <= _MOST_ELEMENTS]
    return [Unfolded(product, by_lines) for by_lines in ways for product in products]


@lru_cache(maxsize=8)  # Each configuration's guess asks.
def _product_of_tokens(problem: Problem) -> Problem:
    y, residual = problem.y.as_tokens(), problem.residual and problem.residual.as_tokens()
    assert y is not None
    x = unfolded_input(problem)
    return replace(problem, x=x, y=y, residual=residual, filter=(1, 1), convolution=Convolution())


@lru_cache(maxsize=8)
def _product_of_lines(problem: Problem) -> Problem:
    """A convolution down images that are one pixel wide, whose batch is a whole line of the output."""
    batch, filters, out_height, width = problem.y.shape
    _, channels, height, _ = problem.x.shape
    line, (taps, across) = batch * width, problem.filter
    pitch = round_up(line, _SECTOR)

    def in_lines(place: Strided) -> Strided:
        return Strided.of((line, filters, out_height, 1), (1, place.strides[1], line, 0), place.aligned)

    (stride, _), (padding, _), (dilation, _), _ = problem.convolution
    return replace(
        problem,
        x=Strided((pitch, channels * across, height, 1), (1, height * pitch, pitch, 0)),
        y=in_lines(problem.y),
        residual=problem.residual and in_lines(problem.residual),
        filter=(taps, 1),
        convolution=Convolution((stride, 1), (padding, 0), (dilation, 1)),
    )


def _shifted_lines(problem: Problem, unfolded: Strided) -> Rows | None:
    """At stride 1, a feature-major line only has to be moved along for each column of the filter."""
    x, (_, stride), (_, padding), (_, dilation), _ = problem.x, *problem.convolution
    batch, channels, height, width = x.shape
    x_pitch, pitch, across = x.stride_along((1, 2)), unfolded.shape[0], problem.filter[1]
    if stride != 1 or x.stride_along((3, 0)) != 1 or x_pitch is None:
        return None
    size = channels * height * pitch
    shifts = -padding * batch, dilation * batch
    return Rows(channels * height, batch * width, x_pitch, pitch, across * size, across, size, *shifts)


def _unfold_lines(problem: Problem, unfolded: Strided) -> Step:
    if rows := _shifted_lines(problem, unfolded):
        return prepare_realign(rows, problem.device)
    (_, stride), (_, padding), (_, dilation), _ = problem.convolution
    batch, filters, _, width = problem.y.shape
    along_lines = replace(
        problem,
        y=problem.y._replace(shape=(batch, filters, problem.x.shape[2], width)),
        filter=(1, problem.filter[1]),
        convolution=Convolution((1, stride), (0, padding), (1, dilation)),
    )
    return _unfold_windows(along_lines, unfolded, batch * width)


def _unfold_windows(problem: Problem, unfolded: Strided, line: int | None = None) -> Step:
    columns, pitch = unfolded.shape[1], unfolded.strides[1]
    strips, line_pitch = math.ceil(pitch / _BLOCK_POSITIONS), unfolded.strides[2] or pitch
    grid = Grid(strips * math.ceil(columns / _BLOCK_COLUMNS), _THREADS)
    fields = layer_bytes(problem, batch_first=True), divisor_bytes(strips, line_pitch), columns, pitch
    return cuda_step(unfold_variant(problem), problem.device, grid, *fields, line or pitch)
