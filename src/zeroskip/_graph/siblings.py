"""Finds the Linear layers that run faster on a single token as one, such as q, k and v."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from zeroskip._formats import Form
from zeroskip._formats.stacking import can_stack, side_by_side, stack
from zeroskip._graph.planning import MARGIN, GroupPlan, Measured, StepPlan
from zeroskip._graph.rewriting import may_stack
from zeroskip._graph.timing import Timing, Trial
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels import DENSE


def plan_stacks(plans: Sequence[GroupPlan], weights: Mapping[str, LayerWeight]) -> None:
    """Changes the plans in place."""
    readers: dict[object, list[StepPlan]] = defaultdict(list)
    for plan in (each for group in plans for each in group.steps):
        is_sparse = weights[plan.step.name].sparse is not None
        # Dense layers gain only where a launch has to fill a GPU.
        may_gain = is_sparse or plan.step.x.device.type == "cuda"
        if (
            plan.step.nodes
            and may_stack(plan.step)
            and may_gain
            and weights[plan.step.name].quantization is None
            and _one_token(plan)
        ):
            readers[plan.step.input_node, is_sparse].append(plan)
    for siblings in readers.values():
        siblings.sort(key=lambda each: each.step.nodes[0])
        if len({each.step.name for each in siblings}) == len(siblings) > 1:
            _try_stack(siblings, [weights[each.step.name] for each in siblings])


def _one_token(plan: StepPlan) -> Measured | None:
    return next((size for size in plan.sizes if size.elements == plan.step.x.shape[-1]), None)


def _try_stack(siblings: Sequence[StepPlan], weights: Sequence[LayerWeight]) -> None:
    form: Form = "dense" if weights[0].sparse is None else "sparse"
    packed = [weight.for_timing(form) for weight in weights]
    if not can_stack(packed):
        return
    step = replace(siblings[0].step, activation=None, inner_x=False, inner_y=False)
    stacked = stack(packed).to(step.y.dtype)
    trial = Trial(step, weights[0], (1, step.x.shape[-1]), None)
    timings = (
        trial.time_sparse(stacked) if stacked.is_sparse else [Timing(form, DENSE, trial.time(stacked, DENSE))]
    )
    fastest = min(timings, key=lambda each: each.microseconds, default=None)
    sizes = list(filter(None, map(_one_token, siblings)))
    if fastest is None or fastest.microseconds >= MARGIN * sum(size.chosen.microseconds for size in sizes):
        return
    for owner, stored in zip(weights, side_by_side(packed), strict=True):
        owner.kept[form] = stored
    for each, size, weight in zip(siblings, sizes, packed, strict=True):
        share = weight.shape[0] / stacked.shape[0]
        size.chosen = fastest._replace(microseconds=share * fastest.microseconds)
        size.is_stacked, each.is_plain = True, False
