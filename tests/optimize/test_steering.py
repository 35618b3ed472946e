import random

import pytest

from zeroskip._formats.patterns import parse_pattern
from zeroskip._optimize.steering import Outcome, next_plan
from zeroskip._pruning.masks import Target
from zeroskip._pruning.planner import DENSE, Frontier, Option


def frontier_of(draw):
    def menu(cost, harm):
        shares = [step / 20 for step in range(1, 19)]
        pruned = [
            Option(Target(parse_pattern("unstructured"), s), cost * (1 - s), harm * (s / (1 - s)) ** 2)
            for s in shares
        ]
        return [Option(DENSE, cost, 0.0), *pruned]

    return Frontier({str(n): menu(draw.uniform(1, 5), 10 ** draw.uniform(-1, 1)) for n in range(8)}, 5.0)


@pytest.mark.parametrize("seed", range(12))
def test_three_trials_come_close_to_the_best_plan_that_the_budget_allows(seed):
    draw = random.Random(seed)
    frontier, power = frontier_of(draw), draw.uniform(0.5, 1)
    best = frontier.unpruned(is_rounded=False)
    ideal = frontier.at_cost(best.cost / draw.uniform(1.1, 2.8))
    outcomes = []
    while len(outcomes) < 3 and (plan := next_plan(frontier, outcomes, best.cost, 0.3)):
        assert plan.cost < best.cost
        outcomes.append(Outcome(plan, (plan.harm / ideal.harm) ** power))
        best = plan if outcomes[-1].spent <= 1 else best
    assert best.cost <= 1.15 * ideal.cost


def test_a_plan_within_a_harm_is_as_fast_as_the_plan_that_does_that_harm():
    frontier = frontier_of(random.Random(0))
    plan = frontier.at_cost(15)
    other = frontier.at_harm(plan.harm)
    assert other.harm <= plan.harm * (1 + 1e-6)
    assert other.cost == pytest.approx(plan.cost, rel=0.02)
