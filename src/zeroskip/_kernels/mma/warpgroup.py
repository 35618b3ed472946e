"""Configurations and launcher of warpgroup.cu, the wgmma kernel for Hopper."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from zeroskip._formats import StoredWeight, TwoFourWeight
from zeroskip._kernels.channels_last import channels_last_staging, matrix_pitch
from zeroskip._kernels.cuda import KernelConfig, divisor_bytes, layer_bytes
from zeroskip._kernels.layout import ALIGNMENT, Strided, alignment_of, round_up
from zeroskip._kernels.mma.weight import (
    STEP_BYTES,
    WORD_COLUMNS,
    aligned_values,
    code_pitch,
    has_sample_scales,
    has_scales,
    in_whole_words,
    scaling_constants,
    step_count,
    tile_rows,
    weight_bytes_in_step,
    weight_fields,
)
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._kernels.staging import Staging, aligned_staging, prepare_staged
from zeroskip._kernels.streaming import NOT_STREAMING, streaming_bytes
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import hopper_shared_bytes
from zeroskip._runtime.launch import Launch
from zeroskip._runtime.nvrtc import Variant
from zeroskip._runtime.tensor_map import NO_TENSOR, Extent, TensorMap, box_map, window_map

_MOST_STAGES = 16
_ANYWHERE = 2**31 - 1
_WIDEST_STREAMING = 32

Input = Literal["boxes", "sliding", "gathered"]


class Memory(NamedTuple):
    """How a block shares out its memory. warpgroup_plan.cuh lays it out."""

    stages: int
    panel_width: int
    slots: int
    nbytes: int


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
    sparse: bool = True
    step_bytes: int = STEP_BYTES
    alternates: bool = False
    """Whether two teams take every other tile. Only for a weight in eight bits."""
    splits: int = 1
    """Blocks that share out the steps of a tile. Not with a sliding input or a pair."""

    constants = ("TEAMS", "STACK", "WIDTH", "PAIR", "BLOCKS", "SPARSE", "STEP_BYTES", "ALTERNATES", "SPLITS")

    @property
    def teams(self) -> int:
        return 1 if self.rows == 64 and not self.alternates else 2

    @property
    def threads(self) -> int:
        has_producer_warpgroup = self.input == "gathered" or self.stack * self.width > 256
        return 128 * self.teams + (128 if has_producer_warpgroup else 64)

    @property
    def stack(self) -> int:
        return self.rows // (1 if self.alternates else self.teams) // 64

    def steps(self, problem: Problem, weight: StoredWeight) -> int:
        return step_count(problem, weight) if self.input == "gathered" else self._steps_by_tap(problem)

    def _steps_by_tap(self, problem: Problem) -> int:
        chunks = math.ceil(problem.group_channels * problem.dtype.itemsize / self.step_bytes)
        return math.prod(problem.filter) * chunks

    def memory(self, problem: Problem) -> Memory:
        """In eight bits the output gets the slots that the product spares. A short one needs few stages."""
        is_whole = self.input == "sliding" or self.width % 64 != 0
        if not has_scales(problem):
            return self._memory(
                problem, self.width if is_whole else {256: 128, 192: 64}.get(self.width, self.width), 1
            )
        is_wide = self.width % 128 == 0 and _slot_element_bytes(problem) == 1 and self.teams * self.blocks < 4
        width = self.width if is_whole else 128 if is_wide else 64
        plans = [self._memory(problem, width, slots) for slots in (3, 2, 1)[problem.residual is None :]]
        needed = min(plans[-1].stages, 6 if self.input == "sliding" else 4, self._steps_by_tap(problem) + 1)
        return next(plan for plan in plans if plan.stages >= needed)

    def _memory(self, problem: Problem, panel_width: int, slots: int) -> Memory:
        slot = 64 * round_up(panel_width, 16) * _slot_element_bytes(problem) + 8
        output = self.teams * (slots * slot + 4 * self.width * has_sample_scales(problem)) + 24
        output += 4 * (self.splits - 1) * self.rows * self.width * (self.width <= _WIDEST_STREAMING)
        weights = self.rows * weight_bytes_in_step(problem, self.sparse, self.step_bytes) + 16

        def nbytes(stages: int) -> int:
            x_rows = (stages + 4) // 3 * (self.width + 8) if self.input == "sliding" else stages * self.width
            return output + self.step_bytes * x_rows + stages * weights

        room = hopper_shared_bytes(self.blocks)
        stages = next((count for count in range(_MOST_STAGES, 0, -1) if nbytes(count) <= room), 0)
        return Memory(stages, panel_width, slots, nbytes(stages))

    def _output_orders(self, problem: Problem) -> tuple[bool, ...]:
        """The values that FEATURE_MAJOR_Y can take."""
        has_both = self.width % 64 == 0 and self.input != "sliding" and not has_scales(problem)
        return (False, True) if has_both else (False,)

    def tile_positions(self, problem: Problem) -> int:
        """A sliding input spends one sum on each end of a line, and keeps the last one spare."""
        if self.input != "sliding":
            return self.width
        line = problem.x.shape[3]
        whole_lines = (self.width + 1) // (line + 1) * line
        return min(self.width - 1, max(whole_lines, self.width * line // (line + 1)))

    def units(self, problem: Problem, weight: StoredWeight) -> tuple[int, int]:
        """The tiles, or pairs of tiles, along the rows and along the positions."""
        rows, positions = tile_rows(problem, weight, self.rows), self.tile_positions(problem) * self.pair
        return math.ceil(weight.shape[0] / rows), math.ceil(problem.y.positions / positions)

    def staging(self, problem: Problem, weight: StoredWeight) -> Staging:
        if has_scales(problem):
            return channels_last_staging(problem)
        by_layout = channels_last_staging(problem), aligned_staging(problem, allow_short_run=True)
        x = by_layout[self.input == "gathered"].x
        return Staging(x, by_layout[self._writes_feature_major(problem, weight)].y)

    def _writes_feature_major(self, problem: Problem, weight: StoredWeight) -> bool:
        """Positions leave in the order of x. Only tokens have the same order in both layouts."""
        gathers = self.input == "gathered"
        if not problem.x.shape[2:] == problem.unpooled_shape[2:] == (1, 1):
            return gathers
        if tile_rows(problem, weight, self.rows) < self.rows:
            return True
        return (
            True in self._output_orders(problem) and aligned_staging(problem, allow_short_run=True).y is None
        )

    def pads_taps(self, problem: Problem, weight: StoredWeight) -> bool:
        """Whether it needs a second copy of the weight."""
        has_taps = self.sparse and self.input != "gathered" and problem.filter != (1, 1)
        return has_taps and weight.shape[1] % WORD_COLUMNS != 0

    def other_constants(self, problem: Problem) -> dict[str, int]:
        stages, panel_width, slots, _ = self.memory(problem)
        own = {"INPUT": get_args(Input).index(self.input), "STAGES": stages, "PANEL_WIDTH": panel_width}
        has_residual = has_scales(problem) and problem.residual is not None  # Half precision asks as it runs.
        return own | {"SLOTS": slots, "HAS_RESIDUAL": has_residual} | scaling_constants(problem)

    def variants(self, problem: Problem) -> list[Variant]:
        return [self.variant(problem, FEATURE_MAJOR_Y=order) for order in self._output_orders(problem)]

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        if self.pads_taps(problem, weight):
            assert isinstance(weight, TwoFourWeight)
            weight = weight.derive("whole words", partial(in_whole_words, weight))
        prepare = partial(self._prepare, weight, self._writes_feature_major(problem, weight))
        return prepare_staged(problem, self.staging(problem, weight), prepare)

    def _prepare(self, weight: StoredWeight, feature_major_y: bool, problem: Problem) -> Step:
        is_scaled, gathers = has_scales(problem), self.input == "gathered"
        values = aligned_values(weight, 16 if is_scaled else 1)
        fields = weight_fields(problem, weight, values, self.steps(problem, weight), gathers=gathers)
        launch = Launch(
            self.variant(problem, FEATURE_MAJOR_Y=feature_major_y),
            problem.device,
            blocks=self._block_count(problem, weight),
            threads=self.threads,
            tensor_maps=5,
            pointers=9 if is_scaled else 5,
            fixed=lay_out(*fields, layer_bytes(problem), *self._tiling(problem, weight)),
            shared_bytes=self.memory(problem).nbytes,
        )
        weight_maps = self._values_map(problem, values), self._codes_map(problem, weight)
        x_map, rows, result = (
            self._x_map(problem),
            tile_rows(problem, weight, self.rows),
            (problem.y, problem.output_dtype),
        )
        y_map, residual_map = (
            self._output_map(problem, *each, rows, feature_major_y)
            for each in (result, (problem.residual, problem.residual_dtype) if problem.residual else result)
        )

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> object:
            scale, bias, residual, scales = epilogue
            x_address, residual_address = x.data_ptr(), 0 if residual is None else residual.data_ptr()
            launch(
                *weight_maps,
                x_map(x_address),
                residual_map(residual_address) if residual_address else NO_TENSOR,
                y_map(y.data_ptr()),
                x_address,
                0 if scale is None else scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                residual_address,
                0,
                *([0 if each is None else each.data_ptr() for each in scales] if is_scaled else ()),
            )
            return fields  # Naming them here keeps their tensors alive as long as the step.

        return step

    def _block_count(self, problem: Problem, weight: StoredWeight) -> int:
        if self.splits > 1:
            return self.splits * math.prod(self.units(problem, weight))
        room = self.blocks * problem.target.multiprocessors // self.pair
        return self.pair * min(math.prod(self.units(problem, weight)), room)

    def _band(self, problem: Problem, weight: StoredWeight) -> int:
        row_units, _ = self.units(problem, weight)
        return math.ceil(row_units / math.ceil(weight.nbytes / (0.4 * problem.target.l2_bytes)))

    def keeps_weights(self, problem: Problem, weight: StoredWeight) -> bool:
        """Whether a block loads them once. Reading a small weight for each tile jams its lines in L2."""
        (row_units, position_units), blocks = self.units(problem, weight), self._block_count(problem, weight)
        keeps_rows = self._band(problem, weight) == row_units and blocks % row_units == 0
        fits = has_scales(problem) and self.steps(problem, weight) <= self.memory(problem).stages
        return fits and keeps_rows and self.pair == 1 and blocks < row_units * position_units

    def _tiling(self, problem: Problem, weight: StoredWeight) -> tuple[int | bytes, ...]:
        """The end of `Arguments` in warpgroup_plan.cuh."""
        (row_units, position_units), band = self.units(problem, weight), self._band(problem, weight)
        tile = (tile_rows(problem, weight, self.rows), self.tile_positions(problem))
        loads = (_x_is_matrix(problem), self._x_rows(problem), self.keeps_weights(problem, weight))
        divisors = divisor_bytes(band * position_units, band, row_units % band or 1, problem.x.shape[3] + 1)
        streaming = self._streaming(problem, weight) if position_units == 1 else NOT_STREAMING
        places = (*tile, *self._last_tile(problem, weight), weight.shape[1])
        return *places, *loads, row_units * position_units, row_units // band, divisors, streaming

    def _last_tile(self, problem: Problem, weight: StoredWeight) -> tuple[int, int]:
        """Its row and its position. A sliding tile starts on a line, and gathered rows belong to a table."""
        row = round_up(max(0, weight.shape[0] - self.rows), 16)
        start = round_up(max(0, problem.y.positions - self.width), ALIGNMENT)
        moves_rows = self.input != "gathered" and problem.convolution.groups == 1
        return row if moves_rows else _ANYWHERE, start if self.input == "boxes" else _ANYWHERE

    def _streaming(self, problem: Problem, weight: StoredWeight) -> bytes:
        resident = min(self._block_count(problem, weight), self.blocks * problem.target.multiprocessors)
        step_bytes = self.rows * weight_bytes_in_step(problem, self.sparse, self.step_bytes)
        return streaming_bytes(weight, problem.target, resident * step_bytes)

    def _values_map(self, problem: Problem, values: Tensor) -> bytes:
        (rows, pitch), columns = values.shape, self.step_bytes // problem.dtype.itemsize
        row_bytes = columns * values.itemsize // (2 if self.sparse else 1)
        if values.itemsize == 1:  # Of each 16 rows, the even ones come first.
            extent = Extent((pitch, 8, 2, rows // 16), (2 * pitch, pitch, 16 * pitch), 1)
            box = [row_bytes, 8, 2, self.rows // 16]
        else:
            extent, box = Extent((pitch, rows), (pitch,)), [row_bytes // 2, self.rows]
        return box_map(values.device, extent, box, swizzle=row_bytes)(values.data_ptr())

    def _codes_map(self, problem: Problem, weight: StoredWeight) -> bytes:
        if not self.sparse:
            return NO_TENSOR
        codes = weight.parts["codes"]
        words, rows, _ = codes.shape
        box = (self.rows, self.step_bytes // problem.dtype.itemsize // 64)
        extent = Extent((rows, words), (code_pitch(weight),), 8)
        return box_map(codes.device, extent, box, swizzle=0)(codes.data_ptr())

    def _x_rows(self, problem: Problem) -> int:
        """Of one load. Few tokens take fewer, since TMA fills a row with zeros slower than it loads one."""
        if self.input == "sliding":
            return self.width + 2
        return min(self.width, problem.y.positions) if _x_is_matrix(problem) else self.width

    def _x_map(self, problem: Problem) -> TensorMap:
        x, size, row_bytes = problem.x, problem.dtype.itemsize, min(self.step_bytes, 128)
        if self.input == "gathered":
            return lambda address: NO_TENSOR
        if _x_is_matrix(problem):
            box = (row_bytes // size, self._x_rows(problem))
            return box_map(problem.device, _matrix_extent(x, problem.dtype), box, swizzle=row_bytes)
        stride, padding, dilation, _ = problem.convolution
        last = [padding[axis] - (problem.filter[axis] - 1) * dilation[axis] for axis in (1, 0)]
        strides = [x.strides[axis] or round_up(x.span, 16 // size) for axis in (3, 2, 0)]
        slides = self.input == "sliding"
        return window_map(
            problem.device,
            Extent([x.shape[axis] for axis in (1, 3, 2, 0)], strides, size),
            first=(-padding[1], -padding[0]),
            last=(0, last[1]) if slides else last,
            steps=stride[::-1],
            pixels=self._x_rows(problem),
            row_bytes=row_bytes,
        )

    def _output_map(
        self, problem: Problem, place: Strided, dtype: torch.dtype, rows: int, feature_major: bool
    ) -> TensorMap:
        if feature_major:
            pitch = place.strides[1] or round_up(place.positions, ALIGNMENT)
            extent = Extent((place.positions, place.shape[1]), (pitch,))
            return box_map(problem.device, extent, (64, min(rows, 64)), swizzle=128)
        positions = (
            self.tile_positions(problem) if self.input == "sliding" else self.memory(problem).panel_width
        )
        row_bytes = min(128, 64 * dtype.itemsize)
        box = (row_bytes // dtype.itemsize, positions)
        return box_map(problem.device, _matrix_extent(place, dtype), box, swizzle=row_bytes)


def _slot_element_bytes(problem: Problem) -> int:
    """A residual of y's size shares its place."""
    return sum(
        {
            problem.output_dtype.itemsize,
            (problem.residual_dtype if problem.residual else problem.output_dtype).itemsize,
        }
    )


def _x_is_matrix(problem: Problem) -> bool:
    return problem.is_pointwise and matrix_pitch(problem.x, alignment_of(problem.dtype)) is not None


def _matrix_extent(place: Strided, dtype: torch.dtype) -> Extent:
    pitch = matrix_pitch(place, alignment_of(dtype))
    assert pitch is not None
    return Extent((place.shape[1], place.positions), (pitch,), dtype.itemsize)
