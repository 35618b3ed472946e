"""The arguments of `optimize`, checked before any long work."""

import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._graph.observation import feeding, run_example
from zeroskip._model.batches import Forward, example_arguments, model_device, model_dtype, move, run_batch
from zeroskip._model.labels import without_labels

Metric = Callable[[nn.Module], float]


@dataclass(frozen=True)
class Options:
    max_drop: float
    metric: Metric | None
    goal: str
    minutes: float | None
    forward: Forward | None
    exclude: list[str]
    epochs: int
    lr: float | None
    cuda_graph: bool | None
    compile: bool

    def __post_init__(self) -> None:
        check_limits(self.max_drop, self.minutes)
        if self.goal not in ("speed", "memory"):
            raise ZeroskipError(f"unknown goal {self.goal!r}. Use 'speed' or 'memory'.")
        for name, form in (("metric", "model: float"), ("forward", "model, batch: output")):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ZeroskipError(f"{name} is {value!r}. It must be a function: lambda {form}.")
        if not isinstance(self.epochs, int) or self.epochs < 1:
            raise ZeroskipError(f"epochs is {self.epochs!r}. It must be a whole number, 1 or more.")
        if self.lr is not None and not (_is_finite(self.lr) and self.lr > 0):
            raise ZeroskipError(f"lr is {self.lr!r}. It must be a positive number, or None.")


def check_limits(max_drop: Any, minutes: Any) -> None:
    if not _is_finite(max_drop) or max_drop < 0:
        raise ZeroskipError(f"max_drop is {max_drop!r}. It must be a number, 0 or more: 1.0 is one point.")
    if minutes is not None and not (_is_finite(minutes) and minutes > 0):
        raise ZeroskipError(f"minutes is {minutes!r}. It must be a positive number, or be left out.")


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def checked_example(model: nn.Module, example: Any, batch: Any, forward: Forward | None) -> Any:
    """What to tune for, on the model's device and in its dtype. By default it is the input of `batch`."""
    if example is None:
        example = without_labels(model, batch) if forward is None else _what_is_passed(model, batch, forward)
    example = move(example, model_device(model), model_dtype(model) if forward is None else None)
    feed = feeding(example_arguments(example))
    try:
        run_example(model, feed)
    except Exception as error:
        raise ZeroskipError(
            f"the model fails on the example: {type(error).__name__}: {error}. Pass as `example` what the "
            "model is called with, without labels: a tensor, a tuple of arguments or a mapping of them."
        ) from error
    return example


def _what_is_passed(model: nn.Module, batch: Any, forward: Forward) -> Any:
    calls = []
    hook = model.register_forward_pre_hook(lambda _, *arguments: calls.append(arguments), with_kwargs=True)
    with hook, torch.no_grad():
        run_batch(model, batch, forward)
    if not calls:
        raise ZeroskipError(
            "`forward` never calls the model itself, so there is no call to make faster. Pass the part that "
            "it does call, or a module whose forward() does what it does."
        )
    args, kwargs = calls[0]
    if args and kwargs:
        return inspect.signature(model.forward).bind_partial(*args).arguments | kwargs
    return args or kwargs
