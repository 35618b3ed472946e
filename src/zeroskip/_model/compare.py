"""How closely one model follows another."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from rich.text import Text
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import (
    Forward,
    evaluating,
    iterate_batches,
    main_output,
    raise_batch_error,
    real_tokens,
    run_batch,
)
from zeroskip._model.layers import check_model
from zeroskip._progress import track
from zeroskip._report import Report

Verdict = Literal["good", "fair", "poor"]

_ADVICE = {
    "good": "",
    "fair": "The loss is noticeable: check the model on your own task. A lower sparsity, or "
    "zs.finetune(model, batches, teacher=dense), wins it back.",
    "poor": "Agreement is poor: do not use this model as it is. With training data, fine-tune it: "
    "zs.finetune(model, batches, teacher=dense). With calibration data only, prune with it and prune less: "
    "'2:4', a lower sparsity, a budget shared out between the layers, or 'auto'.",
}


@dataclass(repr=False)
class Comparison(Report):
    """How closely a model follows its reference."""

    agreement: float | None
    """The share of predictions with the same top class. None if the output is not class scores."""
    kl_divergence: float | None
    """The mean of KL(reference || model), in nats. None if the output is not class scores."""
    relative_error: float
    """The norm of the outputs' difference over the norm of the reference's outputs."""
    predictions: int
    """How many samples, tokens or pixels were compared."""
    verdict: Verdict
    advice: str

    def parts(self) -> Iterator[Text]:
        figures = f"relative error {self.relative_error:.3g}, over {self.predictions:,} predictions"
        if self.agreement is not None:
            figures = f"{self.agreement:.1%}, KL divergence {self.kl_divergence:.3g}, {figures}"
        yield Text(f"Agreement with the reference model is {self.verdict}: {figures}.")
        if self.advice:
            yield Text(self.advice, style="bold red" if self.verdict == "poor" else "yellow")


def compare(
    reference: nn.Module, model: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None
) -> Comparison:
    """Runs both models in eval mode, and reports agreement, KL divergence and relative error.

    The models may differ in device and dtype. Padded tokens are left out.

    Args:
        reference: the model that counts as right, usually the dense one.
        model: the pruned or accelerated model.
        batches: each a tensor, a mapping of keyword arguments, or a list or tuple that starts with the input.
        forward: `lambda model, batch: output`, for any other kind of batch.
    """
    check_model(reference, "the reference")
    check_model(model)
    tally = Tally()
    with evaluating(reference), evaluating(model):
        for batch in track(iterate_batches(batches, "batches"), "Comparing"):
            try:
                outputs = [run_batch(each, batch, forward) for each in (reference, model)]
            except (RuntimeError, TypeError, IndexError) as error:
                raise_batch_error(error)
            tally.add(batch, *outputs)
    return tally.result()


def prediction_rows(output: Any, batch: Any) -> Tensor:
    """A model's output as [predictions, classes], without padded tokens. An image's classes are axis 1."""
    values = main_output(output)
    tokens = real_tokens(batch)
    if tokens is not None and values.ndim == 3 and values.shape[:2] == tokens.shape:
        return values[tokens.to(values.device)]
    if values.ndim < 2:
        return values.reshape(-1, 1)
    return (values.movedim(1, -1) if values.ndim > 3 else values).flatten(0, -2)


def is_class_scores(output: Any, rows: Tensor) -> bool:
    """Hidden states and single values have no top class. Any other output is taken for logits."""
    return rows.shape[1] > 1 and not (isinstance(output, Mapping) and "last_hidden_state" in output)


class Tally:
    """Sums the differences between two models' outputs, batch after batch."""

    def __init__(self) -> None:
        self.predictions = self.agreed = 0
        self.divergence = self.squared_error = self.squared_size = 0.0
        self.has_classes = True

    def add(self, batch: Any, reference: Any, output: Any) -> None:
        shapes = [tuple(main_output(value).shape) for value in (reference, output)]
        if shapes[0] != shapes[1]:
            raise ZeroskipError(
                f"the outputs have shapes {shapes[0]} and {shapes[1]}. Compare two forms of the same model."
            )
        all_wanted, all_got = prediction_rows(reference, batch), prediction_rows(output, batch)
        self.has_classes &= is_class_scores(reference, all_wanted)
        self.predictions += len(all_wanted)
        step = max(1, 2**24 // max(1, all_wanted.shape[1]))  # A language model's logits are large.
        for wanted, got in zip(all_wanted.split(step), all_got.split(step), strict=True):
            self._add_rows(wanted.float(), got.to(wanted.device, torch.float32))

    def _add_rows(self, wanted: Tensor, got: Tensor) -> None:
        if wanted.isnan().any():
            raise ZeroskipError("the reference model's output holds NaN. Check the batches and its weights.")
        self.agreed += int(((wanted.argmax(1) == got.argmax(1)) & ~got.isnan().any(1)).sum())
        log_wanted, log_got = wanted.log_softmax(1), got.log_softmax(1)
        # Classes that both models rule out with -inf are no difference.
        same = log_wanted == log_got
        self.divergence += float(torch.where(same, 0, log_wanted.exp() * (log_wanted - log_got)).sum())
        self.squared_error += float(torch.where(wanted == got, 0, wanted - got).square().sum())
        self.squared_size += float(wanted.nan_to_num(0, 0, 0).square().sum())

    def result(self) -> Comparison:
        if not self.predictions:
            raise ZeroskipError(
                "there is nothing to compare: the batches are empty. Pass at least one sample."
            )
        error = math.sqrt(self.squared_error / max(self.squared_size, 1e-30))
        agreement = self.agreed / self.predictions if self.has_classes else None
        divergence = max(self.divergence / self.predictions, 0.0) if self.has_classes else None
        verdict = _verdict(agreement, error)
        return Comparison(agreement, divergence, error, self.predictions, verdict, _ADVICE[verdict])


def _verdict(agreement: float | None, error: float) -> Verdict:
    if agreement is None:
        return "good" if error <= 0.1 else "fair" if error <= 0.3 else "poor"
    return "good" if agreement >= 0.95 else "fair" if agreement >= 0.85 else "poor"
