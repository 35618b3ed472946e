"""Configurations and launcher of warpgroup.cu, the wgmma.sp kernel for Hopper."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, get_args

from torch import Tensor

from zeroskip._formats import TwoFourWeight
from zeroskip._kernels.channels_last import channels_last_staging, matrix_pitch
from zeroskip._kernels.cuda import KernelConfig, divisor_bytes, layer_bytes
from zeroskip._kernels.layout import ALIGNMENT, Strided, round_up
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._kernels.staging import Staging, aligned_staging, prepare_staged
from zeroskip._kernels.two_four.weight import tile_rows, weight_fields
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import hopper_shared_bytes
from zeroskip._runtime.launch import Launch
from zeroskip._runtime.nvrtc import Variant
from zeroskip._runtime.tensor_map import NO_TENSOR, Extent, TensorMap, box_map, window_map

_MOST_STAGES = 16

Input = Literal["boxes", "sliding", "gathered"]


@dataclass(frozen=True)
class Warpgroup(KernelConfig):
    """warpgroup.cu explains the fields."""

    rows: int
    width: int
    """Of a tile's sums."""
    input: Input = "boxes"
    blocks: int = 1
    """Resident on one multiprocessor."""
    pair: int = 1
    """Blocks that share each load of the weights."""

    constants = ("TEAMS", "STACK", "WIDTH", "PAIR", "STAGES", "BLOCKS", "PANEL_WIDTH")

    @property
    def teams(self) -> int:
        return 1 if self.rows == 64 else 2

    @property
    def threads(self) -> int:
        has_producer_warpgroup = self.input == "gathered" or self.stack * self.width > 256
        return 128 * self.teams + (128 if has_producer_warpgroup else 32)

    @cached_property
    def stages(self) -> int:
        room = hopper_shared_bytes(self.blocks)
        return max(stages for stages in range(_MOST_STAGES + 1) if self._shared_bytes(stages) <= room)

    @property
    def _output_orders(self) -> tuple[bool, ...]:
        """The values that FEATURE_MAJOR_Y can take."""
        return (False, True) if self.width % 64 == 0 and self.input != "sliding" else (False,)

    @property
    def stack(self) -> int:
        return self.rows // self.teams // 64

    @property
    def panel_width(self) -> int:
        if self.input == "sliding":
            return self.width
        return {256: 128, 192: 64}.get(self.width, self.width)

    def _shared_bytes(self, stages: int) -> int:
        x_rows = (stages + 4) // 3 * (self.width + 8) if self.input == "sliding" else stages * self.width
        panel_rows = self.teams * round_up(self.panel_width, 16)
        return 128 * (x_rows + panel_rows) + stages * (72 * self.rows + 16) + 8 * self.teams

    def tile_positions(self, problem: Problem) -> int:
        """A sliding input spends one sum on each end of a line, and keeps the last one spare."""
        if self.input != "sliding":
            return self.width
        line = problem.x.shape[3]
        whole_lines = (self.width + 1) // (line + 1) * line
        return min(self.width - 1, max(whole_lines, self.width * line // (line + 1)))

    def units(self, problem: Problem, weight: TwoFourWeight) -> tuple[int, int]:
        """The tiles, or pairs of tiles, along the rows and along the positions."""
        rows, positions = tile_rows(problem, weight, self.rows), self.tile_positions(problem) * self.pair
        return math.ceil(weight.shape[0] / rows), math.ceil(problem.y.positions / positions)

    def staging(self, problem: Problem, weight: TwoFourWeight) -> Staging:
        by_layout = channels_last_staging(problem), aligned_staging(problem, allow_short_run=True)
        x = by_layout[self.input == "gathered"].x
        return Staging(x, by_layout[self._writes_feature_major(problem, weight)].y)

    def _writes_feature_major(self, problem: Problem, weight: TwoFourWeight) -> bool:
        """Positions leave in the order of x. Only tokens have the same order in both layouts."""
        gathers = self.input == "gathered"
        if not problem.x.shape[2:] == problem.unpooled_shape[2:] == (1, 1):
            return gathers
        if tile_rows(problem, weight, self.rows) < self.rows:
            return True
        return True in self._output_orders and aligned_staging(problem, allow_short_run=True).y is None

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"INPUT": get_args(Input).index(self.input)}

    def variants(self, problem: Problem) -> list[Variant]:
        return [self.variant(problem, FEATURE_MAJOR_Y=order) for order in self._output_orders]

    def prepare(self, problem: Problem, weight: TwoFourWeight) -> Step:
        prepare = partial(self._prepare, weight, self._writes_feature_major(problem, weight))
        return prepare_staged(problem, self.staging(problem, weight), prepare)

    def _prepare(self, weight: TwoFourWeight, feature_major_y: bool, problem: Problem) -> Step:
        fields = weight_fields(problem, weight, gathers=self.input == "gathered")
        rows, units = tile_rows(problem, weight, self.rows), math.prod(self.units(problem, weight))
        launch = Launch(
            self.variant(problem, FEATURE_MAJOR_Y=feature_major_y),
            problem.device,
            blocks=self.pair * min(units, self.blocks * problem.target.multiprocessors // self.pair),
            threads=self.threads,
            tensor_maps=5,
            pointers=5,
            fixed=lay_out(*fields, layer_bytes(problem), *self._tiling(problem, weight)),
            shared_bytes=self._shared_bytes(self.stages),
        )
        values_map, codes_map = self._weight_maps(weight.parts["values"], weight.parts["codes"])
        x_map = self._x_map(problem)
        y_map, residual_map = (
            self._output_map(problem, place, rows, feature_major_y)
            for place in (problem.y, problem.residual or problem.y)
        )

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> object:
            scale, bias, residual, _ = epilogue
            x_address, residual_address = x.data_ptr(), 0 if residual is None else residual.data_ptr()
            launch(
                values_map,
                codes_map,
                x_map(x_address),
                residual_map(residual_address) if residual_address else NO_TENSOR,
                y_map(y.data_ptr()),
                x_address,
                0 if scale is None else scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                residual_address,
                0,
            )
            return fields  # Naming them here keeps their tensors alive as long as the step.

        return step

    def _tiling(self, problem: Problem, weight: TwoFourWeight) -> tuple[int | bytes, ...]:
        """The end of `Arguments` in warpgroup_plan.cuh."""
        row_units, position_units = self.units(problem, weight)
        band = math.ceil(row_units / math.ceil(weight.nbytes / (0.4 * problem.target.l2_bytes)))
        tile = (tile_rows(problem, weight, self.rows), self.tile_positions(problem))
        divisors = divisor_bytes(band * position_units, band, row_units % band or 1, problem.x.shape[3] + 1)
        return *tile, _x_is_matrix(problem), row_units * position_units, row_units // band, divisors

    def _weight_maps(self, values: Tensor, codes: Tensor) -> tuple[bytes, bytes]:
        (rows, pitch), (steps, code_rows, _) = values.shape, codes.shape
        values_map = box_map(values.device, Extent((pitch, rows), (pitch,)), (32, self.rows), swizzle=64)
        codes_extent = Extent((code_rows, steps), (code_rows,), 8)
        codes_map = box_map(codes.device, codes_extent, (self.rows, 1), swizzle=0)
        return values_map(values.data_ptr()), codes_map(codes.data_ptr())

    def _x_map(self, problem: Problem) -> TensorMap:
        x = problem.x
        if self.input == "gathered":
            return lambda address: NO_TENSOR
        if _x_is_matrix(problem):
            return box_map(problem.device, _matrix_extent(x), (64, self.width), swizzle=128)
        stride, padding, dilation, _ = problem.convolution
        last = [padding[axis] - (problem.filter[axis] - 1) * dilation[axis] for axis in (1, 0)]
        strides = [x.strides[axis] or round_up(x.span, ALIGNMENT) for axis in (3, 2, 0)]
        slides = self.input == "sliding"
        return window_map(
            problem.device,
            Extent([x.shape[axis] for axis in (1, 3, 2, 0)], strides),
            first=(-padding[1], -padding[0]),
            last=(0, last[1]) if slides else last,
            steps=stride[::-1],
            pixels=self.width + 2 if slides else self.width,
            row_bytes=128,
        )

    def _output_map(self, problem: Problem, place: Strided, rows: int, feature_major: bool) -> TensorMap:
        if feature_major:
            pitch = place.strides[1] or round_up(place.positions, ALIGNMENT)
            extent = Extent((place.positions, place.shape[1]), (pitch,))
            return box_map(problem.device, extent, (64, min(rows, 64)), swizzle=128)
        positions = self.tile_positions(problem) if self.input == "sliding" else self.panel_width
        return box_map(problem.device, _matrix_extent(place), (64, positions), swizzle=128)


def _x_is_matrix(problem: Problem) -> bool:
    return problem.is_pointwise and matrix_pitch(problem.x) is not None


def _matrix_extent(place: Strided) -> Extent:
    pitch = matrix_pitch(place)
    assert pitch is not None
    return Extent((place.shape[1], place.positions), (pitch,))
