"""Confidence intervals in which a sample is the independent unit, however many predictions it holds."""

import math

import torch
from scipy.special import stdtrit
from torch import Tensor

Interval = tuple[float, float]

CONFIDENCE = 0.9
"""A verdict rests on one end of an interval, which therefore holds with 95%."""
_TAIL = (1 + CONFIDENCE) / 2
Z = float(stdtrit(math.inf, _TAIL))


def fewest_samples(share: float) -> int:
    """How many samples, all of them right, show that at least this share is right."""
    return math.ceil(Z**2 * share / (1 - share))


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
        k = Z**2 / count
        middle = mean + k * (mean + variance / mean) / 2
        return (middle - math.sqrt(max(middle**2 - (1 + k) * mean**2, 0))) / (1 + k)

    return lower(share), 1 - lower(1 - share)


def paired_interval(lost: Tensor, gained: Tensor, totals: Tensor) -> Interval:
    """Of (sum(lost) - sum(gained)) / sum(totals). Newcombe's: the shares' intervals, squared and added."""
    shares = [float(each.sum() / totals.sum()) for each in (lost, gained)]
    ends = share_interval(lost, totals), share_interval(gained, totals)
    correlation = float(torch.cosine_similarity(lost - shares[0] * totals, gained - shares[1] * totals, 0))

    def reach(first: float, second: float) -> float:
        first, second = abs(first - shares[0]), abs(second - shares[1])
        return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

    difference = shares[0] - shares[1]
    return difference - reach(ends[0][0], ends[1][1]), difference + reach(ends[0][1], ends[1][0])


def mean_interval(sums: Tensor, totals: Tensor, unseen: float = 0.0) -> Interval:
    """Of sum(sums) / sum(totals): Student's, widened as Wilson's for samples `unseen` off the mean."""
    mean, count = float(sums.sum() / totals.sum()), len(sums)
    if count < 2:
        return -math.inf, math.inf
    quantile = float(stdtrit(count - 1, _TAIL))
    error = float((sums - mean * totals).norm() / totals.sum()) * math.sqrt(count / (count - 1))
    shift = quantile**2 * unseen * float((totals / totals.sum()).square().sum()) / 2
    reach = shift + math.hypot(shift, quantile * error)
    return mean - reach, mean + reach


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
