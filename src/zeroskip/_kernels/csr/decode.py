"""Configurations and launcher of decode.cu, the kernel for a few tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import HALF_DTYPES, Grid, layer_bytes
from zeroskip._kernels.layout import round_up
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.ranking import overlapped
from zeroskip._kernels.staging import Staging, buffer
from zeroskip._kernels.unstructured.bitmask import SEGMENT, TILE_ROWS, bitmask_fields, longest_run
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work

_SUM_PITCH = 20
_MOST_BULK_COLUMNS = 2**15
_MOST_TILES = 16
"""In a block, which keeps their sums in shared memory."""


@dataclass(frozen=True)
class Decode(UnstructuredConfig):
    tokens: int
    """In a block. From 8 they go to the tensor cores."""
    words: int
    stages: int
    warps: int
    """At most: a weight whose values do not fit gets fewer."""
    resident: int
    """Blocks on one multiprocessor."""
    bulk: bool = False
    """Whether Hopper's TMA loads the weight."""

    constants = ("TOKENS", "WORDS", "STAGES", "BULK")

    def staging(self, problem: Problem) -> Staging:
        x, run = problem.x, 16 // problem.dtype.itemsize
        is_in_runs = x.is_in_runs(1, run)
        needs_copy = _has_whole_words(problem) and not is_in_runs
        return Staging(x=buffer(x.shape, "standard") if needs_copy else None)

    def other_constants(self, problem: Problem) -> dict[str, int]:
        return {"TENSOR_CORES": self.tokens >= 8, "ALIGNED": _has_whole_words(problem)}

    def guess_microseconds(self, work: Work) -> float:
        """A launch and x's load, then decoding beside streaming the weight. From timings on an H100.

        Divisors are bytes, or elements of x, a microsecond; 0.14 is a weight's bytes of mask and starts.
        `unit` is a warp's microseconds for a chunk, and under 10 warps leave a multiprocessor waiting.
        """
        problem = work.problem
        token_blocks, row_blocks, tiles = self._grid(problem)
        chunks = math.ceil(work.columns / (SEGMENT * self.words * self.warps))
        warps = math.ceil(work.columns / (SEGMENT * self.words * chunks))
        in_turn = math.ceil(token_blocks * row_blocks / work.gpu.multiprocessors)
        feed = 0.02 if self.bulk else 0.04 if self.tokens < 8 else 0.06 * self.words
        unit = feed + self.words * (0.035 + 0.11 * work.density)
        busy = in_turn * tiles * chunks * max(warps, 10 / min(in_turn, self.resident)) * unit
        memory = work.rows * work.columns * (work.density * problem.dtype.itemsize + 0.14) / 2.9e6
        inputs = in_turn * min(self.tokens, work.positions) * work.columns / 3e4
        return 2.5 + inputs + overlapped(busy, memory)

    def _grid(self, problem: Problem) -> tuple[int, int, int]:
        """Blocks along the tokens and along the rows, and the most tiles of rows in one."""
        token_blocks = math.ceil(problem.x.shape[0] / self.tokens)
        tiles = math.ceil(problem.y.shape[1] / TILE_ROWS)
        room = max(1, problem.target.multiprocessors * self.resident // token_blocks)
        each = min(_MOST_TILES, math.ceil(tiles / room))
        return token_blocks, min(tiles, max(room, math.ceil(tiles / each))), each

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        token_blocks, row_blocks, tiles = self._grid(problem)
        itemsize, shares = problem.dtype.itemsize, math.ceil(weight.shape[1] / (SEGMENT * self.words))
        tokens = min(self.tokens, problem.x.shape[0])
        for most in range(self.warps, 0, -1):
            chunks = math.ceil(shares / most)
            warps = math.ceil(shares / chunks)
            # A row starts anywhere in its first 16 bytes. An odd number of those spreads rows over the banks.
            pitch = round_up((longest_run(weight, warps * self.words) - 1) * itemsize + 16, 16) | 16
            masks = TILE_ROWS * (16 * warps * self.words | 16) + 64 * warps * self.words
            stage_bytes = TILE_ROWS * pitch + self.bulk * masks
            bounds = self.bulk * (8 * self.stages + 4 * TILE_ROWS * tiles * (chunks + 1))
            sums = 4 * tokens * (2 * warps * _SUM_PITCH + tiles * TILE_ROWS)
            shared_bytes = self.stages * stage_bytes + sums + bounds
            if self.resident * (shared_bytes + 1024) <= problem.target.shared_bytes + 1024:
                break
        grid = Grid(token_blocks * row_blocks, 32 * warps, shared_bytes)
        ring = (row_blocks, chunks, pitch // itemsize, stage_bytes)
        return self.step(problem, grid, *bitmask_fields(weight), layer_bytes(problem), *ring)


def decode_configs(problem: Problem) -> Iterator[Decode]:
    columns = problem.x.shape[1]
    if problem.dtype not in HALF_DTYPES or problem.target.capability < (8, 0):
        shapes = [(1, 1, 3), (2, 1, 3)]
    elif _has_whole_words(problem):
        shapes = [(8, 1, 3), (8, 2, 3), (16, 2, 2), (16, 2, 3)]
    else:
        shapes = [(8, 1, 3), (16, 1, 3)]
    may_be_bulk = problem.target.is_hopper and columns % SEGMENT == 0 and columns <= _MOST_BULK_COLUMNS
    for shape in shapes:
        for bulk in {False, may_be_bulk}:
            yield Decode(*shape, warps=16, resident=1, bulk=bulk)
            yield Decode(*shape, warps=8, resident=2, bulk=bulk)


def _has_whole_words(problem: Problem) -> bool:
    return problem.x.shape[1] % 32 == 0
