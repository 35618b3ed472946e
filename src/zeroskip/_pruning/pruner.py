"""`prune`: chooses each layer's target, prunes and reports. If anything fails, the model is as it was."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any, cast

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from zeroskip._errors import ZeroskipError
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.patterns import parse_pattern
from zeroskip._model.batches import Forward
from zeroskip._model.compare import Comparison
from zeroskip._model.copies import copy_model
from zeroskip._model.layers import Layer, check_model, find_layers
from zeroskip._model.quantized import is_quantized
from zeroskip._progress import track
from zeroskip._pruning.calibration import Calibration
from zeroskip._pruning.changes import Changes, Writer
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.importance import Importance
from zeroskip._pruning.masks import Target
from zeroskip._pruning.planner import DENSE, SpeedPlanner, Timings, plan_budget
from zeroskip._pruning.refinement import refinable, summary
from zeroskip._pruning.request import Request
from zeroskip._pruning.sensitivity import survey
from zeroskip._pruning.sequential import SequentialPruner, prune_by_magnitude
from zeroskip._pruning.setup import set_up
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.summary import PrunedLayer, PruneReport, judge
from zeroskip._pruning.targets import Names, Selection, unwrap
from zeroskip._pruning.threads import stopping_helpers

Measure = Callable[[nn.Module, Any], Timings]
"""Gets the dense model and a typical calibration batch, as the user gave it."""

_TIMING_NOISE = 0.97
_NOTHING_PRUNED = "No layer was pruned: each has a reason to stay dense. Name those to prune in `include`."


@stopping_helpers
def prune(
    model: nn.Module,
    request: Request,
    measure: Measure | None,
    calibration: Iterable[Any] | None = None,
    exclude: Names = (),
    include: Names = (),
    forward: Forward | None = None,
    device: torch.device | str | None = None,
) -> PruneReport:
    """The work behind `zeroskip.prune`, which explains the arguments. `measure` times kernels for "auto"."""
    model = unwrap(model)
    if is_quantized(model):
        raise ZeroskipError(
            f"{type(model).__name__} is quantized. Prune first, and then quantize. A fresh model that loads "
            "its state_dict() has its weights, and is not quantized."
        )
    check_model(model)
    with Writer(model) as writer:
        with set_up(model, calibration, forward, exclude, include, request.sparsity, device) as setup:
            stage, selection, data, flow = setup
            job = _Job(stage, request, selection)
            if data is None or flow is None:
                job.prune_without_data(writer)
            else:
                job.prune_with_data(flow, data, measure)
            report = job.finish(flow)
        if not job.selection.chosen:
            warnings.warn(_NOTHING_PRUNED, stacklevel=3)
        writer.write_all(job.changes.values, stage.model)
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
    timings: Timings | None = None

    def prune_without_data(self, writer: Writer) -> None:
        self.targets, self.changes.writer = self._given_targets(), writer
        for layer, target in track(self.targets.items(), "Pruning"):
            weight = prune_by_magnitude(layer, target, self.stage.device, self.request.time_limit)
            self.changes.put_weight(layer, weight)
        self.notes.append(
            "Accuracy was not measured, and pruning by magnitude alone usually ruins it. "
            "Pass `calibration`, or train on with zs.finetune or inside zs.hold_masks."
        )

    def prune_with_data(self, flow: Dataflow, data: Calibration, measure: Measure | None) -> None:
        refines = self.request.refine and self.request.method == "second-order"
        blocks, fit, checked = refinable(self.stage, flow, self.selection.chosen if refines else (), data)
        importance = Importance(self.stage, flow, fit, blocks)
        if (plan := self.request.plan) is not None:
            self.targets = {x: plan.get(x.name, DENSE) for x in self.selection.chosen if x in flow.calls}
        elif self.request.is_auto or self.request.budget:
            planner = self._speed_planner(flow, data, measure) if measure and self.request.is_auto else None
            self.targets = self._planned_targets(flow, importance, data, planner)
        else:
            self.targets = self._given_targets()
        pruner = SequentialPruner(
            self.stage, flow, importance, self.request, self.targets, self.changes, blocks
        )
        pruner.run(fit, checked)
        if pruner.refinements:
            self.notes.append(summary(pruner.refinements))
        self.remarks |= pruner.remarks
        self.comparison, self.errors = judge(self.stage, flow, data.held_out, self.changes.values)
        self.changes.reorder_channels()
        self.notes += data.notes(pruner.usage.least_share)
        if self.comparison is None:
            cause = "the model's output cannot be compared" if data.held_out else "there is no data to spare"
            self.notes.append(f"Agreement was not measured: {cause}.")

    def _given_targets(self) -> dict[Layer, Target]:
        targets = self.selection.targets(self.request.pattern, self.request.sparsity)
        return {layer: target for layer, target in targets.items() if target.sparsity}

    def _speed_planner(self, flow: Dataflow, data: Calibration, measure: Measure) -> SpeedPlanner:
        running = [layer for layer in self.selection.layers if layer in flow.calls]
        chosen = [layer for layer in self.selection.chosen if layer in flow.calls]
        timings = self.timings = measure(self.stage.model, data.typical)
        if self.request.candidates:
            timings = replace(timings, patterns=[parse_pattern(name) for name in self.request.candidates])
        planner, speedup = SpeedPlanner(timings, running, chosen), cast(float, self.request.speedup)
        if planner.best_speedup < speedup:
            raise ZeroskipError(
                f"a speed-up of {speedup:g} cannot be met: with every layer in its fastest pattern the model "
                f"would reach {planner.best_speedup:.2f} here, at a heavy cost in accuracy. Ask for less, or "
                "calibrate with batches as large as those that it will run on."
            )
        return planner

    def _planned_targets(
        self, flow: Dataflow, importance: Importance, data: Calibration, planner: SpeedPlanner | None
    ) -> dict[Layer, Target]:
        running = [layer for layer in self.selection.chosen if layer in flow.calls]
        if planner is None:
            pattern = parse_pattern(self.request.pattern)
            curves = survey(
                self.stage, flow, importance, data.fit, {layer: [pattern] for layer in running}, {}
            )
            multiplies = {layer: flow.multiplies(layer) for layer in running}
            plan = plan_budget(curves, multiplies, pattern, cast(float, self.request.sparsity))
        else:
            curves = survey(self.stage, flow, importance, data.fit, planner.patterns, {})
            limit = planner.baseline / cast(float, self.request.speedup)
            targets = planner.frontier(curves, {}).at_cost(limit).targets
            plan = {layer: targets.get(layer.name, DENSE) for layer in curves}
        for layer in self.selection.chosen:
            if layer not in flow.calls:
                self.remarks[layer] = "the calibration data does not reach it"
            elif planner is not None and layer not in planner.patterns:
                self.remarks[layer] = "no pattern is faster than dense"
            elif plan.get(layer, DENSE) == DENSE:
                self.remarks[layer] = "other layers lose less for the same gain"
        # A layer that stays dense is still refitted, and so repairs what the others lose.
        return {layer: plan.get(layer, DENSE) for layer in running}

    def finish(self, flow: Dataflow | None) -> PruneReport:
        layers, model = self.selection.layers, self.stage.model
        sizes = {layer: layer.weight.numel() for layer in layers}
        zeros = {x: 1 - count_nonzero(self.changes.weight(x)) / max(1, sizes[x]) for x in layers}
        rows = [self._row(list(parts), zeros) for _, parts in groupby(layers, lambda layer: layer.name)]
        self.changes.join_parts(self.stage)
        parameters = [self.changes.current(each) for each in model.parameters() if not each.is_meta]
        kept, total = sum(map(count_nonzero, parameters)), sum(x.numel() for x in parameters)
        speedup = None if self.timings is None else self._measured_speedup(self.timings)
        return PruneReport(
            rows,
            self.request.method,
            1 - kept / max(1, total),
            _weighted_mean(zeros, sizes),
            _weighted_mean(zeros, {layer: flow.multiplies(layer) for layer in layers}) if flow else None,
            speedup,
            self.comparison.agreement if self.comparison else None,
            self.comparison,
            _other_matrices(model),
            self.notes if self.selection.chosen else [_NOTHING_PRUNED],
        )

    def _row(self, parts: list[Layer], zeros: Mapping[Layer, float]) -> PrunedLayer:
        name, errors = parts[0].name, [self.errors[part] for part in parts if part in self.errors]
        remarks = [self.remarks[part] for part in parts if part in self.remarks]
        share = f" ({len(remarks)} of {len(parts)} parts)" if 0 < len(remarks) < len(parts) else ""
        return PrunedLayer(
            name,
            str(max((self.targets.get(part, DENSE) for part in parts), key=lambda x: x.sparsity).pattern),
            fmean(zeros[part] for part in parts),
            fmean(errors) if errors else None,
            self.selection.left_dense.get(name) or "; ".join(dict.fromkeys(remarks)) + share,
        )

    def _measured_speedup(self, timings: Timings) -> float:
        """The layers' times chose the plan, but only the whole model tells what it gains."""
        speedup = 1.0
        if timings.speedup_of and any(target.sparsity for target in self.targets.values()):
            values = {key: x.to(self.stage.tensors[key].device) for key, x in self.changes.values.items()}
            pruned = copy_model(self.stage.model, share_weights=True, values=values)
            speedup = timings.speedup_of(pruned)
        if speedup < _TIMING_NOISE * (wanted := cast(float, self.request.speedup)):
            self.notes.insert(0, f"That is short of the {wanted:g}x that its layers' times suggested.")
        return speedup


def _weighted_mean(values: Mapping[Layer, float], weights: Mapping[Layer, int]) -> float:
    return sum(values[layer] * weight for layer, weight in weights.items()) / max(1, sum(weights.values()))


def _other_matrices(model: nn.Module) -> dict[str, str]:
    weights = {id(layer.parameter) for layer in find_layers(model)}
    return {
        name: f"as {type(module).__name__} is no layer that can be pruned"
        for prefix, module in model.named_modules()
        if not isinstance(module, ParametrizationList)
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if sum(size > 1 for size in parameter.shape) > 1
        and (id(parameter) not in weights or isinstance(module, nn.Embedding))
    }
