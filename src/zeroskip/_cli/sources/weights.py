"""Puts the checkpoint that a command names into a model."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from zeroskip._io.checkpoint import Checkpoint, open_checkpoint
from zeroskip._io.fitting import check_fit, keep_precision, without_wrapper
from zeroskip._model.layers import find_layers
from zeroskip._model.tensors import resolve_masks


def classifier_with_weights(build: Callable[..., nn.Module], path: Path) -> nn.Module:
    """Builds the model with as many classes as the checkpoint has, since fine-tuning changes that."""
    checkpoint, model = open_checkpoint(path), build()
    head = find_layers(model)[-1]
    stored = without_wrapper(checkpoint.state, model, path).get(f"{head.name}.weight")
    if stored is not None and stored.shape[1:] == head.weight.shape[1:] and len(stored) != len(head.weight):
        model = build(num_classes=len(stored))
    _load(model, checkpoint, path)
    return model


def load_weights(model: nn.Module, path: Path) -> None:
    resolve_masks(model)
    _load(model, open_checkpoint(path), path)


def _load(model: nn.Module, checkpoint: Checkpoint, path: Path) -> None:
    state = without_wrapper(checkpoint.state, model, path)
    check_fit(model, state, path)
    model.load_state_dict(state, strict=False)
    keep_precision(model, checkpoint)
