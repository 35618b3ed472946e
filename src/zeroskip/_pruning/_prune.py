"""`prune`: all the work happens beside the model, which changes only once everything has succeeded."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from zeroskip._batches import Forward, evaluating, model_device
from zeroskip._compare import Comparison
from zeroskip._errors import ZeroskipError
from zeroskip._layers import Layer, copy_model, live_masks, resolve_masks
from zeroskip._patterns import parse_pattern
from zeroskip._progress import track
from zeroskip._pruning._calibration import Calibration, gather
from zeroskip._pruning._dataflow import Dataflow
from zeroskip._pruning._importance import Importance
from zeroskip._pruning._masks import SEARCH_SECONDS, Target
from zeroskip._pruning._planner import DENSE, SpeedPlanner, Timings, plan_budget
from zeroskip._pruning._request import Request, parse_device
from zeroskip._pruning._sensitivity import survey
from zeroskip._pruning._sequential import Changes, Method, SequentialPruner, prune_by_magnitude
from zeroskip._pruning._stepping import Stage
from zeroskip._pruning._summary import PrunedLayer, PruneReport, judge
from zeroskip._pruning._targets import Names, Selection, Sparsity, select_layers, unwrap

Measure = Callable[[nn.Module, Any], Timings]
"""Gets the dense model and the first calibration batch, as the user gave it."""


def prune(
    model: nn.Module,
    pattern: str,
    sparsity: Sparsity = None,
    *,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    exclude: Names = (),
    include: Names = (),
    budget: bool = False,
    speedup: float | None = None,
    forward: Forward | None = None,
    device: torch.device | str | None = None,
    permute: bool = True,
    time_limit: float = SEARCH_SECONDS,
    measure: Measure | None = None,
) -> PruneReport:
    """Prunes the model's Linear and conv layers in place, and leaves plain weights that hold zeros.

    If it fails, the model is as it was.

    Args:
        model: any module. The first and last layers, tied weights and depthwise convs stay dense.
        pattern: "unstructured", "2:4", "vector:V", "shuffled:V", "block:V", "V:2:M" or "auto".
        sparsity: the share of zeros in each layer, or a dict of shares by layer name.
        calibration: batches of typical inputs. One sample in eight is kept out of the fit, for the report.
        method: "second-order" (the default with calibration data), "activation" or "magnitude".
        exclude: names of layers, or of modules around them, that stay untouched. Wildcards work.
        include: names of layers to prune although they would stay dense by default.
        budget: takes `sparsity` as a share of all the pruned layers' multiplies, and shares it out by each
            layer's sensitivity.
        speedup: what "auto" aims for, on batches like the first one of `calibration`.
        forward: `lambda model, batch: output`, for batches that the model does not take as they are.
        device: where to compute. Weights are fetched one layer at a time, and the model stays where it is.
        permute: lets "second-order" reorder hidden channels so that 2:4 keeps more.
        time_limit: the seconds that each layer's search for a row or channel order may take.
        measure: times the kernels for "auto".
    """
    model = unwrap(model)
    request = Request(pattern, sparsity, speedup, budget, calibration is not None)
    chosen_method = request.method(method)
    compute = model_device(model) if device is None else parse_device(device)
    select_layers(model, sparsity, exclude, include)  # Bad names and weights fail before any data is read.
    data = None if calibration is None else gather(calibration, opaque=forward is not None)
    twin = model
    if any(live_masks(module) for module in model.modules()):
        twin = copy_model(model, share_tensors=True)
        resolve_masks(twin)
    with torch.inference_mode(False), evaluating(twin), torch.autocast(compute.type, enabled=False):
        stage = Stage(twin, forward, compute)
        flow = None if data is None else _watch(stage, data)
        order = [site.name for site in flow.calls if isinstance(site, Layer)] if flow else []
        job = _Job(stage, request, chosen_method, select_layers(twin, sparsity, exclude, include, order))
        if data is None or flow is None:
            job.prune_without_data(time_limit)
        else:
            job.prune_with_data(flow, data, measure, permute, time_limit)
        report = job.report(flow)
    if not job.selection.chosen:
        warnings.warn(_NOTHING_PRUNED, stacklevel=2)
    _apply(model, twin, job.changes.values)
    return report


_NOTHING_PRUNED = "No layer was pruned: each has a reason to stay dense. Name those to prune in `include`."


def _watch(stage: Stage, data: Calibration) -> Dataflow:
    flow = Dataflow(stage, data.fit[0])
    if not any(isinstance(site, Layer) for site in flow.calls):
        raise ZeroskipError(
            "the calibration data reaches none of the model's Linear or Conv2d layers. A `forward` must call "
            "the model that it is given."
        )
    return flow


@dataclass
class _Job:
    stage: Stage
    request: Request
    method: Method
    selection: Selection
    targets: dict[Layer, Target] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)
    remarks: dict[Layer, str] = field(default_factory=dict)
    errors: dict[Layer, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    comparison: Comparison | None = None
    speedup: float | None = None

    def prune_without_data(self, time_limit: float) -> None:
        self.targets = self._given_targets()
        for layer, target in track(self.targets.items(), "Pruning"):
            self.changes.put_weight(layer, prune_by_magnitude(layer, target, self.stage.device, time_limit))
        self.notes.append(
            "Accuracy was not measured, and pruning by magnitude alone usually ruins it. Pass `calibration`, or "
            "train on with zs.finetune or inside zs.hold_masks."
        )

    def prune_with_data(
        self, flow: Dataflow, data: Calibration, measure: Measure | None, permute: bool, time_limit: float
    ) -> None:
        planner = self._speed_planner(flow, data, measure) if self.request.is_auto else None
        plans = planner is not None or self.request.budget
        importance = Importance(self.stage, flow, data.fit if plans or self.method == "second-order" else [])
        self.targets = (
            self._planned_targets(flow, importance, data, planner) if plans else self._given_targets()
        )
        pruner = SequentialPruner(
            self.stage, flow, self.targets, self.method, importance, permute, time_limit, self.changes
        )
        for layer in pruner.run(data.fit):
            self.remarks[layer] = "by magnitude: the calibration data does not reach it"
        for layer in self.targets:
            if self.method == "second-order" and len(flow.calls.get(layer, ())) > 1:
                self.remarks.setdefault(layer, "not refitted: it runs more than once")
        self.comparison, self.errors = judge(self.stage, flow, data.held_out, self.changes.values)
        self.changes.reorder_channels()
        self.remarks |= {layer: "input channels reordered" for layer, *_ in self.changes.reorderings}
        if data.truncated:
            self.notes.append("The calibration data was too long to hold, so only its beginning was used.")
        if self.comparison is None:
            cause = "the model's output cannot be compared" if data.held_out else "there is no data to spare"
            self.notes.append(f"Agreement was not measured: {cause}.")

    def _given_targets(self) -> dict[Layer, Target]:
        targets = self.selection.targets(self.request.pattern, self.request.sparsity)
        return {layer: target for layer, target in targets.items() if target.sparsity}

    def _speed_planner(self, flow: Dataflow, data: Calibration, measure: Measure | None) -> SpeedPlanner:
        if measure is None:
            raise ZeroskipError(
                "the pattern 'auto' needs the kernels' times. Call it through zeroskip.prune."
            )
        running = [layer for layer in self.selection.layers if layer in flow.calls]
        chosen = [layer for layer in self.selection.chosen if layer in flow.calls]
        return SpeedPlanner(
            measure(self.stage.model, data.first), running, chosen, cast(float, self.request.speedup)
        )

    def _planned_targets(
        self, flow: Dataflow, importance: Importance, data: Calibration, planner: SpeedPlanner | None
    ) -> dict[Layer, Target]:
        running = [layer for layer in self.selection.chosen if layer in flow.calls]
        if planner is None:
            pattern = parse_pattern(self.request.pattern)
            curves = survey(self.stage, importance, data.fit, {layer: [pattern] for layer in running})
            multiplies = {layer: flow.multiplies(layer) for layer in running}
            plan = plan_budget(curves, multiplies, pattern, cast(float, self.request.sparsity))
        else:
            plan = planner.plan(survey(self.stage, importance, data.fit, planner.patterns))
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
        zeros = {x: 1 - int(self._weight(x).count_nonzero()) / max(1, x.weight.numel()) for x in layers}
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
            self.method,
            _weighted_mean(zeros, {layer: layer.weight.numel() for layer in layers}),
            _weighted_mean(zeros, {layer: flow.multiplies(layer) for layer in layers}) if flow else None,
            self.speedup,
            self.comparison.agreement if self.comparison else None,
            self.comparison,
            _other_matrices(self.stage),
            self.notes if self.selection.chosen else [_NOTHING_PRUNED],
        )

    def _weight(self, layer: Layer) -> Tensor:
        return self.changes.weight(layer) if layer.is_plain else layer.weight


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


def _apply(model: nn.Module, twin: nn.Module, values: dict[int, Tensor]) -> None:
    """Writes the new values into the model's own tensors, so that optimizers and ties keep working."""
    named = itertools.chain(twin.named_parameters(), twin.named_buffers())
    for name, tensor in named:
        if id(tensor) in values:
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            if attribute in live_masks(module):
                resolve_masks(module)
            stored = getattr(module, attribute)
            with torch.inference_mode(stored.is_inference()), torch.no_grad():
                stored.copy_(values.pop(id(tensor)))
