"""Finds a batch's labels, reads them in any of their usual forms, and takes them out of a model's way."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import inputs_of, tensors_in

IGNORED = -100
_VOID = 255
"""What segmentation maps hold where no class applies."""
_KEYS = ("labels", "label")
_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds"}


class LabelError(ZeroskipError):
    """The labels do not fit the model."""


def without_labels(model: nn.Module, batch: Any) -> Any:
    """The batch as the model is called with it at inference: a tensor or a mapping that asks for no loss."""
    inputs = inputs_of(batch)
    if not isinstance(inputs, Mapping):
        return inputs if isinstance(inputs, Tensor) else batch
    required = [name for name, x in _parameters(model).items() if x.default is x.empty]
    kept = {key: value for key, value in inputs.items() if key not in _KEYS or key in required}
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    labels = next((x for x in labels_of(batch) if x.ndim > 1 and x.shape[1] > 1), None)
    if not has_decoder or labels is None or kept.keys() & _DECODER_INPUTS:
        return kept
    if (shifted := _decoder_inputs(model, labels)) is None:
        return dict(inputs)  # Only the model knows how to make them of its labels.
    return kept | {"decoder_input_ids": shifted.to(next(tensors_in(inputs)).device)}


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor | None:
    if labels.is_floating_point():
        return None
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels.long())
    if (start := getattr(model.config, "decoder_start_token_id", None)) is None:
        return None
    shifted = F.pad(labels[:, :-1].long(), (1, 0), value=start)
    return shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)


def may_read_labels(model: nn.Module, batch: Any) -> bool:
    """Whether the model may use the labels for more than a loss. Those of transformers do not."""
    inputs, parameters = inputs_of(batch), _parameters(model)
    if hasattr(model, "config") and hasattr(model, "save_pretrained"):
        return False
    takes_any = not parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return takes_any or (isinstance(inputs, Mapping) and any(x in parameters for x in _KEYS if x in inputs))


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(model.forward).parameters
    except ValueError:  # A traced module has no signature.
        return {}


def labels_of(batch: Any) -> list[Tensor]:
    """All in a batch that may be its labels, the likeliest first."""
    items = list(batch) if isinstance(batch, tuple | list) else [batch]
    named = [x[key] for x in items if isinstance(x, Mapping) for key in _KEYS if x.get(key) is not None]
    found = []
    for value in named or items[1:]:
        if isinstance(value, Tensor | np.ndarray | np.number | list | tuple | int):
            with suppress(TypeError, ValueError, RuntimeError):  # File names, or a detector's targets.
                found.append(torch.atleast_1d(torch.as_tensor(value)).detach().cpu())
    return found


def read_classes(batch: Any, grid: tuple[int, ...], width: int, samples: int) -> Tensor | None:
    """The class of each prediction in an output of [*grid, width], flat. None if no labels are classes."""
    faults = []
    first = next(tensors_in(batch), torch.empty(0))
    for labels in labels_of(batch):
        try:
            if (classes := _classes(labels, grid, width, samples)) is not None:
                return classes
        except LabelError as fault:
            if labels.ndim < 2 or labels.shape != first.shape:  # Otherwise a second input, such as a mask.
                faults.append(fault)
    if faults:
        raise faults[0]
    return None


def _classes(labels: Tensor, grid: tuple[int, ...], width: int, samples: int) -> Tensor | None:
    count = math.prod(grid)
    if width > 1 and labels.ndim > 1 and labels.numel() == count * width:
        rows = (labels if labels.shape[:-1] == grid else labels.movedim(1, -1)).reshape(count, width).float()
        return rows.argmax(1) if (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all() else None
    if labels.is_complex() or (labels.is_floating_point() and not labels.equal(labels.round())):
        return None
    if len(grid) == 3 and labels.numel() != count and labels.ndim > 2 and labels.numel():
        maps = labels.reshape(-1, 1, *labels.shape[-2:]).float()
        labels = F.interpolate(maps, grid[1:], mode="nearest-exact")  # The logits are coarser than the image.
    if labels.numel() != count:
        if labels.numel() == samples:
            return None  # They describe whole samples, and the output their parts.
        raise LabelError(
            f"a batch has labels of shape {list(labels.shape)} for {count} predictions. Give one label for "
            f"each, with {IGNORED} where there is none, or leave the labels out."
        )
    classes = labels.long().flatten()
    if len(grid) > 2 and width <= _VOID:
        classes = classes.masked_fill(classes == _VOID, IGNORED)
    outside = classes[(classes != IGNORED) & ((classes < 0) | (classes >= max(width, 2)))]
    if len(outside) and width > 1:
        raise LabelError(
            f"a batch has the label {int(outside[0])}, and the model scores {width} classes. Number them "
            f"from 0 to {width - 1}, with {IGNORED} where there is none. If its output is no class scores, "
            "leave the labels out."
        )
    return None if len(outside) else classes
