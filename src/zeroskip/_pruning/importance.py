"""How much the model's output depends on each output channel of each layer, from a few backward passes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.compare import is_class_scores, prediction_rows
from zeroskip._model.layers import Layer
from zeroskip._progress import track
from zeroskip._pruning import norms
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.stage import Stage
from zeroskip._pruning.stepping import Run

_BATCHES = 4
_COUPLED_BATCHES = 12
_MOST_COUPLED_ROWS = 2048
_TRUST = 0.7
"""The correlations between channels are noisy, so they are shrunk by this factor."""
_MOST_OUTPUTS = 2**29
"""A backward pass holds all of a batch's activations, so it is left out where the layers put out more."""
_FLOOR = 0.3
"""A few samples miss the channels that seldom fire, so each is granted this share of the mean."""
_TEMPERATURE = 2.0


def soft_chances(output: Any, rows: Tensor) -> Tensor | None:
    """Class probabilities, softened so that confident samples count too. None for other outputs."""
    return (rows.detach().float() / _TEMPERATURE).softmax(1) if is_class_scores(output, rows) else None


class Importance:
    """The Fisher information at each layer's output: whole for convs of moderate width, else its diagonal."""

    def __init__(self, stage: Stage, flow: Dataflow, batches: Sequence[Any]):
        self._stage, self._flow = stage, flow
        self._batches = batches[: _COUPLED_BATCHES if sum(map(_is_coupled, stage.layers)) > 1 else _BATCHES]
        self._fisher: dict[Layer, Tensor] = {}

    def rows(self, layer: Layer) -> Tensor:
        """Without gradients, channels count alike once their BatchNorm has scaled them."""
        scale, fisher = self._scale(layer), self._fisher.get(layer)
        if fisher is None:
            return scale
        fisher = fisher.diagonal() if _is_coupled(layer) else fisher
        relative = fisher / (fisher / scale.clamp_min(1e-30)).mean()
        return relative + _FLOOR * scale if relative.isfinite().all() else scale

    def correlation(self, layer: Layer) -> Tensor | None:
        """How alike the errors of two channels act on the model's output. None where that is unknown."""
        fisher = self._fisher.get(layer)
        if fisher is None or not _is_coupled(layer):
            return None
        rows = self.rows(layer)
        # The part of a channel's importance that is merely granted correlates with nothing.
        measured = (1 - _FLOOR * self._scale(layer) / rows.clamp_min(1e-30)).clamp_(0, 1)
        factor = (_TRUST * measured / fisher.diagonal().clamp_min(1e-30)).sqrt()
        correlation = (fisher * factor * factor.unsqueeze(1)).fill_diagonal_(1)
        return correlation if correlation.isfinite().all() else None

    def _scale(self, layer: Layer) -> Tensor:
        norm, device = self._flow.tail(layer).norm, self._stage.device
        return norms.gain(norm, device).square() if norm else torch.ones(len(layer.weight), device=device)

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
        rows = (gradient.movedim(1 - layer.parameter.ndim, -1) if layer.is_conv else gradient).float()
        rows = rows.unsqueeze(0).flatten(0, -2)
        sums[layer] = sums.get(layer, 0) + (rows.T @ rows if _is_coupled(layer) else rows.square().sum(0))


def _is_coupled(layer: Layer) -> bool:
    """A transformer's layers are too many and too wide to hold a matrix for each."""
    return layer.is_conv and layer.groups == 1 and len(layer.weight) <= _MOST_COUPLED_ROWS
