"""The "split" family: an unstructured weight as a 2:4 part plus a remainder, with nothing lost.

At 90% sparsity few runs of four columns hold more than two nonzeros. The first two of each run go to the
sparse tensor cores. The others are multiplied first, on the CUDA cores, and enter as a residual.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import BitmaskWeight, StoredWeight, TwoFourWeight
from zeroskip._formats.patterns import Pattern
from zeroskip._formats.two_four import pack_two_four
from zeroskip._kernels.cuda import HALF_DTYPES
from zeroskip._kernels.layout import Layout, Strided
from zeroskip._kernels.mma.regrouped import Regrouped
from zeroskip._kernels.problem import Epilogue, Family, Problem, Step
from zeroskip._kernels.staging import buffer

_TIMED_OF_EACH = 3


@dataclass(frozen=True)
class Split:
    main: Hashable
    remainder: Hashable | None
    """None where the weight happens to be 2:4."""


class SplitFamily(Family):
    name = "split"

    def __init__(self, main: Family, linear: Family, conv: Family) -> None:
        """`main` runs the 2:4 part, and one of the others the remainder."""
        self._main, self._linear, self._conv = main, linear, conv

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if isinstance(weight, BitmaskWeight) and problem.dtype not in HALF_DTYPES:
            return f"it computes in float16 and bfloat16, not in {problem.dtype}"
        if isinstance(weight, BitmaskWeight) and weight.saves_memory:
            return "it keeps a second copy of the weight, which saves no memory"
        # Only the format matters for a refusal, so the weight is not split yet.
        stand_in = TwoFourWeight(weight.shape, Pattern("2:4"), {})
        return self._rest(weight).refusal(problem, weight) or self._main.refusal(problem, stand_in)

    def configs(self, problem: Problem, weight: BitmaskWeight) -> list[Split]:
        main, remainder = split_weight(weight)
        if remainder is None:
            return [Split(config, None) for config in self._main.configs(problem, main)]
        first, second = _problems(problem)
        best, *mains = self._main.configs(second, main)[:_TIMED_OF_EACH]
        remainders = self._rest(weight).configs(first, remainder)[:_TIMED_OF_EACH]
        return [*(Split(best, each) for each in remainders), *(Split(each, remainders[0]) for each in mains)]

    def is_promising(self, problem: Problem, weight: BitmaskWeight) -> bool:
        """It gains little, for a second copy of the weight, so only a measurement picks it."""
        return False

    def prepare(self, problem: Problem, weight: BitmaskWeight, config: Split) -> Step:
        if isinstance(config, Regrouped):
            return config.prepare(problem, weight)
        main, remainder = split_weight(weight)
        if remainder is None or config.remainder is None:
            return self._main.prepare(problem, main, config.main)
        first, second = _problems(problem)
        run_remainder = self._rest(weight).prepare(first, remainder, config.remainder)
        run_main, place = self._main.prepare(second, main, config.main), first.y

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            rest = torch.empty_strided(place.shape, place.strides, dtype=problem.dtype, device=problem.device)
            run_remainder(x, epilogue._replace(bias=None), rest)
            run_main(x, epilogue._replace(residual=rest), y)

        return step

    def _rest(self, weight: StoredWeight) -> Family:
        return self._linear if len(weight.shape) == 2 else self._conv


def split_weight(weight: BitmaskWeight) -> tuple[TwoFourWeight, BitmaskWeight | None]:
    return weight.derive("split", lambda: _split(weight))


def _split(weight: BitmaskWeight) -> tuple[TwoFourWeight, BitmaskWeight | None]:
    matrix, shape = weight.to_matrix(), tuple(weight.shape)
    kept = F.pad((matrix != 0).view(shape[0], -1, shape[1]), (0, -shape[1] % 4))
    a, b, c, d = kept.unflatten(2, (-1, 4)).unbind(3)
    never = torch.zeros_like(a)
    surplus = torch.stack([never, never, a & b & c, d & (a & b | c & (a | b))], 3)
    surplus = surplus.flatten(2)[..., : shape[1]].flatten(1)
    main = pack_two_four(matrix.masked_fill(surplus, 0), shape, Pattern("2:4"))
    return main, BitmaskWeight.from_matrix(matrix.masked_fill(~surplus, 0), shape) if surplus.any() else None


def _problems(problem: Problem) -> tuple[Problem, Problem]:
    """The remainder with the scale and the residual, and then the 2:4 part with all the rest."""
    place: Strided = problem.y._replace(aligned=True)
    if problem.pool is not None:
        layout: Layout = "channels_last" if problem.y.strides[1] == 1 else "feature_major"
        place = buffer(problem.unpooled_shape, layout)
    first = replace(problem, y=place, bias_dtype=None, activation=None, pool=None)
    return first, replace(problem, residual=place)
