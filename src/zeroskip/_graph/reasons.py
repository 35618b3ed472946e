"""Puts each layer's plan into words."""

from zeroskip._graph.planning import Caution, Measured, Settings, StepPlan
from zeroskip._graph.weights import LayerWeight
from zeroskip._nn.record import Decision


def decision_for_planned(weight: LayerWeight, plan: StepPlan, settings: Settings) -> Decision:
    size = plan.sizes[0]
    others = dict.fromkeys(
        each.chosen.kernel for each in plan.sizes if each.chosen.kernel != size.chosen.kernel
    )
    reason = _reason(weight, plan, size, settings) + (
        f"; {', '.join(others)} at other sizes" if others else ""
    )
    fused = () if plan.is_plain else plan.step.fused
    return Decision(
        weight.pattern,
        weight.sparsity,
        size.chosen.kernel,
        reason,
        fused,
        plan.layout,
        size.chosen.microseconds,
        plan.dense_microseconds,
        plan.input_zeros,
    )


def decision_for_unplanned(weight: LayerWeight, is_packed: bool) -> Decision:
    if weight.obstacle is not None:
        return Decision(weight.pattern, weight.sparsity, "dense", f"left as it is: {weight.obstacle}")
    cause = "the example does not call it, or only reads its weight"
    if is_packed:
        return Decision(weight.pattern, weight.sparsity, "any", f"packed but not timed: {cause}")
    return Decision(weight.pattern, weight.sparsity, "dense", f"left as it is: {cause}")


def _reason(weight: LayerWeight, plan: StepPlan, size: Measured, settings: Settings) -> str:
    chosen = size.chosen
    if chosen.form == "widened":
        cause = "not pruned" if weight.sparse is None else "its own pattern ran slower"
        return f"{cause}; all columns kept, gains by fusion and layout"
    if chosen.form == "dense" and chosen.kernel != "dense":
        return "skips the zeros in its input"
    if chosen.kernel == "scnn":
        return "skips the zeros in its weight and in its input"
    if weight.sparse is None:
        return "not pruned" if weight.sparsity < 0.01 else "too few zeros to pack"
    if chosen.form == "sparse" and chosen.kernel == "dense":
        if not size.timings:
            return f"unpacked on each call: {_no_kernel(weight, size)}"
        return "unpacked on each call: no faster kernel keeps it small"
    if size.is_stacked:
        return "fastest, in one launch with the layers that read the same input"
    if chosen.form == "sparse":
        is_slower = plan.dense_microseconds is not None and chosen.microseconds > plan.dense_microseconds
        if settings.goal == "memory":
            return "packed to save memory" + (", though dense is faster" if is_slower else "")
        return "fastest in the layout of its neighbours" if is_slower else "fastest"
    sparse = min((each for each in size.timings if each.form == "sparse"), key=lambda t: t[2], default=None)
    if sparse is None:
        return _no_kernel(weight, size)
    if size.lost_on_host:
        return f"dense is faster when called eagerly, since {sparse.kernel} costs the host more"
    if settings.caution == Caution.ALL_DENSE and sparse.microseconds < chosen.microseconds:
        return "the whole model is faster dense"
    return f"no gain: {sparse.kernel} took {sparse.microseconds / chosen.microseconds:.2f}x as long"


def _no_kernel(weight: LayerWeight, size: Measured) -> str:
    """Quotes the family that is meant for this pattern and device. The others refuse the format itself."""
    assert weight.sparse is not None
    pattern = weight.sparse.pattern
    if weight.sparse.device.type != "cuda":
        meant = "cpu"
    elif pattern.kind in ("2:4", "V:2:M"):
        meant = "two_four"
    else:
        meant = "csr" if pattern.kind == "unstructured" else "vector" if pattern.rows >= 16 else "clasp"
    refusal = size.refusals.get(meant)
    return "no sparse kernel runs it here" + (f" ({meant}: {refusal})" if refusal else "")
