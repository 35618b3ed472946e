"""A ready training loop that holds the masks, with optional distillation."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import AdamW, Optimizer

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import (
    Forward,
    evaluating,
    iterate_batches,
    main_output,
    model_device,
    model_dtype,
    move,
    run_batch,
)
from zeroskip._model.compare import is_class_scores, prediction_rows
from zeroskip._model.layers import check_model
from zeroskip._progress import length_of, track
from zeroskip._pruning.hold import hold_masks
from zeroskip._pruning.schedule import Schedule
from zeroskip._pruning.targets import unwrap
from zeroskip._report import Report
from zeroskip._runtime.shards import is_fsdp1

Loss = Callable[[Any, Any], Tensor]

_TEMPERATURE = 2.0
_WARM_UP = 0.05


@dataclass(repr=False)
class FinetuneReport(Report):
    steps: int
    losses: list[float]
    """The mean loss of each epoch."""

    def parts(self) -> Iterator[str]:
        losses = ", ".join(f"{loss:.4g}" for loss in self.losses)
        yield f"Fine-tuned for {self.steps:,} steps. Loss by epoch: {losses}."


def finetune(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    teacher: nn.Module | None = None,
    epochs: int = 1,
    lr: float | None = None,
    schedule: Schedule | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    optimizer: Optimizer | None = None,
    autocast: torch.dtype | None = None,
) -> FinetuneReport:
    """Trains a pruned model in place, with its zeros held.

    Args:
        model: the pruned model, or its DistributedDataParallel or FSDP wrapper.
        batches: `(input, labels)` pairs, or mappings for which the model returns a loss. With a teacher,
            inputs alone will do.
        teacher: the dense model, whose outputs are distilled. It is not changed.
        epochs: the passes over `batches`.
        lr: the peak learning rate of AdamW, which warms up and then decays on a cosine.
        schedule: prunes gradually on the way.
        loss: `lambda output, batch: loss`, in place of the loss from the labels.
        forward: `lambda model, batch: output`, for any other kind of batch.
        optimizer: replaces AdamW. Its learning rate is left alone.
        autocast: torch.bfloat16 or torch.float16, for mixed precision.
    """
    lr = 3e-4 if lr is None else lr
    _check(model, teacher, epochs, lr)
    batches = _repeatable(batches, epochs)
    total = epochs * (length_of(batches) or 0)
    if isinstance(schedule, Schedule) and 0 < total < schedule.start + schedule.steps:
        raise ZeroskipError(
            f"the schedule takes {schedule.start + schedule.steps} steps, but training has only {total}. "
            "Shorten it, or add epochs."
        )
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ZeroskipError("no parameter requires a gradient. Call model.requires_grad_().")
    sets_rate, optimizer = optimizer is None and total > 0, optimizer or AdamW(parameters, lr)
    device, steps, losses = model_device(model).type, 0, []
    scaler = _scaler(model)(device, enabled=autocast == torch.float16)
    teaching = nullcontext() if teacher is None else evaluating(teacher)
    # `evaluating` the model, for the modes that it puts back.
    with evaluating(model), teaching, torch.enable_grad(), hold_masks(model, schedule=schedule):
        model.train()
        for epoch in range(epochs):
            if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
            seen = []
            for batch in track(batches, f"Epoch {epoch + 1} of {epochs}"):
                if sets_rate:
                    optimizer.param_groups[0]["lr"] = lr * _rate((steps + 0.5) / total)
                optimizer.zero_grad()
                with torch.autocast(device, autocast, enabled=autocast is not None):
                    value = _loss(model, teacher, batch, loss, forward)
                if not math.isfinite(last := value.item()):
                    raise ZeroskipError(
                        f"the loss is {last} at step {steps}, which was not taken. Check the batch and lr."
                    )
                _step(value, model, optimizer, scaler)
                seen.append(last)
                steps += 1
            if not seen:
                raise ZeroskipError("there are no batches to train on. Pass at least one.")
            losses.append(sum(seen) / len(seen))
    return FinetuneReport(steps, losses)


def _rate(done: float) -> float:
    return min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)


def _scaler(model: nn.Module) -> type[GradScaler]:
    if not is_fsdp1(unwrap(model)):
        return GradScaler
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return ShardedGradScaler


def _step(loss: Tensor, model: nn.Module, optimizer: Optimizer, scaler: GradScaler) -> None:
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    inner: Any = unwrap(model)
    if is_fsdp1(inner):
        inner.clip_grad_norm_(1.0)
    else:
        nn.utils.clip_grad_norm_(inner.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def _loss(
    model: nn.Module, teacher: nn.Module | None, batch: Any, loss: Loss | None, forward: Forward | None
) -> Tensor:
    batch = move(batch, model_device(model))
    output = run_batch(model, batch, forward)
    task = _label_loss(output, batch) if loss is None else loss(output, batch)
    if teacher is None:
        if task is None:
            raise ZeroskipError(
                "there is nothing to learn from: the batch has no labels. Pass (input, labels) pairs, "
                "teacher=dense_model, or loss=lambda output, batch: ..."
            )
        return task
    with torch.no_grad():
        taught = run_batch(teacher, batch, forward)
    got = prediction_rows(output, batch).float()
    wanted = prediction_rows(taught, batch).to(got)
    if wanted.shape != got.shape:
        raise ZeroskipError(
            f"the teacher's output has shape {tuple(wanted.shape)} and the model's {tuple(got.shape)}. "
            "Pass the dense form of the same model."
        )
    if is_class_scores(taught, wanted):
        soft, target = (got / _TEMPERATURE).log_softmax(1), (wanted / _TEMPERATURE).softmax(1)
        distilled = _TEMPERATURE**2 * F.kl_div(soft, target, reduction="batchmean")
    else:
        distilled = F.mse_loss(got, wanted)
    return distilled if task is None else (task + distilled) / 2


def _label_loss(output: Any, batch: Any) -> Tensor | None:
    """The model's own loss; or cross-entropy for class labels, and squared error for real-valued ones."""
    if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
        return output["loss"].mean()
    if not (isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[1], Tensor)):
        return None
    values, labels = main_output(output).float(), batch[1]
    if labels.is_floating_point() and labels.numel() == values.numel():
        return F.mse_loss(values, labels.float().view(values.shape))
    rows = prediction_rows(values, None)
    if labels.is_floating_point() or labels.numel() != len(rows):
        raise ZeroskipError(
            f"labels of shape {tuple(labels.shape)} and dtype {labels.dtype} do not fit an output of shape "
            f"{tuple(values.shape)}. Pass loss=lambda output, batch: ..."
        )
    return F.cross_entropy(rows, labels.long().flatten())


def _check(model: nn.Module, teacher: nn.Module | None, epochs: int, lr: float) -> None:
    inner = unwrap(model)
    if teacher is not None:
        check_model(teacher, "the teacher")
        if unwrap(teacher) is inner:
            raise ZeroskipError(
                "the teacher is the model itself. Keep copy.deepcopy(model) from before pruning."
            )
    if not isinstance(epochs, int) or epochs < 1 or not lr > 0:
        raise ZeroskipError(
            f"epochs is {epochs!r} and lr is {lr!r}. Both must be positive, and epochs whole."
        )
    if model_dtype(inner) == torch.float16:
        raise ZeroskipError(
            "the model's weights are float16, in which updates underflow. Call model.float() and pass "
            "autocast=torch.float16."
        )


def _repeatable(batches: Any, epochs: int) -> Iterable[Any]:
    if isinstance(batches, Tensor | Mapping) or (isinstance(batches, Iterator) and epochs > 1):
        return list(iterate_batches(batches, "batches"))
    if isinstance(batches, Iterable) and not isinstance(batches, str):
        return batches
    return iterate_batches(batches, "batches")
