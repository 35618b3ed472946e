"""How guessed times become the configurations worth timing.

A guess counts a configuration's work and prices it with constants: hardware rates and latencies, rounded
from timings on the card that its docstring names. Guesses rank; wherever there is a timing, it decides.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Config = TypeVar("Config")

_MOST_OF_A_KIND = 3


def shortlist(
    guesses: Iterable[tuple[float, Config]],
    most: int,
    within: float = math.inf,
    kind: Callable[[Config], Hashable] = id,
) -> list[tuple[float, Config]]:
    """The best few, `within` a factor of the very best. Guesses err alike on a kind, so few of each stay."""
    ranked = sorted(guesses, key=lambda guess: guess[0])
    kept: list[tuple[float, Config]] = []
    seen: Counter[Hashable] = Counter()
    for time, config in ranked:
        if len(kept) == most or time > within * ranked[0][0]:
            break
        seen[key := kind(config)] += 1
        if seen[key] <= _MOST_OF_A_KIND:
            kept.append((time, config))
    return kept


def overlapped(*times: float, power: int = 4) -> float:
    """Of work done side by side: a little more than the longest, so that the others still break ties."""
    return float(sum(time**power for time in times) ** (1 / power))
