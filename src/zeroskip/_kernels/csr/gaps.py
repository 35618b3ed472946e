"""Format and launcher of gaps.cu, the kernel for one token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import Grid, layer_bytes
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work

_MOST_WARPS = 16
# From this density on, few gaps are too long for 4 bits.
_SHORT_GAPS = 0.13


@dataclass(frozen=True)
class Gaps(UnstructuredConfig):
    bits: int
    steps: int
    resident: int
    """Blocks on one multiprocessor."""

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"GAP_BITS": self.bits, "STEPS": self.steps}

    def guess_microseconds(self, work: Work) -> float:
        """A launch, then streaming beside each warp's chain of loads. From timings on an H100.

        Memory gives 3.2e6 bytes a microsecond, a row adds 80 bytes, and a load waits 0.9 microseconds.
        """
        nonzeros = work.columns * work.density
        memory = work.rows * (nonzeros * (work.problem.dtype.itemsize + self.bits / 8) + 80) / 3.2e6
        turns = math.ceil(work.rows / (work.gpu.multiprocessors * self.resident * _MOST_WARPS))
        latency = 0.9 * turns * math.ceil(nonzeros * 1.05 / (256 * self.steps))
        return 2 + math.hypot(memory, latency)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        (rows, columns), x = weight.shape, problem.x
        room = problem.target.multiprocessors * self.resident
        # Equally many rows for each warp, which has a lane for each.
        all_warps = math.ceil(rows / min(32, math.ceil(rows / (room * _MOST_WARPS))))
        warps = max(4, min(_MOST_WARPS, math.ceil(all_warps / room)))
        is_in_runs = x.aligned and x.strides[1] == 1 and columns * problem.dtype.itemsize % 16 == 0
        grid = Grid(math.ceil(all_warps / warps), 32 * warps, 128 * _depth(columns))
        tensors = weight.derive(("gaps", self.bits), lambda: pack_gaps(weight, self.bits))
        return self.step(problem, grid, *tensors, layer_bytes(problem), rows, _depth(columns), is_in_runs)


def gaps_shapes(problem: Problem) -> list[Gaps]:
    """One for each variant."""
    steps = (2, 4) if problem.dtype == torch.float32 else (3, 6)
    return [Gaps(bits, each, 2) for bits in (4, 8) for each in steps]


def gaps_configs(work: Work) -> Iterator[Gaps]:
    if work.positions == 1 and 128 * _depth(work.columns) <= work.gpu.shared_bytes:
        bits = 4 if work.density >= _SHORT_GAPS else 8
        yield from (config for config in gaps_shapes(work.problem) if config.bits == bits)


def _depth(columns: int) -> int:
    """Columns in one bank."""
    return round_up(math.ceil(columns / 32), 8)


def pack_gaps(weight: BitmaskWeight, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`values`, `gaps`, `origins` and `starts` of gaps.cu. Zeros bridge the gaps that are too long."""
    rows, columns = weight.shape
    depth, device = _depth(columns), weight.device
    longest = min(2**bits - 1, depth - 1)  # An address may wrap only once.
    row, column = weight.bits().nonzero().unbind(1)
    gap = column.diff(prepend=column[:1]) * (row.diff(prepend=row[:1]) == 0)
    taken = 1 + (gap - 1).clamp(min=0) // longest
    source = torch.repeat_interleave(taken)
    to_go = (taken.cumsum(0) - 1)[source] - torch.arange(len(source), device=device)
    row, column = row[source], column[source] - to_go * longest
    values = weight.parts["values"][source].masked_fill_(to_go > 0, 0)

    lengths = torch.bincount(row, minlength=rows)
    octets = (lengths + 7) // 8
    starts = F.pad(octets.cumsum(0), (1, 0))
    rank = torch.arange(len(row), device=device) - (lengths.cumsum(0) - lengths)[row]
    # The first `extra` lanes have one step more than the others.
    steps, extra, octet = (octets // 32)[row], (octets % 32)[row], rank // 8
    lane = torch.maximum(octet // (steps + 1), ((octet - extra) // steps.clamp(min=1)) * (steps > 0))
    step = octet - lane * steps - torch.minimum(lane, extra)
    place = 8 * (starts[row] + 32 * step + lane) + rank % 8
    is_first = (step == 0) & (rank % 8 == 0)

    all_values = values.new_zeros(8 * int(starts[-1])).index_put_((place,), values)
    gaps = torch.zeros_like(all_values, dtype=torch.uint8)
    gaps[place] = (column.diff(prepend=column[:1]) * ~is_first).byte()
    origins = torch.zeros(rows, 32, dtype=torch.int16, device=device)
    first = column[is_first]
    origins[row[is_first], lane[is_first]] = (first % depth * 32 + first // depth).short()
    return all_values, gaps if bits == 8 else gaps[::2] | gaps[1::2] << 4, origins, starts.int()
