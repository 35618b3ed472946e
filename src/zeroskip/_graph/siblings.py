"""Finds the Linear layers that run faster on a single token as one, such as q, k and v."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from zeroskip._formats.stacking import can_stack, stack
from zeroskip._graph.planning import MARGIN, Measured, Stack, StepPlan, ZonePlan
from zeroskip._graph.timing import Trial
from zeroskip._graph.weights import LayerWeight


def plan_stacks(plans: Sequence[ZonePlan], weights: Mapping[str, LayerWeight]) -> None:
    """Changes the plans in place."""
    for plan in plans:
        readers: dict[object, list[StepPlan]] = defaultdict(list)
        in_order = sorted(plan.steps, key=lambda each: each.step.nodes[:1])
        for each in in_order:
            if _may_join(each, weights[each.step.name]):
                readers[each.step.input_node if each.step.nodes else None].append(each)
        for siblings in readers.values():
            if len({each.step.name for each in siblings}) == len(siblings) > 1:
                _try_stack(plan, siblings, [weights[each.step.name] for each in siblings])


def _one_token(plan: StepPlan) -> Measured | None:
    return next((size for size in plan.sizes if size.elements == plan.step.x.shape[-1]), None)


def _may_join(plan: StepPlan, weight: LayerWeight) -> bool:
    step = plan.step
    is_bare = step.norm is None and step.residual is None and weight.layer.bias is None
    return step.is_linear and is_bare and weight.sparse is not None and _one_token(plan) is not None


def _try_stack(plan: ZonePlan, siblings: Sequence[StepPlan], weights: Sequence[LayerWeight]) -> None:
    packed = [weight.for_timing("sparse") for weight in weights]
    if not can_stack(packed):
        return
    step = replace(siblings[0].step, activation=None, inner_x=False, inner_y=False)
    stacked = stack(packed).to(step.y.dtype)
    timings = Trial(step, weights[0], (1, step.x.shape[-1]), None).time_sparse(stacked)
    fastest = min(timings, key=lambda each: each.microseconds, default=None)
    sizes = list(filter(None, map(_one_token, siblings)))
    if fastest is None or fastest.microseconds >= MARGIN * sum(size.chosen.microseconds for size in sizes):
        return
    plan.stacks.append(Stack([each.step.name for each in siblings], fastest.kernel))
    for each, size, weight in zip(siblings, sizes, packed, strict=True):
        share = weight.shape[0] / stacked.shape[0]
        size.chosen = fastest._replace(microseconds=share * fastest.microseconds)
        size.is_stacked, each.is_plain = True, False
