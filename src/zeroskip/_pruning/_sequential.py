"""Prunes with calibration data, layer after layer.

Each layer is fitted from the inputs that it gets in the pruned model to the outputs that it gives in the dense
one, so it also repairs what the layers before it lost.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._layers import Layer
from zeroskip._patterns import as_matrix, from_matrix
from zeroskip._progress import track
from zeroskip._pruning._channels import order_channels
from zeroskip._pruning._dataflow import Dataflow, Feeders, Tail
from zeroskip._pruning._importance import Importance, norm_gain
from zeroskip._pruning._knobs import K
from zeroskip._pruning._lockstep import Lane, visit
from zeroskip._pruning._masks import Selector, Target, kept_count, weight_mask
from zeroskip._pruning._shuffle import top_columns
from zeroskip._pruning._solver import Moments, Problem
from zeroskip._pruning._stepping import Norm, Stage

Method = Literal["second-order", "activation", "magnitude"]

_ANY_ROW_ORDER = ("2:4", "unstructured", "shuffled", "dense")


@dataclass
class Changes:
    """New values for tensors of the model, by their id. The model itself is untouched until they are applied."""

    values: dict[int, Tensor] = field(default_factory=dict)
    reorderings: list[tuple[Layer, Feeders, Tensor]] = field(default_factory=list)

    def put(self, tensor: Tensor, value: Tensor, name: str) -> None:
        value = value.to(tensor.device, tensor.dtype)
        if not value.isfinite().all():
            raise ZeroskipError(
                f"layer {name!r} overflows {tensor.dtype} on the calibration data. Check that the data is "
                "scaled as in training, or prune the model in float32."
            )
        self.values[id(tensor)] = value

    def put_weight(self, layer: Layer, weight: Tensor) -> None:
        self.put(layer.module.get_parameter("weight"), layer.oriented(weight), layer.name)

    def weight(self, layer: Layer) -> Tensor:
        stored = layer.module.get_parameter("weight")
        return layer.oriented(self.values.get(id(stored), stored).detach())

    def reorder_channels(self) -> None:
        """Moves the channels to the places that their masks were chosen for. The model computes the same."""
        for layer, feeders, order in self.reorderings:
            self.put_weight(layer, self.weight(layer)[:, order.to(layer.weight.device)])
            for feeder in feeders.layers:
                self.put_weight(feeder, self.weight(feeder)[order.to(feeder.weight.device)])
            for vector in feeders.vectors:
                self.values[id(vector)] = self.values.get(id(vector), vector).detach()[
                    order.to(vector.device)
                ]


def prune_by_magnitude(layer: Layer, target: Target, device: torch.device, time_limit: float) -> Tensor:
    weight = layer.weight.to(device)
    return torch.where(weight_mask(weight.abs(), target, layer.groups, time_limit), weight, 0)


@dataclass
class SequentialPruner:
    stage: Stage
    flow: Dataflow
    targets: Mapping[Layer, Target]
    method: Method
    importance: Importance | None
    permute: bool
    time_limit: float
    changes: Changes = field(default_factory=Changes)
    _shifts: dict[Norm, Tensor] = field(default_factory=dict)

    def run(self, batches: Sequence[Any]) -> set[Layer]:
        """Fills `changes`, and returns the layers that the data did not reach."""
        unreached = set(self.targets)
        # A BatchNorm that runs twice has no one set of statistics to match.
        norms = [
            site for site, calls in self.flow.calls.items() if isinstance(site, Norm) and len(calls) == 1
        ]
        refits = self.method == "second-order"
        taps = {mark for layer in self.targets if refits and (mark := self.flow.tail(layer).residual)}
        sites = [*self.targets, *norms]
        with visit(
            self.stage, batches, sites, self.changes.values, with_dense=refits or bool(norms), taps=taps
        ) as stops:
            for step, (site, lanes) in enumerate(track(stops, "Pruning", len(sites))):
                if isinstance(site, Norm):
                    self._match_statistics(site, lanes)
                elif self._prune(site, lanes, step):
                    unreached.remove(site)
        for layer in unreached:
            self._prune_by_magnitude(layer)
        return unreached

    def _prune(self, layer: Layer, lanes: list[Lane], seed: int) -> bool:
        target = self.targets[layer]
        if self.method == "magnitude":
            self._prune_by_magnitude(layer)
            return True
        # What a layer sees in one of its calls says too little about the others to move its weights.
        if self.method == "activation" or len(self.flow.calls.get(layer, ())) > 1:
            return not target.sparsity or self._prune_by_activation(layer, lanes, seed)
        if not target.sparsity and not (self.changes.values and K["refit"]):
            self._drop_taps(layer, lanes)
            return True
        return self._refit(layer, lanes, seed)

    def _drop_taps(self, layer: Layer, lanes: list[Lane]) -> None:
        for lane in lanes:
            for cursor in (lane.own, lane.dense_twin()):
                if cursor is not None and (mark := self.flow.tail(layer).residual):
                    cursor.tapped.pop(mark, None)

    def _prune_by_magnitude(self, layer: Layer) -> None:
        if (target := self.targets[layer]).sparsity:
            self.changes.put_weight(
                layer, prune_by_magnitude(layer, target, self.stage.device, self.time_limit)
            )

    def _prune_by_activation(self, layer: Layer, lanes: list[Lane], seed: int) -> bool:
        target, weight = self.targets[layer], layer.weight.to(self.stage.device)
        energy = torch.stack([lane.sampler(seed).inputs().square().sum(0) for lane in lanes]).sum(0)
        check_finite(energy, layer)
        if not energy.any():
            return False
        sizes = torch.stack([part.flatten() for part in energy.sqrt().chunk(layer.groups, 1)])
        scores = as_matrix(weight).abs() * sizes.repeat_interleave(len(weight) // layer.groups, 0)
        if (
            target.pattern.kind == "unstructured"
        ):  # Row by row, since these scores do not compare across rows.
            kept = from_matrix(
                top_columns(scores, kept_count(scores.shape[1], target.sparsity)), weight.shape
            )
        else:
            kept = weight_mask(from_matrix(scores, weight.shape), target, layer.groups, self.time_limit)
        self.changes.put_weight(layer, torch.where(kept, weight, 0))
        return True

    def _refit(self, layer: Layer, lanes: list[Lane], seed: int) -> bool:
        assert self.importance is not None
        tail = self.flow.tail(layer)
        has_bias = owns_bias(layer, lanes[0])
        moments = [Moments(has_bias or tail.norm is not None) for _ in range(layer.groups)]
        shifts = []
        for lane in lanes:
            inputs, wanted, shift, weights = self._samples(layer, tail, lane, seed)
            add_samples(moments, inputs, wanted, weights)
            shifts.append(shift)
        if not moments[0].count:
            return False
        problems = pose(layer, moments, self.importance.rows(layer))
        parts = [self._solve(layer, problem) for problem in problems]
        self.changes.put_weight(layer, from_matrix(torch.cat(parts), layer.weight.shape))
        if has_bias:
            offsets = [part.offset(weight) for part, weight in zip(moments, parts, strict=True)]
            self.changes.put(layer.module.get_parameter("bias"), torch.cat(offsets), layer.name)
        if tail.norm is not None:
            self._shifts[tail.norm] = torch.stack(shifts).sum(0) / moments[0].count
        return True

    def _samples(self, layer: Layer, tail: Tail, lane: Lane, seed: int) -> tuple[Any, ...]:
        """The layer's inputs, the outputs wanted of it, and the sum of what they add to the dense outputs."""
        sampler, twin = lane.sampler(seed), lane.dense_twin()
        operation = lane.operation
        wanted = sampler.outputs(twin.run.execute() if twin else lane.own.run.compute(operation))
        if not owns_bias(layer, lane) and (foreign := operation.bias) is not None:
            wanted = wanted - self.changes.values.get(id(foreign), foreign).to(wanted)
        shift = torch.zeros(wanted.shape[1], device=wanted.device)
        if tail.residual is not None:
            own, dense = (
                cursor.tapped.pop(tail.residual, None) if cursor else None for cursor in (lane.own, twin)
            )
            if (
                own is not None
                and dense is not None
                and own.numel() == dense.numel() == sampler.total * len(shift)
            ):
                # The layer's output joins a residual stream, so it can make up for that stream's error too.
                missing = (sampler.outputs(dense) - sampler.outputs(own)) * K["residual"]
                if tail.norm is not None:
                    gain = norm_gain(tail.norm, wanted.device)
                    # A channel that its BatchNorm has switched off must stay off.
                    missing *= gain / (gain.square() + 1e-2 * gain.square().median() + 1e-30)
                wanted, shift = wanted + missing, missing.sum(0)
        weights = None
        if K["sw"] and (w := self.importance.positions.get((layer, lane.index))) is not None:
            w = w[sampler.rows]
            weights = (w / w.mean().clamp_min(1e-30)) ** K["sw"] + 0.1
        return sampler.inputs(), wanted, shift, weights

    def _solve(self, layer: Layer, problem: Problem) -> Tensor:
        target, channels = self.targets[layer], layer.weight.shape[1]
        if not target.sparsity:
            return problem.solve_dense()
        feeders = self._free_feeders(layer)
        if feeders is None:
            return problem.solve(
                Selector(problem.scores(), target, channels, self.time_limit / 6 / layer.groups)
            )
        order = order_channels(problem.scores().reshape(-1, channels), self.time_limit)
        columns = torch.arange(len(problem.scale), device=order.device).view(-1, channels)[:, order].flatten()
        problem.reorder(columns)
        self.changes.reorderings.append((layer, feeders, order))
        return problem.solve(Selector(problem.scores(), target, channels))[:, columns.argsort()]

    def _free_feeders(self, layer: Layer) -> Feeders | None:
        """The feeders of a 2:4 layer, if they may be reordered. An excluded layer is never touched."""
        channels = layer.weight.shape[1]
        if not self.permute or self.targets[layer].pattern.kind != "2:4" or channels % 4 or channels < 8:
            return None
        feeders = self.flow.feeders(layer)
        if feeders is None or not all(feeder in self.targets for feeder in feeders.layers):
            return None
        return (
            feeders if all(self.targets[x].pattern.kind in _ANY_ROW_ORDER for x in feeders.layers) else None
        )

    def _match_statistics(self, norm: Norm, lanes: list[Lane]) -> None:
        """Gives the BatchNorm's output the mean and variance that it has in the dense model on the same data.

        Taking the data's own statistics instead would also adapt the model to those few samples.
        """
        pairs = [
            (lane, twin.run.pending) for lane in lanes if (twin := lane.dense_twin()) and twin.run.pending
        ]
        module = norm.module
        if not self.changes.values or not pairs or module.running_mean is None or module.running_var is None:
            return
        own_mean, own_variance = _statistics([lane.operation.input for lane, _ in pairs])
        dense_mean, dense_variance = _statistics([twin.input for _, twin in pairs])
        mean, variance = module.running_mean.to(own_mean), module.running_var.to(own_mean) + module.eps
        ratio = ((own_variance + module.eps) / (dense_variance + module.eps)).clamp(0.01, 100) ** K["var"]
        wanted_mean = dense_mean + self._shifts.pop(norm, 0)
        self.changes.put(module.running_mean, own_mean - (wanted_mean - mean) * ratio.sqrt(), norm.name)
        self.changes.put(module.running_var, (variance * ratio - module.eps).clamp(min=0), norm.name)


def owns_bias(layer: Layer, lane: Lane) -> bool:
    """Whether the call adds the layer's own bias parameter, which can then be refitted."""
    return lane.operation.bias is not None and lane.operation.bias is layer.module._parameters.get("bias")


def add_samples(
    moments: list[Moments], inputs: Tensor, wanted: Tensor, weights: Tensor | None = None
) -> None:
    """Deals [samples, taps, channels] and [samples, outputs] out to the conv groups."""
    if len(inputs):
        for part, x, y in zip(
            moments, inputs.chunk(len(moments), 2), wanted.chunk(len(moments), 1), strict=True
        ):
            part.add(x.flatten(1), y, weights)


def pose(layer: Layer, moments: list[Moments], importance: Tensor) -> list[Problem]:
    """One problem for each conv group."""
    weights = as_matrix(layer.weight.to(importance)).chunk(layer.groups)
    problems = [
        Problem(*parts) for parts in zip(weights, moments, importance.chunk(layer.groups), strict=True)
    ]
    for problem in problems:
        check_finite(problem.hessian.diagonal(), layer)
        check_finite(problem.goal, layer)
    return problems


def check_finite(values: Tensor, layer: Layer) -> None:
    if not values.isfinite().all():
        raise ZeroskipError(
            f"the calibration data gives NaN or infinity at layer {layer.name!r}. Check that it is scaled as in "
            "training, or prune the model in float32."
        )


def _statistics(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel."""
    rows = [x.movedim(1, -1).flatten(0, -2) for x in maps]
    count = sum(map(len, rows))
    mean = torch.stack([part.sum(0, dtype=torch.float32) for part in rows]).sum(0) / count
    return mean, torch.stack([(part - mean).square_().sum(0) for part in rows]).sum(0) / count
