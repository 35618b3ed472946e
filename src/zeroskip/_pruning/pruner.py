"""`prune`: all the work happens beside the model, which changes only once everything has succeeded."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import parse_pattern
from zeroskip._model.batches import Forward, evaluating, model_device, parse_device
from zeroskip._model.compare import Comparison
from zeroskip._model.layers import Layer, without_live_masks
from zeroskip._progress import track
from zeroskip._pruning.calibration import Calibration, gather
from zeroskip._pruning.changes import Changes
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.importance import Importance
from zeroskip._pruning.masks import Target
from zeroskip._pruning.planner import DENSE, SpeedPlanner, Timings, plan_budget
from zeroskip._pruning.request import Request
from zeroskip._pruning.sensitivity import survey
from zeroskip._pruning.sequential import SequentialPruner, prune_by_magnitude
from zeroskip._pruning.stepping import Stage
from zeroskip._pruning.summary import PrunedLayer, PruneReport, judge
from zeroskip._pruning.targets import Names, Selection, select_layers, unwrap
from zeroskip._pruning.threads import stopping_helpers

Measure = Callable[[nn.Module, Any], Timings]
"""Gets the dense model and the first calibration batch, as the user gave it."""

_NOTHING_PRUNED = "No layer was pruned: each has a reason to stay dense. Name those to prune in `include`."


@stopping_helpers
def prune(
    model: nn.Module,
    request: Request,
    measure: Measure,
    calibration: Iterable[Any] | None = None,
    exclude: Names = (),
    include: Names = (),
    forward: Forward | None = None,
    device: torch.device | str | None = None,
) -> PruneReport:
    """The work behind `zeroskip.prune`, which explains the arguments. `measure` times kernels for "auto"."""
    model, sparsity = unwrap(model), request.sparsity
    compute = model_device(model) if device is None else parse_device(device)
    select_layers(model, sparsity, exclude, include)  # Bad names and weights fail before any data is read.
    data = None if calibration is None else gather(calibration, opaque=forward is not None)
    twin = without_live_masks(model)
    with torch.inference_mode(False), evaluating(twin), torch.autocast(compute.type, enabled=False):
        stage = Stage(twin, forward, compute)
        flow = None if data is None else Dataflow(stage, data.fit[0])
        order = [site.name for site in flow.calls if isinstance(site, Layer)] if flow else []
        if flow and not order:
            raise ZeroskipError(
                "the calibration data reaches none of the model's Linear or Conv2d layers. A `forward` must "
                "call the model that it is given."
            )
        job = _Job(stage, request, select_layers(twin, sparsity, exclude, include, order))
        if data is None or flow is None:
            job.prune_without_data()
        else:
            job.prune_with_data(flow, data, measure)
        report = job.report(flow)
    if not job.selection.chosen:
        warnings.warn(_NOTHING_PRUNED, stacklevel=2)
    job.changes.apply(model, twin)
    return report


@dataclass
class _Job:
    stage: Stage
    request: Request
    selection: Selection
    targets: dict[Layer, Target] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)
    remarks: dict[Layer, str] = field(default_factory=dict)
    errors: dict[Layer, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    comparison: Comparison | None = None
    speedup: float | None = None

    def prune_without_data(self) -> None:
        self.targets = self._given_targets()
        for layer, target in track(self.targets.items(), "Pruning"):
            weight = prune_by_magnitude(layer, target, self.stage.device, self.request.time_limit)
            self.changes.put_weight(layer, weight)
        self.notes.append(
            "Accuracy was not measured, and pruning by magnitude alone usually ruins it. "
            "Pass `calibration`, or train on with zs.finetune or inside zs.hold_masks."
        )

    def prune_with_data(self, flow: Dataflow, data: Calibration, measure: Measure) -> None:
        importance = Importance(self.stage, flow, data.fit)
        if self.request.is_auto or self.request.budget:
            planner = self._speed_planner(flow, data, measure) if self.request.is_auto else None
            self.targets = self._planned_targets(flow, importance, data, planner)
        else:
            self.targets = self._given_targets()
        pruner = SequentialPruner(self.stage, flow, importance, self.request, self.targets, self.changes)
        pruner.run(data.fit)
        self.remarks |= pruner.remarks
        self.comparison, self.errors = judge(self.stage, flow, data.held_out, self.changes.values)
        self.changes.reorder_channels()
        if data.truncated:
            self.notes.append("The calibration data was too long to hold, so only its beginning was used.")
        if self.comparison is None:
            cause = "the model's output cannot be compared" if data.held_out else "there is no data to spare"
            self.notes.append(f"Agreement was not measured: {cause}.")

    def _given_targets(self) -> dict[Layer, Target]:
        targets = self.selection.targets(self.request.pattern, self.request.sparsity)
        return {layer: target for layer, target in targets.items() if target.sparsity}

    def _speed_planner(self, flow: Dataflow, data: Calibration, measure: Measure) -> SpeedPlanner:
        running = [layer for layer in self.selection.layers if layer in flow.calls]
        chosen = [layer for layer in self.selection.chosen if layer in flow.calls]
        timings = measure(self.stage.model, data.first)
        if self.request.candidates:
            timings = replace(timings, patterns=[parse_pattern(name) for name in self.request.candidates])
        return SpeedPlanner(timings, running, chosen, cast(float, self.request.speedup))

    def _planned_targets(
        self, flow: Dataflow, importance: Importance, data: Calibration, planner: SpeedPlanner | None
    ) -> dict[Layer, Target]:
        running = [layer for layer in self.selection.chosen if layer in flow.calls]
        if planner is None:
            pattern = parse_pattern(self.request.pattern)
            curves = survey(self.stage, flow, importance, data.fit, {layer: [pattern] for layer in running})
            multiplies = {layer: flow.multiplies(layer) for layer in running}
            plan = plan_budget(curves, multiplies, pattern, cast(float, self.request.sparsity))
        else:
            plan = planner.plan(survey(self.stage, flow, importance, data.fit, planner.patterns))
            self.speedup = planner.speedup(plan)
        for layer in self.selection.chosen:
            if layer not in flow.calls:
                self.remarks[layer] = "the calibration data does not reach it"
            elif planner is not None and layer not in planner.patterns:
                self.remarks[layer] = "no pattern is faster than dense"
            elif plan.get(layer, DENSE) == DENSE:
                self.remarks[layer] = "other layers lose less for the same gain"
        # A layer that stays dense is still refitted, and so repairs what the others lose.
        return {layer: plan.get(layer, DENSE) for layer in running}

    def report(self, flow: Dataflow | None) -> PruneReport:
        layers = self.selection.layers
        sizes = {layer: layer.weight.numel() for layer in layers}
        zeros = {x: 1 - int(self.changes.weight(x).count_nonzero()) / max(1, sizes[x]) for x in layers}
        rows = [
            PrunedLayer(
                layer.name,
                str(self.targets.get(layer, DENSE).pattern),
                zeros[layer],
                self.errors.get(layer),
                self.selection.left_dense.get(layer.name) or self.remarks.get(layer, ""),
            )
            for layer in layers
        ]
        return PruneReport(
            rows,
            self.request.method,
            _weighted_mean(zeros, sizes),
            _weighted_mean(zeros, {layer: flow.multiplies(layer) for layer in layers}) if flow else None,
            self.speedup,
            self.comparison.agreement if self.comparison else None,
            self.comparison,
            _other_matrices(self.stage),
            self.notes if self.selection.chosen else [_NOTHING_PRUNED],
        )


def _weighted_mean(values: Mapping[Layer, float], weights: Mapping[Layer, int]) -> float:
    return sum(values[layer] * weight for layer, weight in weights.items()) / max(1, sum(weights.values()))


def _other_matrices(stage: Stage) -> dict[str, str]:
    inside = {module for layer in stage.layers for module in layer.module.modules()}
    return {
        name: f"as {type(module).__name__} is not a Linear or Conv2d"
        for prefix, module in stage.model.named_modules()
        if module not in inside
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if sum(size > 1 for size in parameter.shape) > 1
    }
