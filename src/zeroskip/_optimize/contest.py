"""Accelerates, scores and times one model after another, and keeps the best that is within the budget."""

import gc
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from zeroskip import _api
from zeroskip._graph.observation import repeating
from zeroskip._model.agreement import repeatable
from zeroskip._model.batches import example_arguments, model_device
from zeroskip._model.copies import copy_model
from zeroskip._model.layers import find_layers
from zeroskip._model.scores import Score
from zeroskip._optimize.arguments import Options
from zeroskip._optimize.report import Recipe
from zeroskip._runtime.timer import race

_LEAST_GAIN = 1.02
"""Less may be the timer's noise, and is not worth any accuracy."""
_RACE_SECONDS = 0.5
_INDUCTOR_MINUTES = 3
"""It may take a minute for each recipe, and cannot be interrupted."""


class Judge(Protocol):
    def score(self, model: nn.Module) -> Score: ...


class Contest:
    """It opens with the given model, accelerated, which stands until another beats it."""

    def __init__(self, dense: nn.Module, example: Any, judge: Judge, options: Options) -> None:
        self._example, self._judge, self._options = example, judge, options
        self._feed, self._device = repeating(example_arguments(example)), model_device(dense)
        start = time.monotonic()
        self.fast = self.accelerated(copy_model(dense))
        self.seconds_to_accelerate = time.monotonic() - start
        self.dense_microseconds, microseconds = self._race([copy_model(dense, share_weights=True), self.fast])
        self.best = self._recipe("fusion alone", self.fast, microseconds)
        self.recipes = [self.best]

    def enter(self, name: str, model: nn.Module) -> Recipe:
        """It takes `model` over. Each is timed against the best so far, so a busy spell harms both alike."""
        fast = self.accelerated(model)
        self.recipes.append(recipe := self._recipe(name, fast, self.microseconds_of(fast)))
        is_needed = self.best.score.drop > self._options.max_drop
        if recipe.is_within_budget and (is_needed or self.beats(recipe, self.best)):
            self.fast, self.best = fast, recipe
        del fast, model
        gc.collect()  # Traced graphs are cycles.
        return recipe

    def cost(self, recipe: Recipe) -> float:
        return recipe.microseconds if self._options.goal == "speed" else recipe.bytes

    def beats(self, recipe: Recipe, other: Recipe) -> bool:
        return _LEAST_GAIN * self.cost(recipe) < self.cost(other)

    def accelerated(self, model: nn.Module) -> nn.Module:
        options = self._options
        compiles = options.compile and (options.minutes or math.inf) >= _INDUCTOR_MINUTES
        return _api.accelerate(
            model,
            self._example,
            goal=options.goal,
            cuda_graph=options.cuda_graph,
            compile=compiles,
            inplace=True,
        )

    def microseconds_of(self, fast: nn.Module) -> float:
        of_best, own = self._race([self.fast, fast])
        return self.best.microseconds * own / of_best

    def _race(self, models: Sequence[nn.Module]) -> list[float]:
        with repeatable(), torch.no_grad():
            return race([partial(self._feed, model) for model in models], self._device, _RACE_SECONDS)

    def _recipe(self, name: str, fast: nn.Module, microseconds: float) -> Recipe:
        explanation = _api.explain(fast)
        # An input of another shape may make a layer keep a further arrangement of its weight.
        score = self._judge.score(copy_model(fast) if self._options.goal == "memory" else fast)
        sizes = {layer.name: layer.parameter.numel() for layer in find_layers(fast)}
        zeros = sum(sizes[x.name] * x.sparsity for x in explanation.layers if x.sparsity > 0)
        return Recipe(
            name,
            next((layer.precision for layer in explanation.layers if layer.precision), None),
            zeros / max(1, sum(sizes.values())),
            microseconds,
            self.dense_microseconds / microseconds,
            explanation.bytes,
            score,
            is_within_budget=score.bound <= self._options.max_drop,
        )
