"""Gathers what one layer's least-squares fit needs from the batches that wait at it."""

import torch
from torch import Tensor

from zeroskip._formats.patterns import as_matrix
from zeroskip._model.layers import Layer
from zeroskip._pruning import norms
from zeroskip._pruning.changes import Changes, check_finite
from zeroskip._pruning.coupled import CoupledProblem
from zeroskip._pruning.cursors import Cursor
from zeroskip._pruning.dataflow import Tail
from zeroskip._pruning.lockstep import Lane, each_call
from zeroskip._pruning.samples import Sampler
from zeroskip._pruning.solver import Moments, Problem

_OVERLAP = 3.0
"""The positions of one image are much alike, and so are the tokens of one text."""


class Regression:
    """From the inputs that a layer gets in the pruned model to the outputs that it gives in the dense one."""

    def __init__(self, layer: Layer, tail: Tail, lanes: list[Lane], changes: Changes):
        self.layer, self.tail = layer, tail
        bias = lanes[0].own.operation.bias
        own = layer.module._parameters.get(layer.attribute.replace("weight", "bias"))
        self.bias = bias if bias is own and tail.calls == 1 else None
        """The layer's own bias, if its one call adds it."""
        self.is_centred = self.bias is not None or tail.norm is not None
        self._moments = [Moments(self.is_centred) for _ in range(layer.groups)]
        self._repairs: Tensor | float = 0.0
        for lane in each_call(lanes, tail.calls):
            self._add(lane, changes)

    @property
    def count(self) -> int:
        return self._moments[0].count

    @property
    def shift(self) -> Tensor | float:
        """How far the mean of the wanted outputs lies from that of the dense layer's."""
        return self._repairs / self.count

    def problems(
        self, importance: Tensor, correlation: Tensor | None = None, of_tokens: bool = False
    ) -> list[Problem]:
        """One for each conv group. Only an ungrouped layer has a `correlation` between its rows."""
        groups = self.layer.groups
        weights = as_matrix(self.layer.weight.to(importance)).chunk(groups)
        overlap = _OVERLAP if self.layer.is_conv or of_tokens else 1.0
        parts = zip(weights, self._moments, importance.chunk(groups), strict=True)
        problems = [
            Problem(*part, overlap) if correlation is None else CoupledProblem(*part, overlap, correlation)
            for part in parts
        ]
        for problem in problems:
            check_finite(problem.hessian.diagonal(), self.layer.name)
            check_finite(problem.goal, self.layer.name)
        return problems

    def offsets(self, weights: list[Tensor]) -> Tensor:
        """The bias that goes with the conv groups' `weights`."""
        return torch.cat([part.offset(weight) for part, weight in zip(self._moments, weights, strict=True)])

    def _add(self, lane: Lane, changes: Changes) -> None:
        sampler = lane.sampler()
        if not len(sampler.rows):
            return
        # Where data is routed, the dense model may send other tokens here.
        twin = None if self.tail.is_routed else lane.dense_twin()
        operation = lane.own.operation
        wanted = sampler.outputs(twin.run.execute() if twin else lane.own.run.compute(operation))
        if self.bias is None and operation.bias is not None:
            wanted = wanted - changes.current(operation.bias).to(wanted)
        if twin and (repair := self._repair(lane.own, twin, sampler)) is not None:
            wanted, self._repairs = wanted + repair, self._repairs + repair.sum(0)
        groups = self.layer.groups
        parts = zip(self._moments, sampler.inputs().chunk(groups, 2), wanted.chunk(groups, 1), strict=True)
        for moments, x, y in parts:
            moments.add(x.flatten(1), y)

    def _repair(self, own: Cursor, twin: Cursor, sampler: Sampler) -> Tensor | None:
        """A layer whose output joins a residual stream can make up for that stream's error too."""
        if self.tail.residual is None:
            return None
        got, wanted = (cursor.tapped.pop(self.tail.residual, None) for cursor in (own, twin))
        size, device = sampler.total * len(self.layer.weight), sampler.rows.device
        if got is None or wanted is None or not got.numel() == wanted.numel() == size:
            return None
        missing = sampler.outputs(wanted.to(device)) - sampler.outputs(got.to(device))
        if self.tail.norm is None:
            return missing
        gain = norms.gain(self.tail.norm, missing.device)
        # Nearly a division by the gain; but a channel that its BatchNorm has switched off stays off.
        return missing * (gain / (gain.square() + 1e-2 * gain.square().median() + 1e-30))
