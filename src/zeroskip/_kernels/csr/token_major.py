"""Format and launcher of token_major.cu, for very sparse weights and many tokens in the standard layout."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import HALF_DTYPES, Grid, layer_bytes
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.unstructured.lists import encoded
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work

_TOKENS, _CELL_BYTES, _SET_ROWS = 8, 16, 64
_THREADS = 512
_MOST_ROWS = _THREADS * _SET_ROWS


@dataclass(frozen=True)
class TokenMajor(UnstructuredConfig):
    def guess_microseconds(self, work: Work) -> float:
        """A launch, then each block loads x and walks every row. From timings on an H100.

        Divisors are columns and nonzeros a microsecond. The longest of 64 rows is 2.4 deviations over.
        """
        in_turn = math.ceil(work.positions / _TOKENS / work.gpu.multiprocessors)
        mean = work.columns * work.density
        longest = mean + 2.4 * math.sqrt(mean) + 1
        return 4 + in_turn * (work.columns / 2500 + work.rows * (longest + 4) / 10000)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        grid = Grid(math.ceil(problem.x.shape[0] / _TOKENS), _THREADS, _CELL_BYTES * weight.shape[1])
        tensors = weight.derive("token major", lambda: _steps_and_starts(weight))
        return self.step(problem, grid, *tensors, layer_bytes(problem), weight.shape[0])


def suits_token_major(problem: Problem) -> bool:
    return (
        problem.dtype in HALF_DTYPES
        and _CELL_BYTES * problem.x.shape[1] <= problem.target.shared_bytes
        and problem.y.shape[1] <= _MOST_ROWS
        and _is_in_runs(problem.x, 8)
        and all(_is_in_runs(place, 2) for place in problem.outputs)
    )


def _is_in_runs(place: Strided, run: int) -> bool:
    return place.is_in_runs(1, run) and place.shape[1] % run == 0


def _steps_and_starts(weight: BitmaskWeight) -> tuple[Tensor, Tensor]:
    """Each 64 rows are padded to their longest. A step is [64 rows, 2 nonzeros]."""
    row, column = weight.bits().nonzero().unbind(1)
    lengths = torch.bincount(row, minlength=weight.shape[0] + -weight.shape[0] % _SET_ROWS)
    rank = torch.arange(len(row), device=row.device) - (lengths.cumsum(0) - lengths)[row]
    starts = F.pad(((lengths.view(-1, _SET_ROWS).amax(1) + 1) // 2).cumsum(0), (1, 0))
    steps = row.new_zeros(int(starts[-1]), _SET_ROWS, 2, dtype=torch.int32)
    nonzeros = encoded(column ^ column // 8 % 8, weight.parts["values"], _CELL_BYTES)
    steps[starts[row // _SET_ROWS] + rank // 2, row % _SET_ROWS, rank % 2] = nonzeros[:, 0]
    return steps, starts.int()
