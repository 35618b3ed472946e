"""Applies a plan to a model: packs its layers' weights, and notes each decision and its reason."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn

from zeroskip._formats import QuantizedWeight, VectorWeight
from zeroskip._formats.parameters import pack_layer, unpack_layer
from zeroskip._formats.tensor import Tuning
from zeroskip._graph.observation import avoid_fast_paths
from zeroskip._graph.planning import GroupPlan, Measured, StepPlan
from zeroskip._graph.record import DECISIONS, Decision, state_of
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels import DENSE, FAMILIES
from zeroskip._model.layers import Layer, find_layers


def install(
    model: nn.Module,
    plans: Sequence[GroupPlan],
    weights: Mapping[str, LayerWeight],
    goal: str,
    *,
    keep_dense: bool = False,
) -> None:
    """In place. A plan names its modules, so it fits any copy of the model that it was made for."""
    places = defaultdict(list)
    for group in plans:
        for plan in group.steps:
            places[plan.step.name].append((plan, group.layout))
    for layer in find_layers(model):
        weight, own = weights[layer.name], places[layer.name]
        if not keep_dense and any(not plan.is_plain for plan, _ in own):
            _pack(layer, weight, own[0][0], own[0][1] if len({layout for _, layout in own}) == 1 else None)
        elif not own and _is_packed_untimed(weight, goal):
            pack_layer(layer, weight.for_running("dense" if weight.sparse is None else "sparse"))
        else:
            unpack_layer(layer.module, layer.attribute)
        decision = _planned(weight, own[0][0], goal, keep_dense) if own else _unplanned(weight, goal)
        vars(layer.module).setdefault(DECISIONS, {})[layer.attribute] = decision._replace(
            state=state_of(layer)
        )
        if layer == weight.layer:  # No copy of the model follows, so a form that lost can go.
            weight.forget_forms()
    if not keep_dense:
        avoid_fast_paths(model)


def _pack(layer: Layer, weight: LayerWeight, plan: StepPlan, layout: str | None) -> None:
    # The zeros that rounding adds could hide vectors for good, if only the dense form were kept.
    is_fragile = isinstance(weight.sparse, QuantizedWeight) and weight.sparse.kind is VectorWeight
    is_sparse = weight.sparse is not None and (
        is_fragile or any(choice.form != "dense" for choice in plan.choices)
    )
    own = "sparse" if is_sparse else "dense"
    choices = tuple(choice._replace(form=None) if choice.form == own else choice for choice in plan.choices)
    y = plan.step.y
    tuning = Tuning(y.device.type, y.dtype.itemsize, choices, layout, plan.layout_above, plan.stacks_up_to)
    pack_layer(layer, weight.for_running("sparse" if is_sparse else "dense"), tuning)


def _planned(weight: LayerWeight, plan: StepPlan, goal: str, keep_dense: bool) -> Decision:
    size = plan.sizes[0]
    facts = Decision(
        weight.pattern, DENSE, "", input_zeros=plan.input_zeros, dense_microseconds=plan.dense_microseconds
    )
    if keep_dense and not plan.is_plain:
        was_dense = size.chosen[:2] == ("dense", DENSE)
        reason = _reason(weight, plan, size, goal) if was_dense else "the whole model is faster dense"
        return facts._replace(reason=reason, microseconds=plan.dense_microseconds)
    others = dict.fromkeys(
        each.chosen.kernel for each in plan.sizes if each.chosen.kernel != size.chosen.kernel
    )
    return facts._replace(
        kernel=size.chosen.kernel,
        reason=_reason(weight, plan, size, goal)
        + (f"; {', '.join(others)} at other sizes" if others else ""),
        fused=() if plan.is_plain else plan.step.fused,
        layout=plan.call.operation.layout,
        microseconds=size.chosen.microseconds,
        call=plan.call,
    )


def _is_packed_untimed(weight: LayerWeight, goal: str) -> bool:
    is_wanted = weight.quantization is not None or (goal == "memory" and weight.sparse is not None)
    return is_wanted and weight.obstacle is None


def _unplanned(weight: LayerWeight, goal: str) -> Decision:
    is_packed = _is_packed_untimed(weight, goal)
    if weight.obstacle is None and not weight.layer.has_kernels:
        how = "unpacked on each call" if is_packed else "left as it is"
        return Decision(weight.pattern, DENSE, f"{how}: no sparse kernel runs this kind of layer")
    cause = weight.obstacle or "the example does not multiply by its weight as it is"
    if is_packed:
        return Decision(weight.pattern, "any", f"packed but not timed: {cause}")
    return Decision(weight.pattern, DENSE, f"left as it is: {cause}")


def _reason(weight: LayerWeight, plan: StepPlan, size: Measured, goal: str) -> str:
    chosen = size.chosen
    if size.is_stacked:
        cause = "not pruned;" if weight.sparse is None else "fastest,"
        return f"{cause} in one launch with the layers that read the same input"
    if chosen.kernel != DENSE and chosen.form == FAMILIES[chosen.kernel].unpruned_form:
        cause = "not pruned" if weight.sparse is None else "its own pattern ran slower"
        how = "all columns kept, gains by fusion and layout" if chosen.form == "widened" else "a dense kernel"
        return f"{cause}; {how}"
    if FAMILIES[chosen.kernel].skips_input_zeros:
        return f"skips the zeros in its {'weight and in its ' if chosen.form == 'sparse' else ''}input"
    if (faster := size.passed_over) is not None:
        ratio = chosen.microseconds / faster.microseconds
        return f"held once: {faster.kernel} is {ratio:.2f}x as fast here, too little for a second form"
    if weight.sparse is None:
        return "not pruned" if weight.sparsity < 0.01 else "too few zeros to pack"
    if chosen.form == "sparse" and chosen.kernel == DENSE:
        cause = "no faster kernel keeps it small" if size.timings else _no_kernel(weight, size)
        return f"unpacked on each call: {cause}"
    if chosen.form == "sparse":
        is_slower = plan.dense_microseconds is not None and chosen.microseconds > plan.dense_microseconds
        if goal == "memory":
            return "packed to save memory" + (", though dense is faster" if is_slower else "")
        return "fastest in the layout of its neighbours" if is_slower else "fastest"
    sparse = min((each for each in size.timings if each.form == "sparse"), key=lambda t: t[2], default=None)
    if sparse is None:
        return _no_kernel(weight, size)
    if weight.quantization is not None:
        return f"its zeros gain nothing over dense {weight.quantization.precision}"
    return f"no gain: {sparse.kernel} took {sparse.microseconds / chosen.microseconds:.2f}x as long"


def _no_kernel(weight: LayerWeight, size: Measured) -> str:
    """Quotes the family that is meant for this pattern and device. The others refuse the format itself."""
    meant = (
        name for name, family in FAMILIES.items() if weight.sparse and family.is_meant_for(weight.sparse)
    )
    causes = [f" ({name}: {size.refusals[name]})" for name in meant if size.refusals.get(name)]
    return "no sparse kernel runs it here" + "".join(causes[:1])
