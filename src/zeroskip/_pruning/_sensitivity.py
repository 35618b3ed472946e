"""How much the model's output suffers when one layer alone is pruned, for each pattern and sparsity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroskip._compare import is_class_scores, prediction_rows
from zeroskip._layers import Layer
from zeroskip._patterns import Pattern, as_matrix, from_matrix
from zeroskip._progress import track
from zeroskip._pruning._importance import Importance
from zeroskip._pruning._knobs import K
from zeroskip._pruning._lockstep import Lane, visit
from zeroskip._pruning._masks import Selector, Target
from zeroskip._pruning._sequential import Changes, add_samples, owns_bias, pose
from zeroskip._pruning._solver import Moments
from zeroskip._pruning._stepping import Stage

_LEVELS = (0.25, 0.5, 0.7, 0.85, 0.95)
_TRIAL_LEVEL = 0.5
_TEST_ROWS = 4096


@dataclass(frozen=True)
class Curve:
    """The harm measured at a few sparsities. Between and beyond them it follows a power of the odds."""

    sparsities: Sequence[float]
    harms: Sequence[float]

    def at(self, sparsity: float) -> float:
        if len(self.sparsities) == 1:
            return self.harms[0]
        right = min(max(1, sum(known < sparsity for known in self.sparsities)), len(self.sparsities) - 1)
        x, x0, x1 = (math.log(s / (1 - s)) for s in (sparsity, *self.sparsities[right - 1 : right + 1]))
        y0, y1 = (math.log(max(harm, 1e-30)) for harm in self.harms[right - 1 : right + 1])
        return math.exp(min(y0 + (y1 - y0) * (x - x0) / (x1 - x0), 100))


Curves = dict[Pattern, Curve]


def survey(
    stage: Stage, importance: Importance, batches: Sequence[Any], patterns: Mapping[Layer, Sequence[Pattern]]
) -> dict[Layer, Curves]:
    """Each layer is pruned roughly at every level, and its own error is taken on samples outside that fit.

    One of those weights is then tried in the whole model, which tells how far the layer's errors carry.
    """
    trial = _Trial(stage, batches[: K["probe"]])
    curves = {}
    with visit(stage, batches, patterns, {}) as stops:
        for seed, (layer, lanes) in enumerate(track(stops, "Measuring sensitivity", len(patterns))):
            if found := _survey_layer(layer, lanes, seed, patterns[layer], importance, trial):
                curves[layer] = found
    return curves


def _survey_layer(
    layer: Layer,
    lanes: list[Lane],
    seed: int,
    patterns: Sequence[Pattern],
    importance: Importance,
    trial: "_Trial",
) -> Curves:
    norm = importance.flow.tail(layer).norm
    has_bias = owns_bias(layer, lanes[0])
    moments = [Moments(has_bias or norm is not None) for _ in range(layer.groups)]
    for lane in lanes[1:] or lanes:
        sampler = lane.sampler(seed)
        wanted = sampler.outputs(lane.own.run.execute())
        add_samples(
            moments,
            sampler.inputs(),
            wanted if has_bias or lane.operation.bias is None else wanted - lane.operation.bias.to(wanted),
        )
    test = lanes[0].sampler(seed).inputs()
    if not moments[0].count or not len(test):
        return {}
    test = test[:: math.ceil(len(test) / _TEST_ROWS)]
    mean = test.mean(0) * moments[0].centred
    tests, means = ([part.flatten(-2) for part in x.chunk(layer.groups, -1)] for x in (test - mean, mean))
    rows = importance.rows(layer)
    originals = as_matrix(layer.weight.to(rows)).chunk(layer.groups)
    sweeps = [
        problem.sweep([_ladder(problem.scores(), pattern, layer) for pattern in patterns])
        for problem in pose(layer, moments, rows)
    ]
    errors: dict[Pattern, list[float]] = {pattern: [] for pattern in patterns}
    reach = 0.0
    for pattern in patterns:
        for level in _levels(pattern):
            weights = [next(sweep) for sweep in sweeps]
            steps = [weight - original for weight, original in zip(weights, originals, strict=True)]
            squares = torch.cat([(x @ step.T).square().mean(0) for x, step in zip(tests, steps, strict=True)])
            errors[pattern].append(error := float(squares @ rows))
            if not reach and error > 0 and (level >= _TRIAL_LEVEL or pattern.fixed_sparsity):
                drift = torch.cat([step @ x for x, step in zip(means, steps, strict=True)])
                changes = Changes()
                changes.put_weight(layer, from_matrix(torch.cat(weights), layer.weight.shape))
                if has_bias:
                    bias = layer.module.get_parameter("bias")
                    changes.put(bias, bias.to(drift) - drift, layer.name)
                elif norm is not None and (centre := norm.module.running_mean) is not None:
                    changes.put(centre, centre.to(drift) + drift, norm.name)
                reach = trial.harm(changes) / error
                if K["sens"] == "fisher":
                    reach = float(squares @ importance._fisher[layer]) / error
    return {
        pattern: Curve(_levels(pattern), [(reach * x) ** K["power"] for x in errors[pattern]])
        for pattern in patterns
    }


def _levels(pattern: Pattern) -> Sequence[float]:
    return _LEVELS if pattern.fixed_sparsity is None else (pattern.fixed_sparsity,)


def _ladder(scores: Tensor, pattern: Pattern, layer: Layer) -> list[Selector]:
    middle = Selector(scores, Target(pattern, pattern.fixed_sparsity or _TRIAL_LEVEL), layer.weight.shape[1])
    return [middle.at(level) for level in _levels(pattern)]


class _Trial:
    """Measures how far a change moves the model's output: for logits, by the curvature of the KL divergence."""

    def __init__(self, stage: Stage, batches: Sequence[Any]):
        self.stage, self.batches = stage, batches
        self.references = []
        for batch in batches:
            output = stage.output(batch, {})
            rows = prediction_rows(output, batch).float()
            chances = (rows / K["temp"]).softmax(1) if is_class_scores(output, rows) else None
            self.references.append((rows, chances))

    def harm(self, changes: Changes) -> float:
        total = 0.0
        for batch, (wanted, chances) in zip(self.batches, self.references, strict=True):
            moved = (prediction_rows(self.stage.output(batch, changes.values), batch) - wanted).nan_to_num(
                0, 0, 0
            )
            if chances is not None:
                moved = (moved - (chances * moved).sum(1, keepdim=True)) * chances.sqrt()
            total += float(moved.square().sum())
        return total
