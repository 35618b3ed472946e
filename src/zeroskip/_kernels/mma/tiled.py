"""Configurations and launcher of tiled.cu, the kernel for many positions on GPUs other than Hopper."""

import math
from dataclasses import dataclass
from functools import partial

from zeroskip._formats import StoredWeight
from zeroskip._kernels.channels_last import channels_last_staging, matrix_pitch
from zeroskip._kernels.cuda import Grid, KernelConfig, cuda_step, layer_bytes
from zeroskip._kernels.layout import alignment_of
from zeroskip._kernels.mma.weight import (
    STEP_BYTES,
    aligned_values,
    has_scales,
    scaling_constants,
    step_count,
    weight_fields,
)
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, aligned_staging, prepare_staged
from zeroskip._runtime.nvrtc import Variant

_MOST_STAGES = 4


@dataclass(frozen=True)
class Tiled(KernelConfig):
    rows: int
    width: int
    """Of a block's tile, in positions."""
    warp_width: int
    blocks: int = 1
    """Resident on one multiprocessor."""
    gathers: bool = False
    """Whether x is feature-major. Only for half precision."""
    sparse: bool = True

    constants = ("ROWS", "WIDTH", "WARP_WIDTH", "BLOCKS", "GATHERS", "SPARSE")

    @property
    def warps(self) -> int:
        return self.rows // 64 * self.width // self.warp_width

    @property
    def stage_bytes(self) -> int:
        return STEP_BYTES * (self.width + self.rows // (2 if self.sparse else 1))

    def stages(self, problem: Problem) -> int:
        return min(_MOST_STAGES, problem.target.shared_bytes_of(self.blocks) // self.stage_bytes)

    def staging(self, problem: Problem) -> Staging:
        by_layout = channels_last_staging(problem), aligned_staging(problem, allow_short_run=True)
        return Staging(by_layout[self.gathers].x, by_layout[self._writes_feature_major(problem)].y)

    def _writes_feature_major(self, problem: Problem) -> bool:
        """Positions leave in the order of x. Only tokens have the same order in both layouts."""
        if has_scales(problem) or not problem.x.shape[2:] == problem.unpooled_shape[2:] == (1, 1):
            return self.gathers
        return aligned_staging(problem, allow_short_run=True).y is None

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"STAGES": self.stages(problem), "STEP_BYTES": STEP_BYTES} | scaling_constants(problem)

    def variants(self, problem: Problem) -> list[Variant]:
        orders = (False,) if has_scales(problem) else (False, True)
        return [self.variant(problem, FEATURE_MAJOR_Y=order) for order in orders]

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        prepare = partial(self._prepare, weight, self._writes_feature_major(problem))
        return prepare_staged(problem, self.staging(problem), prepare)

    def _prepare(self, weight: StoredWeight, feature_major_y: bool, problem: Problem) -> Step:
        tiles = math.ceil(weight.shape[0] / self.rows), math.ceil(problem.y.positions / self.width)
        outputs = (problem.y, problem.output_dtype), (problem.residual, problem.residual_dtype)
        pitches = ((place and matrix_pitch(place, alignment_of(dtype))) or 0 for place, dtype in outputs)
        steps, layer = step_count(problem, weight), layer_bytes(problem, batch_first=self.gathers)
        fields = weight_fields(problem, weight, aligned_values(weight), steps, gathers=self.gathers)
        grid = Grid(math.prod(tiles), 32 * self.warps, self.stages(problem) * self.stage_bytes)
        variant = self.variant(problem, FEATURE_MAJOR_Y=feature_major_y)
        return cuda_step(variant, problem.device, grid, *fields, layer, *tiles, *pitches)
