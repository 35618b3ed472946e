"""Measures all that a search needs to plan for any budget."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from zeroskip._model.batches import Forward
from zeroskip._pruning.importance import Importance
from zeroskip._pruning.planner import Frontier, SpeedPlanner, Timings
from zeroskip._pruning.sensitivity import survey
from zeroskip._pruning.setup import set_up
from zeroskip._pruning.targets import Names
from zeroskip._pruning.threads import stopping_helpers


class Rounding(NamedTuple):
    """By name, of the layers that were timed in eight bits."""

    errors: Mapping[str, float]
    """Relative to the layer's product."""
    unrounded_times: Mapping[str, float]


@stopping_helpers
def chart(
    model: nn.Module,
    timings: Timings,
    rounding: Rounding,
    calibration: Iterable[Any],
    forward: Forward | None,
    exclude: Names,
    least_speedup: float,
) -> Frontier | None:
    """`model` is in floating point. None if no amount of pruning would gain `least_speedup`."""
    with set_up(model, calibration, forward, exclude) as (stage, selection, data, flow):
        assert data is not None
        assert flow is not None
        running, chosen = (
            [x for x in own if x in flow.calls] for own in (selection.layers, selection.chosen)
        )
        planner = SpeedPlanner(timings, running, chosen)
        if planner.best_speedup < least_speedup:
            return None
        patterns = {x: planner.patterns.get(x, []) for x in running if x.name in rounding.errors}
        patterns |= planner.patterns
        curves = survey(stage, flow, Importance(stage, flow, data.fit), data.fit, patterns, rounding.errors)
    return planner.frontier(curves, rounding.unrounded_times)
