"""What a model loses against its reference, in the units of its task."""

import math
from dataclasses import dataclass
from typing import Literal

from zeroskip._model.intervals import CONFIDENCE, Interval, Z

ScoreName = Literal["top-1", "agreement", "perplexity", "cosine", "metric"]


@dataclass(frozen=True)
class Score:
    name: ScoreName
    reference: float
    value: float
    drop: float
    """Positive for a loss: in percent for perplexity, and otherwise the difference of the two figures."""
    interval: Interval | None
    """Of the drop, paired by sample, with 90% confidence. None for a user's metric."""
    bound: float
    """The most that further data is likely to show, and never less than `drop`. Infinite for NaN."""
    divergence: float | None
    """The mean of KL(reference || model) in nats, where the output is class scores."""
    samples: int
    note: str = ""
    """What a reader should know of this kind of score, such as why the labels were not used."""

    @property
    def unit(self) -> str:
        return {"perplexity": "percent", "metric": ""}.get(self.name, "points")

    def summary(self) -> str:
        name = {"top-1": "Top-1 accuracy", "cosine": "Cosine similarity x 100"}.get(self.name, self.name)
        sign = "%" if self.name in ("top-1", "agreement") else ""
        drop = f"{self.drop:.3g} {self.unit}".strip()
        if self.interval is not None:
            drop += f" (paired {CONFIDENCE:.0%} interval {self.interval[0]:.3g} to {self.interval[1]:.3g})"
        return (
            f"{name.capitalize()} is {self.value:.2f}{sign}, against the reference's "
            f"{self.reference:.2f}{sign}: a loss of {drop}."
        )


def samples_needed(score: Score, max_drop: float) -> int | None:
    """About how many judged samples would bring the interval within `max_drop`.

    None if it is there already, or if no number would.
    """
    if score.interval is None or score.interval[1] <= max_drop or max_drop <= 0 or not score.drop <= max_drop:
        return None
    # A drop that was measured just under the budget would otherwise ask for millions.
    room = max(max_drop - max(score.drop, 0), max_drop / 4)
    reach = score.interval[1] - score.drop
    if score.name in ("top-1", "agreement"):
        # As in Wilson's interval, reach^2 = z^2 (variance + reach) / samples.
        variance = max(score.samples * (reach / Z) ** 2 - 100 * reach, 0)
        needed = Z**2 * (variance + 100 * room) / room**2
    else:
        needed = score.samples * (reach / room) ** 2 if math.isfinite(reach) else 0
    return max(math.ceil(needed), score.samples + 1)
