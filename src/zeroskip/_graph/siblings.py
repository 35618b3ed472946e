"""Plans one launch for the Linear layers that read the same few tokens, such as q, k and v."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from torch import nn

from zeroskip._formats import Form, QuantizedWeight, StoredWeight
from zeroskip._formats.stacking import can_stack, side_by_side, stack
from zeroskip._graph.forms import MARGIN
from zeroskip._graph.planning import FEW_TOKENS, GroupPlan, Measured, StepPlan
from zeroskip._graph.rewriting import may_stack
from zeroskip._graph.timing import Timing, Trial
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels.layout import Layout
from zeroskip._model.layers import find_layers
from zeroskip._model.rounding import UNSCALED
from zeroskip._ops.biases import lay_side_by_side

# On few tokens a stack also saves the host's time and the gaps between launches, which no timing shows.
_ALLOWANCE = 1.1

Stacks = list[list[str]]
"""The names of each stack's layers."""


def plan_stacks(plans: Sequence[GroupPlan], weights: Mapping[str, LayerWeight]) -> Stacks:
    """Changes the plans in place, and has each stack's weights lie side by side."""
    readers: dict[Hashable, list[StepPlan]] = defaultdict(list)
    layouts = {plan.step: group.layout for group in plans for plan in group.steps}
    for plan in (each for group in plans for each in group.steps):
        step, weight = plan.step, weights[plan.step.name]
        # PyTorch's own product gains only where a launch has to fill a GPU.
        may_gain = weight.sparse is not None or weight.quantization or step.x.device.type == "cuda"
        has_few = any(_tokens(plan, size) <= FEW_TOKENS for size in plan.sizes)
        if step.nodes and may_stack(step) and may_gain and has_few:
            readers[step.input_node, weight.sparse is None, weight.input_key].append(plan)
    stacks: Stacks = []
    for siblings in readers.values():
        siblings.sort(key=lambda each: each.step.nodes[0])
        names = [each.step.name for each in siblings]
        own = [weights[name] for name in names]
        if len(set(names)) == len(names) > 1 and _plan_stack(siblings, own, layouts[siblings[0].step]):
            stacks.append(names)
    return stacks


def join_biases(model: nn.Module, stacks: Stacks) -> None:
    """In place. It spares each stack the launch that would gather its biases, which a copy has again."""
    layers = {layer.name: layer for layer in find_layers(model)}
    for names in stacks:
        biases = [layers[name].module._parameters.get("bias") for name in names]
        heights = [layers[name].weight.shape[0] for name in names]
        kinds = {
            (type(bias), bias.shape == (height,) and not bias.is_inference(), bias.dtype, bias.device)
            for bias, height in zip(biases, heights, strict=True)
            if bias is not None
        }
        if len(kinds) == 1 and kinds.pop()[:2] == (nn.Parameter, True):
            lay_side_by_side(biases, heights)


def _tokens(plan: StepPlan, size: Measured) -> int:
    return size.elements // plan.step.x.shape[-1]


def _plan_stack(siblings: Sequence[StepPlan], weights: Sequence[LayerWeight], layout: Layout | None) -> bool:
    """It takes the sizes from the smallest up, for as long as it gains."""
    form: Form = "dense" if weights[0].sparse is None else "sparse"
    packed = [weight.for_timing(form) for weight in weights]
    if not can_stack(packed) or any(map(_scales_its_input_itself, packed)):
        return False
    packed = side_by_side(packed)
    stacked = stack(packed).to(siblings[0].step.y.dtype)
    ordered = [sorted(each.sizes, key=lambda size: size.elements) for each in siblings]
    limit = 0.0
    for sizes in zip(*ordered, strict=False):
        tokens = _tokens(siblings[0], sizes[0])
        if (timing := _timed(siblings, weights[0], form, stacked, sizes, layout)) is None:
            # Halfway by ratio the layers change to this size's kernel.
            has_same_kernel = sizes[0].chosen[:2] == ordered[0][0].chosen[:2]
            limit = limit and max(math.sqrt(limit * tokens), min(FEW_TOKENS, tokens - 1) * has_same_kernel)
            break
        for size, weight in zip(sizes, packed, strict=True):
            share = weight.shape[0] / stacked.shape[0]
            size.chosen, size.is_stacked = timing._replace(microseconds=share * timing.microseconds), True
        limit = tokens
    else:  # A CPU's kernels arrange each weight that they run, so there the layers never run alone.
        limit = math.inf if stacked.device.type == "cpu" else max(limit, FEW_TOKENS)
    for plan, owner, stored in zip(siblings, weights, packed, strict=True) if limit else ():
        plan.stacks_up_to, plan.is_plain = limit, False
        owner.keep(form, stored)
    return limit > 0


def _scales_its_input_itself(weight: StoredWeight) -> bool:
    """No description tells whether two such weights do so alike."""
    return isinstance(weight, QuantizedWeight) and not (
        weight.rounds_input or weight.input_key.endswith(UNSCALED)
    )


def _timed(
    siblings: Sequence[StepPlan],
    weight: LayerWeight,
    form: Form,
    stacked: StoredWeight,
    sizes: Sequence[Measured],
    layout: Layout | None,
) -> Timing | None:
    """The stack at one size, on the kernel of its slowest layer. None where it does not gain."""
    first, is_on_cpu = siblings[0], stacked.device.type == "cpu"
    slowest, tokens = max(sizes, key=lambda size: size.chosen.microseconds), _tokens(first, sizes[0])
    ranked = [slowest.chosen, *sorted(slowest.timings, key=lambda each: each.microseconds)]
    timing = next((each for each in ranked if each.form == form), None)
    # On many tokens it pays to leave an activation in its layer's epilogue.
    unfuses = tokens > FEW_TOKENS and not is_on_cpu and any(each.step.fused for each in siblings)
    if timing is None or unfuses:
        return None
    step = replace(first.step, activation=None)
    trial = Trial(step, weight, (tokens, step.x.shape[-1]), layout if tokens > first.layout_above else None)
    bias = next(filter(None, (each.call.epilogue[1] for each in siblings)), None)
    trial.call = trial.call._replace(epilogue=(None, bias and replace(bias, shape=stacked.shape[:1]), None))
    if trial.refusals(stacked)[timing.kernel]:
        return None
    timing = timing._replace(microseconds=trial.time(stacked, timing.kernel))
    margin = MARGIN
    if slowest.chosen.form == form and (is_on_cpu or tokens <= FEW_TOKENS):
        margin = math.inf if is_on_cpu else _ALLOWANCE  # A CPU does the same work either way.
    return timing if timing.microseconds < margin * sum(size.chosen.microseconds for size in sizes) else None
