"""The "tetris" family: direct convolution with unstructured weights, on the CUDA cores.

tiled    input tiles in shared memory, and the filters in a stride-packed form of its own
direct   few outputs, from the bitmask format in place
"""

from collections.abc import Iterator

from zeroskip._formats import BitmaskWeight, PackedWeight
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.tetris.choice import (
    Guess,
    UnstructuredFamily,
    direct_guesses,
    general_variants,
    tiled_guesses,
)
from zeroskip._kernels.tetris.work import Work
from zeroskip._runtime.nvrtc import Variant


class TetrisFamily(UnstructuredFamily):
    name = "tetris"

    def refusal(self, problem: Problem, weight: PackedWeight) -> str | None:
        if isinstance(weight, BitmaskWeight) and len(weight.shape) == 2:
            return "it runs convolutions, and 'csr' runs linear layers"
        return super().refusal(problem, weight)

    def guesses(self, work: Work) -> Iterator[Guess]:
        yield from direct_guesses(work)
        yield from tiled_guesses(work)

    def variants(self, problem: Problem, weight: BitmaskWeight) -> list[Variant]:
        return general_variants(problem, in_place=False)
