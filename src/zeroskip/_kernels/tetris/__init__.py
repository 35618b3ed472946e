"""The "tetris" family: direct convolution with unstructured weights.

    gathered  few outputs in half precision, on the sparse tensor cores

The rest goes to the kernels in `unstructured`.
"""

from collections.abc import Collection, Iterable, Iterator

from zeroskip._kernels.ranking import shortlist
from zeroskip._kernels.tetris.gathered import Gathered
from zeroskip._kernels.tetris.search import gathered_configs, guess_microseconds, kernel_problem
from zeroskip._kernels.unstructured.family import Guess, UnstructuredFamily
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work

# Each is a variant of its own, which tuning must compile.
_MOST_GATHERED = 5


class TetrisFamily(UnstructuredFamily):
    name = "tetris"
    is_linear = False

    def guesses(self, work: Work) -> Iterator[Guess]:
        if problem := kernel_problem(work):
            guesses = _gathered_guesses(work, gathered_configs(problem))
            yield from shortlist(guesses, _MOST_GATHERED)
        yield from super().guesses(work)

    def guesses_of_held(self, work: Work, held: Collection[UnstructuredConfig]) -> Iterator[Guess]:
        yield from _gathered_guesses(work, (config for config in held if isinstance(config, Gathered)))
        yield from super().guesses_of_held(work, held)


def _gathered_guesses(work: Work, configs: Iterable[Gathered]) -> Iterator[Guess]:
    if problem := kernel_problem(work):
        for config in configs:
            copies = config.staging(work.problem).microseconds
            yield guess_microseconds(config, problem, work.density) + copies, config
