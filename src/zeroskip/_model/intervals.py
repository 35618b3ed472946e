"""Confidence intervals in which a sample is the independent unit, however many predictions it holds."""

import math

from scipy.special import stdtrit
from torch import Tensor

Interval = tuple[float, float]

CONFIDENCE = 0.9
"""A verdict rests on one end of an interval, which therefore holds with 95%."""
_TAIL = (1 + CONFIDENCE) / 2
_Z = float(stdtrit(math.inf, _TAIL))


def fewest_samples(share: float) -> int:
    """How many samples, all of them right, show that at least this share is right."""
    return math.ceil(_Z**2 * share / (1 - share))


def share_interval(hits: Tensor, totals: Tensor) -> Interval:
    """Of sum(hits) / sum(totals), with one entry a sample. With one prediction a sample it is Wilson's.

    Each end allows for samples that are wholly wrong, or wholly right, and happened not to be drawn.
    """
    share, weights = float(hits.sum() / totals.sum()), totals / totals.sum()
    count = 1 / float(weights.square().sum())
    variance = count * float(((hits - share * totals) / totals.sum()).square().sum())

    def lower(mean: float) -> float:
        if mean <= 0:
            return 0.0
        # The smaller root of (mean - m)^2 = k m (mean + variance / mean - m).
        k = _Z**2 / count
        middle = mean + k * (mean + variance / mean) / 2
        return (middle - math.sqrt(max(middle**2 - (1 + k) * mean**2, 0))) / (1 + k)

    return lower(share), 1 - lower(1 - share)


def ratio_interval(tops: Tensor, bottoms: Tensor) -> Interval:
    """Of sum(tops) / sum(bottoms), with one entry a sample. Taken on the logarithm, as errors are skewed."""
    ratio, count = float(tops.sum() / bottoms.sum()), len(tops)
    if count < 2:
        return 0.0, math.inf
    if not 0 < ratio < math.inf:
        return ratio, ratio
    deviation = float((tops / tops.sum() - bottoms / bottoms.sum()).norm()) * math.sqrt(count / (count - 1))
    factor = math.exp(float(stdtrit(count - 1, _TAIL)) * deviation)
    return ratio / factor, ratio * factor
