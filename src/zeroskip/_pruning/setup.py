"""A model and its calibration data, made ready to be measured or pruned."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroskip._model.batches import Forward, evaluating, model_device, parse_device
from zeroskip._model.copies import without_device_map, without_live_masks, without_weight_norm
from zeroskip._model.layers import find_layers
from zeroskip._pruning.calibration import Calibration, gather
from zeroskip._pruning.changes import keeping_buffers
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.targets import Names, Selection, Sparsity, reusable, select_layers


class Setup(NamedTuple):
    stage: Stage
    """Its model is a twin around the same tensors."""
    selection: Selection
    data: Calibration | None
    flow: Dataflow | None


@contextmanager
def set_up(
    model: nn.Module,
    calibration: Iterable[Any] | None,
    forward: Forward | None,
    exclude: Names,
    include: Names = (),
    sparsity: Sparsity = None,
    device: torch.device | str | None = None,
) -> Iterator[Setup]:
    """Inside the block the twin is in eval mode, and afterwards its buffers are as they were."""
    exclude, include = reusable(exclude), reusable(include)
    with torch.inference_mode(False):
        twin = without_weight_norm(without_live_masks(without_device_map(model)))
        compute = model_device(twin) if device is None else parse_device(device)
        # Bad names and weights fail before any data is read.
        excluded = select_layers(twin, sparsity, exclude, include).excluded
        stage = Stage(twin, forward, compute, excluded)
    data = None if calibration is None else gather(calibration, opaque=forward is not None)
    with (
        torch.inference_mode(False),
        evaluating(twin),
        torch.autocast(compute.type, enabled=False),
        keeping_buffers(twin),
    ):
        flow = None if data is None else Dataflow(stage, data.fit[0])
        if data and flow and _correct_experts(stage, flow, model):
            flow = Dataflow(stage := Stage(twin, forward, compute, excluded), data.fit[0])
        selection = select_layers(twin, sparsity, exclude, include, flow.order() if flow else [])
        yield Setup(stage, selection.in_parts(stage.layers), data, flow)


def _correct_experts(stage: Stage, flow: Dataflow, model: nn.Module) -> bool:
    """Notes the experts that the run has shown to lie the other way round than was guessed, if any."""
    crossed = {x.name for x in stage.crossed} - {site.name for site in flow.calls}
    wrong = [x for x in find_layers(stage.model) if x.kind == "experts" and x.name in crossed]
    for layer, is_transposed in [(x, not x.is_transposed) for x in wrong]:
        path = layer.name if layer.attribute == "weight" else layer.name.rpartition(".")[0]
        for module in (layer.module, model.get_submodule(path)):
            replace(layer, module=module).note_transposed(is_transposed)
    return bool(wrong)
