"""Which plan to try next, from what the earlier ones lost.

The planner's harm is a KL divergence, summed over the layers. It ranks plans smoothly, and each trial tells
what a harm costs in the task's own score.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from zeroskip._pruning.planner import Frontier, Plan

WORTHWHILE = 1.04
"""A plan must promise this much over the best so far."""
_AIM = 0.8
_POWER = 0.7
"""A drop grows as this power of the harm: between agreement's square root and perplexity's line."""
_LONGEST_STEP = 0.7
"""Of the way to the fastest plan, while nothing has failed."""
_OPTIMISM = 2.0
"""A plan is still tried with this many times the harm that the budget seems to allow."""


class Outcome(NamedTuple):
    plan: Plan
    spent: float
    """Its bound on the drop, as a share of the budget."""


def next_plan(
    frontier: Frontier, outcomes: Sequence[Outcome], best_cost: float, first_step: float
) -> Plan | None:
    """None if none is likely to gain. With no outcomes it goes `first_step` of the way to the fastest."""
    known = [each for each in outcomes if each.plan.harm > 0]
    failed = min((each for each in known if each.spent > 1), key=lambda each: each.plan.harm, default=None)
    ceiling = math.inf if failed is None else failed.plan.harm
    passed = [each for each in outcomes if each.spent <= 1]
    below = [each for each in passed if 0 < each.plan.harm < ceiling]
    anchor = max(below, key=lambda each: each.plan.harm, default=None)
    slowest = min([best_cost, *(each.plan.cost for each in passed)]) / WORTHWHILE
    if (fastest := frontier.at_cost(0).cost) > slowest:
        return None
    harm = _allowed_harm(anchor, failed)
    plan = frontier.at_harm(harm)
    if failed is None:
        step = first_step if anchor is None else _LONGEST_STEP
        plan = frontier.at_cost(max(plan.cost, slowest - step * (slowest - fastest)))
    if plan.cost > slowest and (plan := frontier.at_cost(slowest)).harm > _OPTIMISM * harm:
        return None
    # Pruning takes longer than all else, so its share of the gain must be worthwhile too.
    if (unpruned := frontier.without_zeros().at_harm(plan.harm)).cost <= min(slowest, WORTHWHILE * plan.cost):
        plan = unpruned
    return plan if plan.harm < _AIM * ceiling and all(plan != each.plan for each in outcomes) else None


def _allowed_harm(passed: Outcome | None, failed: Outcome | None) -> float:
    def spent(outcome: Outcome) -> float:
        return min(max(outcome.spent, 0.01), 100)

    if passed and failed:
        share = math.log(_AIM / spent(passed)) / math.log(spent(failed) / spent(passed))
        return passed.plan.harm * (failed.plan.harm / passed.plan.harm) ** min(max(share, 0.15), 0.85)
    known = passed or failed
    return math.inf if known is None else known.plan.harm * (_AIM / spent(known)) ** (1 / _POWER)
