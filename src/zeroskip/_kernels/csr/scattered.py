"""Configurations and launcher of scattered.cu, which runs a few tokens on its own form of the weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.csr.pieces import CHUNK, LONGEST_GAP, PIECE_VALUES, PLACES, pack_pieces
from zeroskip._kernels.cuda import HALF_DTYPES, Grid, divisor_bytes, layer_bytes
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.ranking import overlapped
from zeroskip._kernels.staging import Staging, buffer
from zeroskip._kernels.streaming import streaming_bytes
from zeroskip._kernels.unstructured.bitmask import TILE_ROWS
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work

_MOST_LOADS = 3
_MOST_COLUMNS = 2**18


@dataclass(frozen=True)
class Scattered(UnstructuredConfig):
    tokens: int
    """In a block."""
    warps: int
    loads: int
    """Pieces of a part that a lane asks for ahead of time."""
    paired: bool = False
    """Whether two blocks share their rows, and each has half of the columns."""

    constants = ("TOKENS", "WARPS", "LOADS")

    def staging(self, problem: Problem) -> Staging:
        x = problem.x
        return Staging(x=None if x.is_in_runs(1, 8) else buffer(x.shape, "standard"))

    def guess_microseconds(self, work: Work) -> float:
        """A launch, each block's x, and its units beside streaming the weight. From timings on an H200.

        Divisors are elements of x, or bytes, a microsecond. `unit` is a block's microseconds for one.
        """
        token_blocks, row_blocks, tiles = self._grid(work.problem)
        in_turn = math.ceil(token_blocks * row_blocks * self._sharers / work.gpu.multiprocessors)
        units = max(self.warps / 2, tiles * math.ceil(work.columns / CHUNK) / self._sharers)
        unit = 0.006 + 0.049 * self.loads + 0.0018 * self.tokens
        memory = work.rows * work.columns * _stored_share(work.density) * 16 / PIECE_VALUES / 4e6
        inputs = min(self.tokens, work.positions) * work.columns / self._sharers / 4.3e4
        return 1 + in_turn * (2 + 0.5 * self.paired + inputs) + overlapped(in_turn * units * unit, memory)

    @property
    def _sharers(self) -> int:
        return 1 + self.paired

    def _shared_bytes(self, problem: Problem, tiles: int) -> int:
        listed = tiles * math.ceil(problem.x.shape[1] / CHUNK) // (self.warps * self._sharers) + 2
        sums = (self.warps + self.paired) * 4 * TILE_ROWS * tiles * self.tokens
        return self.warps * (2 * PLACES + 8 * listed) + sums + 8

    def _grid(self, problem: Problem) -> tuple[int, int, int]:
        """Blocks or pairs along the tokens and along the rows, and the most tiles of rows in one."""
        token_blocks = math.ceil(problem.x.shape[0] / self.tokens)
        tiles = math.ceil(problem.y.shape[1] / TILE_ROWS)
        row_blocks = room = max(1, problem.target.multiprocessors // (self._sharers * token_blocks))
        while self._shared_bytes(problem, math.ceil(tiles / row_blocks)) > problem.target.shared_bytes:
            row_blocks += room
        return token_blocks, min(tiles, row_blocks), math.ceil(tiles / row_blocks)

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        token_blocks, row_blocks, tiles = self._grid(problem)
        blocks = token_blocks * row_blocks * self._sharers
        grid = Grid(blocks, 32 * self.warps, self._shared_bytes(problem, tiles), self._sharers)
        tensors = weight.derive("pieces", lambda: pack_pieces(weight))
        streaming = streaming_bytes(weight, problem.target, weight.nbytes)
        each, spare = divmod(math.ceil(weight.shape[0] / TILE_ROWS), row_blocks)
        sizes = *weight.shape, self.paired, spare, divisor_bytes(row_blocks, each, each + 1)
        return self.step(problem, grid, *tensors, layer_bytes(problem), streaming, *sizes)


def scattered_configs(work: Work) -> Iterator[Scattered]:
    problem = work.problem
    if work.in_place or problem.dtype not in HALF_DTYPES or work.gpu.capability < (8, 0):
        return
    entries = PLACES * _stored_share(work.density)
    # Nearly every part should fit, since a further load is not asked for ahead of time.
    loads = math.ceil((entries + 1.5 * math.sqrt(entries)) / (32 * PIECE_VALUES))
    if loads <= _MOST_LOADS and work.columns % 8 == 0 and work.columns <= _MOST_COLUMNS:
        for tokens, warps in ((8, 16), (16, 16), (32, 8)):
            yield from (Scattered(tokens, warps, loads, paired) for paired in {False, work.gpu.is_hopper})


def _stored_share(density: float) -> float:
    """Of the weights, with the zeros that bridge long gaps."""
    return density / (1 - (1 - density) ** LONGEST_GAP)
