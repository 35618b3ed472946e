"""`quantize`: chooses the layers, rounds them and reports. If anything fails, the model is as it was."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import Forward, evaluating, model_device, parse_device
from zeroskip._model.compare import Comparison, Tally
from zeroskip._model.copies import copy_model, without_device_map, without_live_masks
from zeroskip._model.layers import Layer, check_model, find_layers, tied_weights
from zeroskip._model.quantized import attach, detach, is_quantized, quantization_of, round_in_parents
from zeroskip._model.rounding import Precision, Quantization
from zeroskip._model.shortcuts import Shortcut, attach_shortcuts, detach_shortcuts, shortcuts_of
from zeroskip._model.ties import untying
from zeroskip._progress import track
from zeroskip._pruning.calibration import gather
from zeroskip._pruning.changes import Writer, keeping_buffers
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.quantize_report import QuantizedLayer, QuantizeReport
from zeroskip._pruning.sequential_rounding import SequentialRounder
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.stepping import output_of
from zeroskip._pruning.targets import Names, Selection, reusable, select_rounded_layers
from zeroskip._pruning.threads import stopping_helpers

_NOTHING_ROUNDED = "No layer was quantized: the report gives each one's reason. `include` overrides some."
_OUTLIERS = (
    "Without calibration, int8 can cost a trained model several points of accuracy or percent of perplexity, "
    "as a few channels of its inputs dwarf the rest. Pass `calibration`, or check it with zs.compare."
)
_LARGE = 2**20
"""Weights. Outlier channels are a trait of large models."""
_NOT_MEASURED = (
    "Accuracy was not measured. Pass `calibration`: it evens out outlier channels, and lets "
    "a CNN stay in eight bits between its layers."
)


@stopping_helpers
def quantize(
    model: nn.Module,
    precision: Precision,
    calibration: Iterable[Any] | None,
    exclude: Names,
    include: Names,
    forward: Forward | None,
    device: torch.device | str | None,
) -> QuantizeReport:
    """The work behind `zeroskip.quantize`, which explains the arguments."""
    check_model(model)
    exclude, include = reusable(exclude), reusable(include)
    with untying(model, _included_ties(model, exclude, include)), Writer(model) as writer:
        return _quantize(model, precision, calibration, exclude, include, forward, device, writer)


def _included_ties(model: nn.Module, exclude: Names, include: Names) -> set[str]:
    """Rounding these in place would change the other modules that read them."""
    if not (include and tied_weights(model)):
        return set()
    twin = without_live_masks(without_device_map(model))
    return {x.name for x in select_rounded_layers(twin, exclude, include).chosen} & tied_weights(twin).keys()


def _quantize(
    model: nn.Module,
    precision: Precision,
    calibration: Iterable[Any] | None,
    exclude: Names,
    include: Names,
    forward: Forward | None,
    device: torch.device | str | None,
    writer: Writer,
) -> QuantizeReport:
    with torch.inference_mode(False):
        twin = _in_floating_point(without_live_masks(without_device_map(model)))
        # Bad names and weights fail before any data is read.
        selection = select_rounded_layers(twin, exclude, include)
        compute = model_device(model) if device is None else parse_device(device)
        stage = Stage(twin, forward, compute, selection.excluded)
    earlier = _earlier(model)
    data = None if calibration is None else gather(calibration, opaque=forward is not None)
    with (
        torch.inference_mode(False),
        evaluating(twin),
        torch.autocast(stage.device.type, enabled=False),
        keeping_buffers(twin),
    ):
        flow = None if data is None else Dataflow(stage, data.fit[0], with_modules=True)
        if flow is not None:
            selection = select_rounded_layers(twin, exclude, include, flow.order())
        rounder = SequentialRounder(stage, precision, selection.in_parts(stage.layers).chosen)
        if data is not None and flow is not None:
            rounder.fit(flow, data.fit, selection.excluded)
        else:
            rounder.changes.writer = writer
        rounder.round_the_rest("" if data is None else "no calibration data was seen to enter it")
        rounder.changes.join_parts(stage)
        quantizations = earlier | _joined(rounder)
        shortcuts = [x for x in shortcuts_of(model) if x.path in selection.excluded] + rounder.shortcuts
        comparison = None
        if data is not None and data.held_out and selection.chosen:
            comparison = _judge(stage, rounder, quantizations, shortcuts, data.held_out)
    report = _report(selection, rounder, quantizations, comparison, calibrated=data is not None)
    report.shortcuts = len(shortcuts)
    if data is not None:
        report.notes += data.notes(rounder.usage.least_share)
    if not selection.chosen:
        warnings.warn(_NOTHING_ROUNDED, stacklevel=5)
    elif data is None and precision == "int8" and _size(selection) >= _LARGE:
        warnings.warn(_OUTLIERS, stacklevel=5)
    writer.write_all(rounder.changes.values, twin)
    _install(model, quantizations, shortcuts)
    return report


def _in_floating_point(model: nn.Module) -> nn.Module:
    """The model itself, or a copy around the same tensors that rounds nothing."""
    if is_quantized(model):
        for layer in find_layers(model := copy_model(model, share_tensors=True)):
            detach(layer)
        detach_shortcuts(model)
        round_in_parents(model)
    return model


def _size(selection: Selection) -> int:
    return sum(layer.parameter.numel() for layer in selection.chosen)


def _earlier(model: nn.Module) -> dict[str, Quantization]:
    return {layer.name: own for layer in find_layers(model) if (own := quantization_of(layer)) is not None}


def _joined(rounder: SequentialRounder) -> dict[str, Quantization]:
    """By the name of the layer. Its parts have the same input scales."""
    joined = {}
    for name, parts in groupby(rounder.layers, lambda layer: layer.name):
        own = [rounder.quantizations[part] for part in parts]
        joined[name] = replace(own[0], scales=torch.cat([each.scales for each in own]))
    return joined


def _install(model: nn.Module, quantizations: Mapping[str, Quantization], shortcuts: list[Shortcut]) -> None:
    for layer in find_layers(model):
        if layer.name in quantizations:
            attach(layer, quantizations[layer.name])
    attach_shortcuts(model, shortcuts)
    round_in_parents(model)


def _judge(
    stage: Stage,
    rounder: SequentialRounder,
    quantizations: Mapping[str, Quantization],
    shortcuts: list[Shortcut],
    batches: Sequence[Any],
) -> Comparison | None:
    """None if the model cannot be copied, or its outputs do not pair up."""
    tally = Tally(stage.model)
    try:
        rounded = copy_model(stage.model, share_tensors=True, values=rounder.changes.values)
    except ZeroskipError:
        return None
    _install(rounded, quantizations, shortcuts)
    stages = stage, Stage(rounded, stage.forward, stage.device)
    for batch in track(batches, "Judging"):
        with tally.pairing.watching():
            outputs = [output_of(each, batch, {}) for each in stages]
        try:
            tally.add(batch, *outputs)
        except ZeroskipError:
            return None
    if not tally.outputs:
        return None
    comparison = tally.result()
    comparison.advice = comparison.advise(
        "Quantize the model again from its floating-point weights, with more calibration data or with the "
        "layers of the largest error in `exclude`.",
        "Or train through the rounding with zs.finetune(model, batches, {}).",
    )
    return comparison


def _report(
    selection: Selection,
    rounder: SequentialRounder,
    quantizations: Mapping[str, Quantization],
    comparison: Comparison | None,
    calibrated: bool,
) -> QuantizeReport:
    sizes = {layer.name: layer.parameter.numel() for layer in selection.layers}
    parts = {name: list(own) for name, own in groupby(rounder.layers, lambda layer: layer.name)}
    rows = [
        _row(name, quantizations.get(name), parts.get(name, []), rounder, selection.left_dense.get(name))
        for name in sizes
    ]
    notes = []
    if not selection.chosen:
        notes.append(_NOTHING_ROUNDED)
    elif not calibrated:
        notes.append("Accuracy was not measured." if rounder.precision == "int8-weights" else _NOT_MEASURED)
    elif comparison is None:
        notes.append("Agreement was not measured: there is no data to spare, or no output to compare.")
    return QuantizeReport(
        rows,
        rounder.precision,
        "second-order" if calibrated else "nearest",
        sum(sizes[name] for name in quantizations) / max(1, sum(sizes.values())),
        0,
        comparison.agreement if comparison else None,
        comparison,
        notes,
    )


def _row(
    name: str, own: Quantization | None, parts: list[Layer], rounder: SequentialRounder, reason: str | None
) -> QuantizedLayer:
    if own is None:
        return QuantizedLayer(name, "float", "float", None, reason or "")
    errors = [rounder.errors[part] for part in parts if part in rounder.errors]
    remarks = dict.fromkeys(rounder.remarks[part] for part in parts if part in rounder.remarks)
    return QuantizedLayer(
        name,
        own.precision,
        "float" if own.precision == "int8-weights" else "static" if own.is_static else "dynamic",
        fmean(errors) if errors else None,
        f"quantized before; {reason}" if reason else "; ".join(remarks),
    )
