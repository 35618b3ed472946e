"""Ranks the configurations of the kernels for unstructured weights, and holds what their families share."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from zeroskip._formats import BitmaskWeight, StoredWeight
from zeroskip._kernels.cuda import LARGEST_FILTER, MOST_POSITIONS, why_not_cuda
from zeroskip._kernels.epilogue import epilogue_variant
from zeroskip._kernels.problem import Family, Problem, Step
from zeroskip._kernels.ranking import shortlist
from zeroskip._kernels.unstructured.bitmask import MOST_WEIGHTS
from zeroskip._kernels.unstructured.direct import LOADS, Direct, direct_configs
from zeroskip._kernels.unstructured.search import guess_microseconds, mappings, tiled_configs
from zeroskip._kernels.unstructured.tiled import Tiled
from zeroskip._kernels.unstructured.unpack import unpack_variant
from zeroskip._kernels.unstructured.work import UnstructuredConfig, Work, held_configs
from zeroskip._runtime import nvrtc

# A configuration is timed if its guessed time is within this factor of the best guess.
_WORTH_TIMING = 1.4
_MOST_CONFIGS = 10
# Inputs of ever new sizes would otherwise each add an arrangement of the weight.
_MOST_PACKINGS = 3


Guess = tuple[float, UnstructuredConfig]
"""Microseconds on an H100, copies included."""


class UnstructuredFamily(Family):
    """The kernels that run any layer. A family may add its own."""

    is_linear: bool
    """Whether it is the family for linear layers, or the one for convolutions."""

    def guesses(self, work: Work) -> Iterator[Guess]:
        for direct in direct_configs(work):
            yield direct.guess_microseconds(work) + direct.staging(work.problem).microseconds, direct
        for mapping in [] if work.in_place else mappings(work.problem.dtype):
            copies = mapping.staging(work.problem).microseconds
            for tiled in tiled_configs(work, mapping):
                yield guess_microseconds(tiled, work) + copies, tiled

    def guesses_of_held(self, work: Work, held: Collection[UnstructuredConfig]) -> Iterator[Guess]:
        """For configurations that were chosen for other inputs."""
        for config in held:
            if isinstance(config, Tiled):
                yield guess_microseconds(config, work) + config.staging(work.problem).microseconds, config

    def variants(self, problem: Problem, weight: BitmaskWeight) -> list[nvrtc.Variant]:
        """All that another number of tokens could need."""
        usable = [] if weight.saves_memory else mappings(problem.dtype)
        tiled = [Tiled(mapping, (1, 1, 1), 1, 1, 1).variant(problem) for mapping in usable]
        direct = [Direct(loads, 1, 1).variant(problem) for loads in LOADS]
        return [*direct, *tiled, epilogue_variant(problem), unpack_variant(problem.dtype)]

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if not isinstance(weight, BitmaskWeight):
            return f"it needs the pattern unstructured, and the pattern is {weight.pattern}"
        if self.is_linear and len(weight.shape) != 2:
            return "it runs linear layers, and 'tetris' runs convolutions"
        if not self.is_linear and len(weight.shape) == 2:
            return "it runs convolutions, and 'csr' runs linear layers"
        if reason := why_not_cuda(problem):
            return reason
        if weight.shape.numel() > MOST_WEIGHTS:
            return "it takes fewer than 2^31 weights"
        if Work(problem, 1).positions > MOST_POSITIONS:
            return "it takes fewer than 2^31 tokens or output pixels"
        if max(problem.filter) > LARGEST_FILTER and not self.ranked(problem, weight):
            return "the filter is too large for it" + (" to save memory" if weight.saves_memory else "")
        return nvrtc.why_unavailable()

    def is_meant_for(self, weight: StoredWeight) -> bool:
        is_own = isinstance(weight, BitmaskWeight) and (len(weight.shape) == 2) == self.is_linear
        return is_own and weight.device.type == "cuda"

    def ranked(self, problem: Problem, weight: BitmaskWeight) -> Sequence[Guess]:
        work, held = Work.of(problem, weight), held_configs(weight, problem)
        if len(held) < _MOST_PACKINGS:
            return _shortlist(self, work)
        guesses = [*self.guesses_of_held(work, held), *_shortlist(self, replace(work, in_place=True))]
        return sorted(guesses, key=lambda guess: guess[0])

    def configs(self, problem: Problem, weight: BitmaskWeight) -> list[UnstructuredConfig]:
        return [config for _, config in self.ranked(problem, weight)]

    def is_promising(self, problem: Problem, weight: BitmaskWeight) -> bool:
        return self.ranked(problem, weight)[0][0] < unpacking_microseconds(problem, weight)

    def prepare(self, problem: Problem, weight: BitmaskWeight, config: UnstructuredConfig) -> Step:
        if len(weight.shape) == 2:
            # A copy out takes the activation over where it also adds the residual.
            forms = [problem, replace(problem, activation=None)] if problem.residual else [problem]
            variants = frozenset(variant for form in forms for variant in self.variants(form, weight))
            _precompile(variants, problem.target.code_target)
        return config.prepare(problem.flattened(), weight)


def unpacking_microseconds(problem: Problem, weight: BitmaskWeight) -> float:
    """The dense family's latency, unpacking and product. Rates are a microsecond's, on an H100."""
    products = weight.shape.numel() * Work(problem, 1).positions
    rate = 3.5e8 if problem.dtype != torch.float32 else 1.8e8 if problem.allow_tf32 else 2.5e7
    # cuDNN fills the GPU badly on few positions.
    latency = 6 if len(weight.shape) == 2 else 30 if problem.dtype == torch.float32 else 9
    return latency + weight.shape.numel() * problem.dtype.itemsize / 1.5e6 + products / rate


@lru_cache(maxsize=1024)
def _shortlist(family: UnstructuredFamily, work: Work) -> Sequence[Guess]:
    guesses = family.guesses(work)
    return shortlist(guesses, _MOST_CONFIGS, _WORTH_TIMING, lambda each: each.variant(work.problem))


@lru_cache(maxsize=256)
def _precompile(variants: frozenset[nvrtc.Variant], architecture: str) -> None:
    nvrtc.precompile(variants, architecture)
