"""Configurations and launcher of gathered.cu, the tensor-core kernel for convs with few outputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import Grid, cuda_step, divisor_bytes, layer_bytes
from zeroskip._kernels.layout import ALIGNMENT, even_share, round_up
from zeroskip._kernels.problem import Pair, Problem, Step
from zeroskip._kernels.staging import Staging, pool_staging
from zeroskip._kernels.tetris.octets import steps_of
from zeroskip._kernels.tetris.planes import PATCHES, Axis, Loads, Planes, has_runs, in_rows
from zeroskip._kernels.unstructured.work import UnstructuredConfig, held_configs

THREADS = 256
# Two blocks on a multiprocessor leave a thread 128 registers. Addresses take the others.
_FREE_REGISTERS = 100


class Schedule(NamedTuple):
    """How a thread goes through a stage."""

    steps: int
    held: int
    """Of the steps, in registers."""
    resident: bool
    """Whether the others lie in shared memory."""
    loaders: int
    """Threads that share out the channels of one cell."""
    batches: int
    cells: int
    """In a batch of loads."""

    @property
    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items() if name != "loaders"}


@dataclass(frozen=True)
class Gathered(UnstructuredConfig):
    patch: Pair
    """Its rows and columns of outputs."""
    row_tiles: int
    """Of 16 filters, in a warp."""
    row_warps: int
    column_warps: int
    cluster: int = 1
    stages: int = 1

    constants = ("ROW_TILES", "ROW_WARPS", "COLUMN_WARPS", "CLUSTER")

    @property
    def pixels(self) -> int:
        return self.patch[0] * self.patch[1]

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.pixels / self.column_warps)

    @property
    def splits(self) -> int:
        """Warps that share out the steps."""
        return THREADS // 32 // (self.row_warps * self.column_warps)

    @property
    def filters(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def share(self) -> int:
        """The items that a block writes."""
        return round_up(math.ceil(8 * self.row_warps * PATCHES * self.pixels / self.cluster), 8)

    def planes(self, problem: Problem) -> Planes:
        stride, _, dilation, _ = problem.convolution
        rows, columns = map(Axis.of, self.patch, problem.filter, stride, dilation)
        channels = math.ceil(problem.group_channels / self.cluster / self.stages)
        return Planes(rows, columns, round_up(channels, ALIGNMENT))

    def patch_counts(self, problem: Problem) -> tuple[int, int, int]:
        batch, _, height, width = problem.unpooled_shape
        return batch, math.ceil(height / self.patch[0]), math.ceil(width / self.patch[1])

    def block_counts(self, problem: Problem) -> tuple[int, int, int, int]:
        tiles = math.ceil(math.prod(self.patch_counts(problem)) / PATCHES)
        filter_blocks = math.ceil(problem.group_filters / self.filters)
        return self.cluster, filter_blocks, tiles, problem.convolution.groups

    def shared_bytes(self, planes: Planes) -> int:
        """`Totals` and the cells."""
        received = 2 * self.row_tiles * ((self.cluster - 1) * self.share or 8)
        padding = {2: 4, 4: 2}.get(self.patch[1], self.patch[1] % 8 | 1)
        pixel_pitch = PATCHES * (self.filters + 4) + 4 * padding
        words = received + (self.splits * pixel_pitch + 2 * PATCHES) * self.pixels + 2 * self.filters + 2
        return round_up(4 * words, 128) + 16 * planes.end

    def resident_bytes(self, steps: int) -> int:
        """Of so many steps for each warp."""
        return steps * self.splits * self.row_warps * (512 * self.row_tiles + 256)

    def schedule(self, problem: Problem, planes: Planes, part_steps: int) -> Schedule:
        """Shares out the registers between loads of x and steps. One batch of loads matters most."""
        loads, is_staged = Loads.of(problem), self.stages > 1
        sums, fragment = 4 * self.row_tiles * self.column_tiles, 4 * self.row_tiles + 2
        steps, cell = math.ceil(part_steps / self.splits), 8 if loads == (1, 1) else 4
        loaders = min(THREADS // planes.cells, planes.channels // loads.channels)
        own_cells = math.ceil(planes.channels / loaders)
        free = _FREE_REGISTERS - (sums + 12) * is_staged

        def held_beside(cells: int, free: int) -> int:
            return max(1, min(steps, (free - max(cells * cell, 0 if is_staged else sums)) // fragment))

        def cells_in(registers: int) -> int:
            return ALIGNMENT if loads.channels > 1 else even_share(own_cells, max(2, registers // cell))

        cells = cells_in(free - 2 * fragment)
        held, room = held_beside(cells, free), shared_room(problem) - self.shared_bytes(planes)
        resident = held < steps and not is_staged and self.resident_bytes(steps - held) <= room
        if held < steps and not resident:
            # Steps from L2 wait as long as a batch does, so more are held. Their address takes registers too.
            few = min(own_cells, 32 // cell)
            free -= 8 * (held_beside(few, free) < steps and not is_staged)
            held = held_beside(few, free)
            cells = cells_in(free - held * fragment)
        return Schedule(steps, held, resident, loaders, math.ceil(own_cells / cells), cells)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        loads = Loads.of(problem)
        return {
            "PATCH_HEIGHT": self.patch[0],
            "PATCH_WIDTH": self.patch[1],
            "STAGED": self.stages > 1,
            "WIDE": loads.channels > 1,
            "SAMPLES": loads.samples,
            "SAMPLES_RUN_FASTEST": problem.x.strides[0] == problem.y.strides[0] == 1,
            "FILTERS_RUN_FASTEST": problem.y.strides[1] == 1,
        }

    def staging(self, problem: Problem) -> Staging:
        return pool_staging(problem)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        held_configs(weight, problem).add(self)
        problem = in_rows(problem)
        planes, parts, groups = self.planes(problem), self.cluster * self.stages, problem.convolution.groups
        form = (planes, parts, groups, 16 * self.row_tiles)
        steps = weight.derive(("steps", *form), lambda: _steps(weight, *form))
        schedule = self.schedule(problem, planes, steps.shape[1])
        (batch, down, across), counts = self.patch_counts(problem), self.block_counts(problem)
        rows, columns, channels_run_fastest = planes.rows, planes.columns, problem.x.strides[1] == 1
        fields = (
            *(steps, layer_bytes(problem)),
            *(problem.group_filters, math.ceil(problem.group_filters / 16 / self.row_tiles)),
            *(self.stages, planes.channels, steps.shape[1], rows.unit, columns.unit),
            *(rows.output_cells * columns.cells, columns.output_cells),
            *(planes.cells, planes.pitch, planes.gap, planes.zeros_at, planes.end),
            *(schedule.loaders, channels_run_fastest),
            has_runs(problem.y, problem.group_filters, 2 * self.row_tiles),
            divisor_bytes(*counts[1:3], across, batch if problem.x.strides[0] == 1 else down * across),
            divisor_bytes(columns.cells, schedule.loaders if channels_run_fastest else planes.cells),
        )
        resident_bytes = self.resident_bytes(schedule.steps - schedule.held) * schedule.resident
        grid = Grid(math.prod(counts), THREADS, self.shared_bytes(planes) + resident_bytes, self.cluster)
        return cuda_step(self.variant(problem, **schedule.constants), problem.device, grid, *fields)


def shared_room(problem: Problem) -> int:
    """The bytes for a block. Where there are many, half is left for a block of the next kernel."""
    most = problem.target.shared_bytes
    return most // 2 - 1024 if most > 128 * 1024 else most


def _steps(weight: BitmaskWeight, planes: Planes, parts: int, groups: int, filters: int) -> torch.Tensor:
    rows, channels, height, width = weight.shape
    grouped = weight.to_matrix().view(groups, rows // groups, height * width, channels)
    padded = F.pad(grouped, (0, parts * planes.channels - channels, 0, 0, 0, -(rows // groups) % filters))
    tiles = padded.view(-1, filters, height * width, parts, planes.channels).permute(0, 3, 1, 2, 4)
    channel = torch.arange(planes.channels)
    row = torch.arange(height).view(-1, 1, 1) * planes.rows.tap_cells * planes.columns.cells
    column = torch.arange(width).view(-1, 1) * planes.columns.tap_cells
    cells = (row + column + channel * planes.pitch + channel // 8 * planes.gap).flatten()
    return steps_of(tiles.reshape(-1, filters, len(cells)), cells, planes.zeros_at)
