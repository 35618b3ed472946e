"""Weighs a layer's speed over all its tuned sizes against the memory of the forms that it would hold."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroskip._graph.timing import Timing

# A sparse kernel has to beat dense by more than the timer's noise.
MARGIN = 0.97
FEWEST_WEIGHTS = 2**22
"""A smaller layer takes its fastest kernel at every size, unless its model generates text."""

# Each further helping of the least memory has to make the layer this much faster.
_PRICE = 0.2
# A reply has hundreds of steps for each prompt.
_SHARE_OF_ONE_TOKEN = 2 / 3


class Option(NamedTuple):
    """A kernel for each size."""

    timings: tuple[Timing, ...]
    saves_memory: bool


def best_option(
    options: Sequence[Option], dense: Sequence[Timing] | None, step: int | None, held: Callable[[Option], int]
) -> Option:
    """The first wins a tie. `held` tells an option's bytes.

    None may be slower than the timings in `dense`: at any size, or where the model generates, over all.
    There `step` is the place of one token among the sizes.
    """

    def time(timings: Sequence[Timing]) -> float:
        """A geometric mean, so that a size counts no more for being large."""
        logs = [math.log(max(each.microseconds, 1e-9)) for each in timings]
        one = 0.0 if step is None else logs.pop(step)
        rest = sum(logs) / len(logs) if logs else one
        return math.exp(rest if step is None else rest + _SHARE_OF_ONE_TOKEN * (one - rest))

    def keeps_up(timings: Sequence[Timing]) -> bool:
        if dense is None or all(map(_is_no_loss, timings, dense)):
            return True
        return step is not None and time(timings) < MARGIN * time(dense)

    sizes = {option: held(option) for option in dict.fromkeys(options) if keeps_up(option.timings)}
    least = min(sizes.values())

    def cost(option: Option) -> float:
        # Noise must not decide whether untimed sizes may add a form.
        margin = MARGIN if option.saves_memory else 1.0
        return margin * time(option.timings) * (1 + _PRICE * (sizes[option] / least - 1))

    return min(sizes, key=cost)


def _is_no_loss(timing: Timing, dense: Timing) -> bool:
    return timing.form == "dense" or timing.microseconds < MARGIN * dense.microseconds
