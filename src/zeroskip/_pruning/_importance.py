"""How much the model's output depends on each output channel of each layer, from a few backward passes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroskip._compare import is_class_scores, prediction_rows
from zeroskip._errors import ZeroskipError
from zeroskip._layers import Layer
from zeroskip._progress import track
from zeroskip._pruning import _norms
from zeroskip._pruning._dataflow import Dataflow
from zeroskip._pruning._stepping import Run, Stage

_BATCHES = 4
_MOST_OUTPUTS = 2**29
"""A backward pass holds all of a batch's activations, so it is left out where the layers put out more."""
_FLOOR = 0.3
"""A few samples miss the channels that seldom fire, so each is granted this share of the mean."""
_TEMPERATURE = 2.0


def soft_chances(output: Any, rows: Tensor) -> Tensor | None:
    """Class probabilities, softened so that confident samples count too. None for other outputs."""
    return (rows.detach().float() / _TEMPERATURE).softmax(1) if is_class_scores(output, rows) else None


class Importance:
    """The diagonal of the Fisher information at each layer's output."""

    def __init__(self, stage: Stage, flow: Dataflow, batches: Sequence[Any]):
        self._stage, self._flow, self._batches = stage, flow, batches[:_BATCHES]
        self._fisher: dict[Layer, Tensor] = {}

    def rows(self, layer: Layer) -> Tensor:
        """Without gradients, channels count alike once their BatchNorm has scaled them."""
        norm, device = self._flow.tail(layer).norm, self._stage.device
        scale = _norms.gain(norm, device).square() if norm else torch.ones(len(layer.weight), device=device)
        fisher = self._fisher.get(layer)
        if fisher is None:
            return scale
        relative = fisher / (fisher / scale.clamp_min(1e-30)).mean()
        return relative + _FLOOR * scale if relative.isfinite().all() else scale

    def measure(self) -> None:
        """Does its work once."""
        batches, self._batches = self._batches, []
        stage = self._stage
        # The pass would also pin every weight that it fetches to the device.
        fetches = any(tensor.device != stage.device for tensor in stage.tensors.values())
        if fetches or sum(map(self._flow.outputs, stage.layers)) > _MOST_OUTPUTS:
            return
        generator = torch.Generator(stage.device).manual_seed(0)
        for batch in track(batches, "Weighing channels"):
            # Not every model can be differentiated, and real faults show again in the forward passes.
            with suppress(RuntimeError, ZeroskipError):
                self._backward(batch, generator)

    def _backward(self, batch: Any, generator: torch.Generator) -> None:
        anchor = torch.zeros((), device=self._stage.device, requires_grad=True)
        with torch.enable_grad(), Run(self._stage, batch, {}) as run:
            for operation in run.operations():
                if isinstance(operation.site, Layer):
                    result = run.execute()
                    result = result if result.requires_grad else result + anchor
                    result.register_hook(partial(_add_squares, self._fisher, operation.site))
                    run.answer(result)
            rows = prediction_rows(run.output, batch)
            # Noise whose covariance is the curvature of the KL divergence, or of the squared error.
            probe = torch.randn(rows.shape, generator=generator, device=rows.device)
            if (chances := soft_chances(run.output, rows)) is not None:
                probe *= chances.sqrt()
                probe -= chances * probe.sum(1, keepdim=True)
            torch.autograd.grad(rows, anchor, probe.to(rows.dtype))


def _add_squares(sums: dict[Layer, Tensor], layer: Layer, gradient: Tensor | None) -> None:
    if gradient is not None:
        squares = (gradient.movedim(-3, -1) if layer.kind == "conv2d" else gradient).float().square()
        sums[layer] = sums.get(layer, 0) + squares.unsqueeze(0).flatten(0, -2).sum(0)
