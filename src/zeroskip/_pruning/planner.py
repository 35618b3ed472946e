"""Shares a budget of multiplies or of time out between the layers, so that the model suffers least."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import Pattern
from zeroskip._model.layers import Layer
from zeroskip._progress import track
from zeroskip._pruning.masks import Target
from zeroskip._pruning.sensitivity import Curves

Costs = dict[Target, float]

DENSE = Target(Pattern("dense"), 0.0)

_MOST = 0.97
_CHOICES = 64
_TIMED_LEVELS = (0.25, 0.5, 0.9)


@dataclass(frozen=True)
class Timings:
    """What "auto" needs to know about the hardware. All times are in the same unit."""

    patterns: Sequence[Pattern]
    """The patterns that are worth trying here."""
    layer: Callable[[str, Pattern, float], float]
    """The named layer's time at a pattern and sparsity, "dense" included. Infinite where no kernel serves."""
    rest: float
    """The time of all that is not a layer."""
    speedup_of: Callable[[nn.Module], float]
    """Measures a pruned copy of the model, as a whole, against the dense one."""
    baseline: float | None = None
    """The time that a speed-up is counted from. By default, that of every layer dense plus the rest."""


class Option(NamedTuple):
    target: Target
    cost: float
    harm: float


def plan_budget(
    curves: Mapping[Layer, Curves], multiplies: Mapping[Layer, int], pattern: Pattern, sparsity: float
) -> dict[Layer, Target]:
    """Removes the share `sparsity` of these layers' multiplies."""
    costs = {}
    for layer in curves:
        shares = _sparsities(layer, pattern, step=None, most=max(_MOST, (1 + sparsity) / 2))
        targets = [DENSE, *(Target(pattern, share) for share in shares)]
        costs[layer] = {target: multiplies[layer] * (1 - target.sparsity) for target in targets}
    return _least_harmful(costs, curves, (1 - sparsity) * sum(multiplies[layer] for layer in curves))


def _least_harmful(
    costs: Mapping[Layer, Costs], curves: Mapping[Layer, Curves], limit: float
) -> dict[Layer, Target]:
    def harm(layer: Layer, target: Target) -> float:
        return 0.0 if target == DENSE else curves[layer][target.pattern].at(target.sparsity)

    menus = [[Option(x, cost, harm(layer, x)) for x, cost in costs[layer].items()] for layer in costs]
    return {layer: option.target for layer, option in zip(costs, allocate(menus, limit), strict=True)}


class SpeedPlanner:
    """Times the candidates first, so that a request that cannot be met fails before any costly work."""

    def __init__(self, timings: Timings, layers: Sequence[Layer], chosen: Sequence[Layer], speedup: float):
        self._parts = Counter(layer.name for layer in layers)
        self.dense = {layer: self._time(timings, layer, DENSE.pattern, 0.0) for layer in layers}
        # Only what pruning saves counts as a gain, even if the layers' times add up to less than the whole.
        self.all_dense = max(timings.rest + sum(self.dense.values()), timings.baseline or 0.0)
        self.baseline = timings.baseline or self.all_dense
        forms = {layer: self._faster_forms(timings, layer) for layer in track(chosen, "Timing patterns")}
        self.times = {layer: times for layer, times in forms.items() if times}
        self.wanted = self.baseline / speedup
        best = self.speedup({layer: min(times, key=times.__getitem__) for layer, times in self.times.items()})
        if best < speedup:
            raise ZeroskipError(
                f"a speed-up of {speedup:g} cannot be met: with every layer in its fastest pattern the model "
                f"would reach {best:.2f} here, at a heavy cost in accuracy. Ask for less, or calibrate with "
                "batches as large as those that it will run on."
            )

    @property
    def patterns(self) -> dict[Layer, list[Pattern]]:
        return {layer: list(dict.fromkeys(x.pattern for x in times)) for layer, times in self.times.items()}

    def plan(self, curves: Mapping[Layer, Curves]) -> dict[Layer, Target]:
        costs = {layer: {DENSE: self.dense[layer], **self.times[layer]} for layer in curves}
        fixed = self.all_dense - sum(self.dense[layer] for layer in curves)
        plan = _least_harmful(costs, curves, self.wanted - fixed)
        # The parts of a weight run as one, and so take one pattern.
        fastest = {x.name: plan[x] for x in sorted(plan, key=lambda x: -costs[x][plan[x]])}
        return {layer: fastest[layer.name] for layer in plan}

    def speedup(self, targets: Mapping[Layer, Target]) -> float:
        saved = sum(self.dense[layer] - self.times[layer][x] for layer, x in targets.items() if x != DENSE)
        return self.baseline / max(self.all_dense - saved, 1e-30)

    def _time(self, timings: Timings, layer: Layer, pattern: Pattern, sparsity: float) -> float:
        return timings.layer(layer.name, pattern, sparsity) / self._parts[layer.name]

    def _faster_forms(self, timings: Timings, layer: Layer) -> Costs:
        times = {}
        step = 32 if layer.weight[0].numel() >= 128 else 16
        for pattern in timings.patterns:
            shares = _sparsities(layer, pattern, step, most=_TIMED_LEVELS[-1])
            if not shares:
                continue
            # Timing is costly and time is near linear in the kept columns, so a few points are enough.
            known = {}
            for share in sorted({min(shares, key=lambda s: abs(s - level)) for level in _TIMED_LEVELS})[::-1]:
                known[share] = self._time(timings, layer, pattern, share)
                if known[share] >= self.dense[layer]:
                    break
            known = {share: time for share, time in sorted(known.items()) if math.isfinite(time)}
            for share in shares:
                if known and min(known) <= share <= max(known):
                    times[Target(pattern, share)] = float(np.interp(share, list(known), list(known.values())))
        return {target: time for target, time in times.items() if time < self.dense[layer]}


def allocate(menus: Sequence[Sequence[Option]], limit: float) -> list[Option]:
    """One option from each menu, for the least harm within the limit on cost; the cheapest if none fits.

    A common price on cost is raised until the choices fit. What is then left over buys the best single
    improvements.
    """

    def at_price(price: float) -> list[Option]:
        return [min(menu, key=lambda x: (x.harm + price * x.cost, x.cost)) for menu in menus]

    limit *= 1 + 1e-9
    low, high = -150.0, 150.0
    for _ in range(50):
        middle = (low + high) / 2
        fits = sum(option.cost for option in at_price(math.exp(middle))) <= limit
        low, high = (low, middle) if fits else (middle, high)
    chosen = at_price(math.exp(high))
    while True:
        slack = limit - sum(option.cost for option in chosen)
        gains = [
            (now.harm - option.harm, option.cost - now.cost, index, position)
            for index, (menu, now) in enumerate(zip(menus, chosen, strict=True))
            for position, option in enumerate(menu)
            if 0 < option.cost - now.cost <= slack and option.harm <= now.harm
        ]
        if not gains:
            return chosen
        *_, index, position = max(gains)
        chosen[index] = menus[index][position]


def _sparsities(layer: Layer, pattern: Pattern, step: int | None, most: float) -> list[float]:
    """The sparsities on offer. The vector kernels take kept columns 32 at a time, so others waste work."""
    if pattern.fixed_sparsity is not None:
        return [pattern.fixed_sparsity]
    if pattern.kind == "unstructured":
        return np.linspace(0, most, _CHOICES + 1)[1:].tolist()
    columns = layer.weight[0].numel()
    if step is None:
        step = next(step for step in (32, 16, 8, 4, 2, 1) if columns >= 16 * step or step == 1)
    kept = range(step, columns, step * max(1, columns // (step * _CHOICES)))
    return [1 - count / columns for count in reversed(kept) if 1 - count / columns <= most]
