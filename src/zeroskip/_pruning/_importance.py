"""How much the model's output depends on each output channel of each layer, from a few backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zeroskip._compare import is_class_scores, prediction_rows
from zeroskip._layers import Layer
from zeroskip._progress import track
from zeroskip._pruning._dataflow import Dataflow
from zeroskip._pruning._knobs import K
from zeroskip._pruning._stepping import Norm, Run, Stage


def norm_gain(norm: Norm, device: torch.device) -> Tensor:
    """The factor by which a BatchNorm multiplies each channel."""
    module = norm.module
    assert module.running_var is not None
    gain = (module.running_var.to(device, torch.float32) + module.eps).rsqrt()
    return gain if module.weight is None else gain * module.weight.to(gain)


class Importance:
    def __init__(self, stage: Stage, flow: Dataflow, batches: Sequence[Any]):
        self.stage, self.flow = stage, flow
        self._fisher: dict[Layer, Tensor] = {}
        self.positions: dict[tuple[Layer, int], Tensor] = {}
        generator = torch.Generator().manual_seed(0)
        for index, batch in enumerate(track(batches[: K["fisher"]], "Weighing channels")):
            self._backward(index, batch, generator)

    def rows(self, layer: Layer) -> Tensor:
        norm = self.flow.tail(layer).norm
        device = self.stage.device
        gain = (
            torch.ones(len(layer.weight), device=device) if norm is None else norm_gain(norm, device).square()
        )
        fisher = self._fisher.get(layer)
        if fisher is None or not fisher.isfinite().all() or not fisher.any():
            return gain
        typical = (fisher / gain.clamp_min(1e-30)).mean()
        return fisher / typical + K["tau"] * gain

    def _backward(self, index: int, batch: Any, generator: torch.Generator) -> None:
        anchor = torch.zeros((), device=self.stage.device, requires_grad=True)
        with torch.enable_grad(), Run(self.stage, batch, {}) as run:
            for operation in run.operations():
                if isinstance(layer := operation.site, Layer):
                    result = run.execute()
                    result = result if result.requires_grad else result + anchor
                    result.register_hook(lambda gradient, layer=layer: self._add(layer, index, gradient))
                    run.answer(result)
            rows = prediction_rows(run.output, batch)
            probe = torch.randn(rows.shape, generator=generator).to(rows.device)
            if is_class_scores(run.output, rows):
                chances = (rows.detach().float() / K["temp"]).softmax(1)
                probe *= chances.sqrt()
                probe -= chances * probe.sum(1, keepdim=True)
            torch.autograd.grad(rows, anchor, probe.to(rows.dtype))

    def _add(self, layer: Layer, index: int, gradient: Tensor) -> None:
        squares = (
            (gradient.movedim(-3, -1) if layer.kind == "conv2d" else gradient).float().square().flatten(0, -2)
        )
        self._fisher[layer] = self._fisher.get(layer, 0) + squares.sum(0)
        if K["sw"]:
            self.positions[layer, index] = squares @ (
                1 / (self._fisher[layer] + 1e-3 * self._fisher[layer].mean() + 1e-30)
            )
