"""What a model loses against its reference, in the units of its task."""

from dataclasses import dataclass
from typing import Literal

from zeroskip._model.intervals import Interval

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

    @property
    def unit(self) -> str:
        return {"perplexity": "percent", "metric": ""}.get(self.name, "points")
