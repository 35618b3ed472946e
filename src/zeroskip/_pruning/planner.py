"""Shares a budget of multiplies or of time out between the layers, so that the model suffers least."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from zeroskip._formats.patterns import Pattern
from zeroskip._model.layers import Layer
from zeroskip._progress import track
from zeroskip._pruning.masks import Target
from zeroskip._pruning.sensitivity import Curves

DENSE = Target(Pattern("dense"), 0.0)

_MOST = 0.97
_CHOICES = 64
_TIMED_LEVELS = (0.25, 0.5, 0.9)
_MARGIN = 0.95
"""A smaller gain in one layer may be the timer's noise."""


@dataclass(frozen=True)
class Timings:
    """What planning needs to know about the hardware. All times are in the same unit, which may be bytes."""

    patterns: Sequence[Pattern]
    """The patterns that are worth trying here."""
    layer: Callable[[str, Pattern, float], float]
    """The named layer's time at a pattern and sparsity, "dense" included. Infinite where no kernel serves."""
    rest: float
    """The time of all that is not a layer."""
    speedup_of: Callable[[nn.Module], float] | None = None
    """Measures a pruned copy of the model, as a whole, against the dense one."""
    baseline: float | None = None
    """The time that a speed-up is counted from. By default, that of every layer dense plus the rest."""


class Option(NamedTuple):
    target: Target
    cost: float
    harm: float
    is_rounded: bool = False


@dataclass(frozen=True)
class Plan:
    targets: dict[str, Target]
    """By name, of the layers that are pruned."""
    rounded: frozenset[str]
    cost: float
    """Of the whole model."""
    harm: float


@dataclass(frozen=True)
class Frontier:
    """The plans that do the least harm for their cost."""

    menus: dict[str, list[Option]]
    fixed: float
    """The cost of all that has no menu."""

    def at_cost(self, limit: float) -> Plan:
        return self._plan(allocate(list(self.menus.values()), limit - self.fixed))

    def at_harm(self, limit: float) -> Plan:
        def swapped(options: Sequence[Option]) -> list[Option]:
            return [each._replace(cost=each.harm, harm=each.cost) for each in options]

        return self._plan(swapped(allocate([swapped(menu) for menu in self.menus.values()], limit)))

    def unpruned(self, *, is_rounded: bool) -> Plan:
        return self._plan(
            [
                min(menu, key=lambda each: (each.target != DENSE, each.is_rounded != is_rounded))
                for menu in self.menus.values()
            ]
        )

    def without_zeros(self) -> "Frontier":
        menus = {name: [each for each in menu if each.target == DENSE] for name, menu in self.menus.items()}
        return Frontier(menus, self.fixed)

    def _plan(self, options: Sequence[Option]) -> Plan:
        chosen = dict(zip(self.menus, options, strict=True))
        return Plan(
            {name: each.target for name, each in chosen.items() if each.target != DENSE},
            frozenset(name for name, each in chosen.items() if each.is_rounded),
            self.fixed + sum(each.cost for each in options),
            sum(each.harm for each in options),
        )


def plan_budget(
    curves: Mapping[Layer, Curves], multiplies: Mapping[Layer, int], pattern: Pattern, sparsity: float
) -> dict[Layer, Target]:
    """Removes the share `sparsity` of these layers' multiplies."""
    menus = []
    for layer in curves:
        shares = _sparsities(layer, pattern, step=None, most=max(_MOST, (1 + sparsity) / 2))
        targets = [DENSE, *(Target(pattern, share) for share in shares)]
        menus.append(
            [Option(x, multiplies[layer] * (1 - x.sparsity), _harm(curves[layer], x)) for x in targets]
        )
    options = allocate(menus, (1 - sparsity) * sum(multiplies[layer] for layer in curves))
    return {layer: option.target for layer, option in zip(curves, options, strict=True)}


def _harm(curves: Curves, target: Target) -> float:
    return 0.0 if target == DENSE else curves.pruning[target.pattern].at(target.sparsity)


class SpeedPlanner:
    """Times the candidates first, so that where nothing can be gained no costly work follows.

    The parts of a weight run as one, and so share their name's times and its plan.
    """

    def __init__(self, timings: Timings, layers: Sequence[Layer], chosen: Sequence[Layer]):
        self.dense = {layer.name: timings.layer(layer.name, DENSE.pattern, 0.0) for layer in layers}
        # Only what pruning saves counts as a gain, even if the layers' times add up to less than the whole.
        self.all_dense = max(timings.rest + sum(self.dense.values()), timings.baseline or 0.0)
        self.baseline = timings.baseline or self.all_dense
        named = {layer.name: layer for layer in chosen}.values()
        forms = {layer.name: self._faster_forms(timings, layer) for layer in track(named, "Timing patterns")}
        self.times = {name: times for name, times in forms.items() if times}
        self.patterns = {
            layer: list(dict.fromkeys(target.pattern for target in self.times[layer.name]))
            for layer in chosen
            if layer.name in self.times
        }

    @property
    def best_speedup(self) -> float:
        saved = sum(self.dense[name] - min(times.values()) for name, times in self.times.items())
        return self.baseline / max(self.all_dense - saved, 1e-30)

    def frontier(self, curves: Mapping[Layer, Curves], unrounded: Mapping[str, float]) -> Frontier:
        """`unrounded` has the floating-point time of each layer that was timed in eight bits."""
        parts = defaultdict(list)
        for layer, own in curves.items():
            parts[layer.name].append(own)
        menus = {}
        for name, of_parts in parts.items():
            rounding = sum(each.rounding for each in of_parts)
            menus[name] = [Option(DENSE, unrounded[name], 0.0)] if name in unrounded else []
            for target, time in {DENSE: self.dense[name], **self.times.get(name, {})}.items():
                harm = rounding + sum(_harm(each, target) for each in of_parts)
                menus[name].append(Option(target, time, harm, name in unrounded))
        return Frontier(menus, self.all_dense - sum(self.dense[name] for name in menus))

    def _faster_forms(self, timings: Timings, layer: Layer) -> dict[Target, float]:
        times, limit = {}, _MARGIN * self.dense[layer.name]
        step = 32 if layer.weight[0].numel() >= 128 else 16
        for pattern in timings.patterns:
            shares = _sparsities(layer, pattern, step, most=_TIMED_LEVELS[-1])
            if not shares:
                continue
            # Timing is costly and time is near linear in the kept columns, so a few points are enough.
            known = {}
            for share in sorted({min(shares, key=lambda s: abs(s - level)) for level in _TIMED_LEVELS})[::-1]:
                known[share] = timings.layer(layer.name, pattern, share)
                if known[share] >= limit:
                    break
            known = {share: time for share, time in sorted(known.items()) if math.isfinite(time)}
            for share in shares:
                if known and min(known) <= share <= max(known):
                    times[Target(pattern, share)] = float(np.interp(share, list(known), list(known.values())))
        return {target: time for target, time in times.items() if time < limit}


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
