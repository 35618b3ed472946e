"""How much the model's output depends on each output channel of each layer, from a few backward passes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import main_output
from zeroskip._model.compare import is_class_scores, prediction_rows
from zeroskip._model.layers import EXPERTS, Layer
from zeroskip._progress import track
from zeroskip._pruning import norms
from zeroskip._pruning.dataflow import Dataflow
from zeroskip._pruning.stage import Block, Site, Stage
from zeroskip._pruning.stepping import Run

_BATCHES = 4
_COUPLED_BATCHES = 12
_MOST_COUPLED_ROWS = 2048
_MOST_COUPLED_INPUTS = 4096
_TRUST = 0.7
"""The correlations between channels are noisy, so they are shrunk by this factor."""
_MOST_OUTPUTS = 2**29
"""A backward pass holds all of a batch's activations, so it is left out where the layers put out more."""
_FLOOR = 0.3
"""A few samples miss the channels that seldom fire, so each is granted this share of the mean."""
_BLOCK_FLOOR = 0.1
_TEMPERATURE = 2.0


def soft_chances(output: Any, rows: Tensor, temperature: float = _TEMPERATURE) -> Tensor | None:
    """Class probabilities, softened so that confident samples count too. None for other outputs."""
    return (rows.detach().float() / temperature).softmax(1) if is_class_scores(output, rows) else None


class Importance:
    """The Fisher information at each layer's output: the whole matrix where that pays, else its diagonal."""

    def __init__(
        self,
        stage: Stage,
        flow: Dataflow,
        batches: Sequence[Any],
        refined: Mapping[Block, Sequence[Layer]] | None = None,
    ):
        self._stage, self._flow, self._blocks = stage, flow, refined or {}
        self._coupled = {
            x for x in stage.layers if x.is_conv and x.groups == 1 and len(x.weight) <= _MOST_COUPLED_ROWS
        }
        self._coupled |= {x for layers in self._blocks.values() for x in layers if _is_narrow(x)}
        self._batches = batches[: _COUPLED_BATCHES if len(self._coupled) > 1 else _BATCHES]
        self._fisher: dict[Site, Tensor] = {}

    def rows(self, layer: Layer) -> Tensor:
        """Without gradients, channels count alike once their BatchNorm has scaled them."""
        scale, fisher = self._scale(layer), self._fisher.get(layer)
        if fisher is None:
            return scale
        fisher = fisher.diagonal() if layer in self._coupled else fisher
        relative = fisher / (fisher / scale.clamp_min(1e-30)).mean()
        return relative + _FLOOR * scale if relative.isfinite().all() else scale

    def correlation(self, layer: Layer) -> Tensor | None:
        """How alike the errors of two channels act on the model's output. None where that is unknown."""
        fisher = self._fisher.get(layer)
        if fisher is None or layer not in self._coupled:
            return None
        rows = self.rows(layer)
        # The part of a channel's importance that is merely granted correlates with nothing.
        measured = (1 - _FLOOR * self._scale(layer) / rows.clamp_min(1e-30)).clamp_(0, 1)
        factor = (_TRUST * measured / fisher.diagonal().clamp_min(1e-30)).sqrt()
        correlation = (fisher * factor * factor.unsqueeze(1)).fill_diagonal_(1)
        return correlation if correlation.isfinite().all() else None

    def metric(self, block: Block) -> Tensor | None:
        """Errors of the block's output, times this matrix, are as large as their effect on the model's."""
        if (fisher := self._fisher.get(block)) is None:
            return None
        relative = fisher / fisher.diagonal().mean()
        relative.diagonal().add_(_BLOCK_FLOOR)
        factor, failed = torch.linalg.cholesky_ex(relative)
        return None if failed or not factor.isfinite().all() else factor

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
        with torch.enable_grad(), Run(self._stage, batch, {}, with_blocks=bool(self._blocks)) as run:
            for operation in run.operations():
                if isinstance(operation.site, Layer):
                    result = run.execute()
                    result = result if result.requires_grad else result + anchor
                    is_whole = operation.site in self._coupled
                    result.register_hook(partial(_add_squares, self._fisher, operation.site, is_whole))
                    run.answer(result)
                elif isinstance(block := operation.site, Block) and _has_narrow_gradient(operation.input):
                    operation.input.register_hook(partial(_add_squares, self._fisher, block, True))
            rows = prediction_rows(run.output, batch)
            # Noise whose covariance is the curvature of the KL divergence, or of the squared error.
            probe = torch.randn(rows.shape, generator=generator, device=rows.device)
            # A language model is unsure enough as it is.
            temperature = 1.0 if self._blocks and main_output(run.output).ndim == 3 else _TEMPERATURE
            if (chances := soft_chances(run.output, rows, temperature)) is not None:
                probe *= chances.sqrt()
                probe -= chances * probe.sum(1, keepdim=True)
            torch.autograd.grad(rows, anchor, probe.to(rows.dtype))


def _add_squares(sums: dict[Site, Tensor], site: Site, is_whole: bool, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    is_conv = isinstance(site, Layer) and site.is_conv
    if isinstance(site, Layer) and is_conv:
        gradient = gradient.movedim(1 - site.parameter.ndim, -1)
    rows = gradient.float().unsqueeze(0).flatten(0, -2)
    if is_whole and not is_conv:  # Or a few tokens would make up the whole matrix.
        rows = rows / rows.norm(dim=1, keepdim=True).sqrt().clamp_(min=1e-15)
    sums[site] = sums.get(site, 0) + (rows.T @ rows if is_whole else rows.square().sum(0))


def _is_narrow(layer: Layer) -> bool:
    """A transformer's other layers are too many and too wide to hold a matrix for each."""
    rows, inputs = layer.weight.shape[:2]
    is_plain = not layer.is_conv and not EXPERTS.search(layer.name)
    return is_plain and rows <= min(inputs, _MOST_COUPLED_ROWS) and inputs <= _MOST_COUPLED_INPUTS


def _has_narrow_gradient(output: Tensor | None) -> bool:
    return output is not None and output.requires_grad and 0 < output.shape[-1:].numel() <= _MOST_COUPLED_ROWS
