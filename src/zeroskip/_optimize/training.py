"""The batches to fine-tune on, kept apart from those that judge."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import iterate_batches, model_dtype
from zeroskip._model.copies import copy_model
from zeroskip._model.scorer import check_batches
from zeroskip._optimize.arguments import Options
from zeroskip._optimize.data import read, seconds_of
from zeroskip._optimize.samples import fingerprints, take
from zeroskip._progress import length_of
from zeroskip._pruning import finetune

_PASSES_IN_A_STEP = 6
"""Forward and back, the teacher and the optimizer, against one pass forward."""


@dataclass(frozen=True)
class Training:
    """`finetune` takes it as its batches."""

    batches: Iterable[Any]
    opaque: bool
    step_seconds: float
    epochs: int
    judged: set[bytes] = field(default_factory=set)
    """The fingerprints of the samples to leave out."""
    most: int | None = None
    """Of the batches in an epoch."""

    def __iter__(self) -> Iterator[Any]:
        for batch in itertools.islice(iterate_batches(self.batches, "train"), self.most):
            prints = fingerprints(batch, self.opaque)
            unseen = [index for index, each in enumerate(prints) if each not in self.judged]
            if len(unseen) == len(prints):
                yield batch
            elif len(unseen) > 1:  # A BatchNorm cannot train on one sample.
                yield take(batch, unseen)

    def __len__(self) -> int:
        return self.most or len(self.batches)  # type: ignore[arg-type]

    @property
    def sampler(self) -> Any:
        return getattr(self.batches, "sampler", None)

    def within(self, seconds: float) -> "Training":
        """With fewer epochs or shorter ones, so that the learning rate's decay ends in time."""
        if seconds == math.inf:
            return self
        steps, length = max(1, int(seconds / self.step_seconds)), length_of(self.batches)
        if length is None:
            return replace(self, epochs=1, most=steps)
        epochs = min(self.epochs, math.ceil(steps / length))
        return replace(self, epochs=epochs, most=min(length, steps // epochs))


def checked_training(model: nn.Module, batches: Any, options: Options) -> tuple[Training, list[str]]:
    """Tries the first batch. What can be read only once is held, with a note if that is not all of it."""
    notes: list[str] = []
    forward = options.forward
    if isinstance(batches, Iterator | Tensor | Mapping):
        batches, notes = read(batches, "train", forward is not None)
    first, _ = read(
        list(itertools.islice(iterate_batches(batches, "train"), 1)), "train", forward is not None
    )
    if options.metric is None:
        check_batches(model, first, forward)
    step_seconds = _PASSES_IN_A_STEP * seconds_of(model, first[0], forward)
    training = Training(batches, forward is not None, step_seconds, options.epochs)
    try:
        train(
            copy_model(model), model, replace(training, batches=first, epochs=1), options, distributed=False
        )
    except ZeroskipError as error:
        raise ZeroskipError(f"the model cannot be trained on `train`: {error}") from error
    return training, notes


def train(
    model: nn.Module, teacher: nn.Module, training: Training, options: Options, *, distributed: bool
) -> None:
    """In place. A model in half precision is trained in float32 under autocast, and cast back."""
    dtype = model_dtype(model)
    is_half = dtype in (torch.float16, torch.bfloat16)
    dtypes = [each.dtype for each in (*model.parameters(), *model.buffers())]
    if is_half:
        model.float()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    with torch.inference_mode(False):
        finetune(
            model,
            training,
            teacher=teacher,
            epochs=training.epochs,
            lr=options.lr,
            forward=options.forward,
            autocast=dtype if is_half else None,
            distributed=distributed,
        )
    # One by one, since a model may keep a few tensors in float32 on purpose.
    for tensor, own in zip((*model.parameters(), *model.buffers()), dtypes, strict=True):
        tensor.data = tensor.data.to(own)
