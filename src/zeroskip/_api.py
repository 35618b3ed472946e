"""The public verbs that work on a whole model."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._graph import acceleration, explanation
from zeroskip._io.loading import Placement, load_model
from zeroskip._io.saving import save_model
from zeroskip._layers import Model, check_model
from zeroskip._pruning._targets import unwrap


def accelerate(
    model: Model,
    example: Any,
    *,
    goal: str = "speed",
    tune_for: Iterable[Any] = (),
    cuda_graph: bool = False,
    inplace: bool = False,
) -> Model:
    """A model of the same class, with the same results, that skips the zeros in its weights. For inference.

    `example` is what the model is called with: a tensor, a tuple of arguments or a mapping of keyword
    arguments. Each layer's kernels are timed at its sizes, and at those of `tune_for`, which holds token
    counts or further examples. Other sizes work too.

    `goal="speed"` keeps each layer's fastest form, dense included. `goal="memory"` keeps every sparse layer
    packed, even where that is slower. `cuda_graph=True` replays the model as a CUDA graph. `model` is
    untouched unless `inplace=True`.
    """
    return acceleration.accelerate(cast(Model, unwrap(model)), example, goal, tune_for, cuda_graph, inplace)


def explain(model: nn.Module) -> explanation.Explanation:
    """For each layer of an accelerated model: its pattern, kernel, time against dense, size and why."""
    return explanation.explain(unwrap(model))


def to_dense(model: Model) -> Model:
    """A plain copy of an accelerated model, whose ordinary weights hold the zeros. It can be trained."""
    check_model(model)
    with torch.inference_mode(False):
        return acceleration.with_own_tensors(acceleration.plain_twin(model))


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a pruned or accelerated model as one safetensors file, with every sparse layer packed."""
    save_model(unwrap(model), _as_path(path))


def load(
    path: str | os.PathLike[str],
    model_or_factory: Model | Callable[[], Model],
    *,
    device: Placement = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """Loads what `save` wrote into a model, in place, or into the one that a factory builds.

    A factory's parameters are never allocated. A model that was saved accelerated comes back accelerated,
    tuned for its device, and one that was only pruned comes back plain. `device` may also map the names of
    modules to devices. `dtype` defaults to the file's.
    """
    given = unwrap(model_or_factory) if isinstance(model_or_factory, nn.Module) else model_or_factory
    loaded = load_model(_as_path(path), given, device, dtype)
    if loaded.record is not None:
        acceleration.accelerate_loaded(loaded.model, loaded.record, loaded.example, loaded.sizes)
    return cast(Model, loaded.model)


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ZeroskipError(f"the path must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()
