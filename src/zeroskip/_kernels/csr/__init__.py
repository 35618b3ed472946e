"""The "csr" family: linear layers with unstructured weights. And "bitmask", which never copies a weight.

    decode       a few tokens, from the bitmask format in place
    token_major  very sparse weights and many tokens, in the standard layout

The rest goes to the kernels of "tetris": on a 1 x 1 image, its tiled kernel is a product in compressed rows.
"""

from collections.abc import Iterator

from zeroskip._formats import BitmaskWeight, PackedWeight
from zeroskip._kernels.csr.decode import decode_configs
from zeroskip._kernels.csr.token_major import TOKEN_MAJOR_CONFIGS, suits_token_major
from zeroskip._kernels.cuda import HALF_DTYPES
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


class BitmaskFamily(UnstructuredFamily):
    """The kernels of "csr" and "tetris" that read the weight as a file holds it, for goal="memory"."""

    name = "bitmask"

    def guesses(self, work: Work) -> Iterator[Guess]:
        yield from _decode_guesses(work)
        yield from direct_guesses(work)

    def variants(self, problem: Problem, weight: BitmaskWeight) -> list[Variant]:
        decode = [config.variant(problem) for config in decode_configs(problem)]
        return [*decode, *general_variants(problem, in_place=True)]


class CsrFamily(BitmaskFamily):
    name = "csr"

    def refusal(self, problem: Problem, weight: PackedWeight) -> str | None:
        if isinstance(weight, BitmaskWeight) and len(weight.shape) != 2:
            return "it runs linear layers, and 'tetris' runs convolutions"
        return super().refusal(problem, weight)

    def guesses(self, work: Work) -> Iterator[Guess]:
        yield from super().guesses(work)
        if suits_token_major(work.problem):
            yield from ((config.guess_microseconds(work), config) for config in TOKEN_MAJOR_CONFIGS)
        yield from tiled_guesses(work)

    def variants(self, problem: Problem, weight: BitmaskWeight) -> list[Variant]:
        token_major = TOKEN_MAJOR_CONFIGS if problem.dtype in HALF_DTYPES else []
        return [
            *super().variants(problem, weight),
            *general_variants(problem, in_place=False),
            *(config.variant(problem) for config in token_major),
        ]


def _decode_guesses(work: Work) -> Iterator[Guess]:
    problem = work.problem
    is_linear = problem.is_pointwise and problem.x.shape[2:] == (1, 1) and problem.convolution.groups == 1
    if is_linear and problem.pool is None:
        for config in decode_configs(problem):
            if config.tokens < 2 * work.positions or config.tokens in (1, 8):
                yield config.guess_microseconds(work) + config.staging(problem).microseconds, config
