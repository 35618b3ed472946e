"""Scores any number of models against one reference, on the same batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.agreement import repeatable
from zeroskip._model.batches import Forward, evaluating, map_tensors, raise_batch_error, run_batch, tensors_in
from zeroskip._model.compare import Tally
from zeroskip._model.differences import check_reference
from zeroskip._model.labels import IGNORED, labels_of, without_labels
from zeroskip._model.outputs import named_outputs
from zeroskip._model.perplexity import Language
from zeroskip._model.score_tally import ScoreTally
from zeroskip._model.scores import Score
from zeroskip._progress import track

_KEPT_BYTES = 2**28


class Scorer:
    """Runs the reference once, which settles the kind of score and raises for what is wrong with the data."""

    def __init__(self, reference: nn.Module, batches: Sequence[Any], forward: Forward | None = None):
        self._reference, self._batches, self._forward = reference, batches, forward
        seen = Tally(reference)
        self._pairing = seen.pairing
        self._language = Language(reference, self._pairing, self._reference_output)
        self._kept: list[Any] = []
        tally, size = ScoreTally(self._pairing, self._language), 0
        for batch in track(batches, "Running the reference"):
            output = self._reference_output(batch)
            size += sum(tensor.nbytes for tensor in tensors_in(output))
            if size <= _KEPT_BYTES:
                self._kept.append(map_tensors(output, Tensor.cpu))
            pairs = self._pairing.pairs(batch, output, output)
            for pair in pairs:
                check_reference(pair)
            tally.add(batch, pairs)
            if not tally.is_language:  # Its kind is known, and its logits are many.
                seen.add_pairs(pairs)
        self._kinds = seen.kinds()
        if fault := tally.fault(self._kinds):
            raise fault
        self._result(tally)  # Raises if there is nothing to score.

    def score(self, model: nn.Module) -> Score:
        tally = ScoreTally(self._pairing, self._language)
        for index, batch in enumerate(track(self._batches, "Scoring")):
            wanted = self._kept[index] if index < len(self._kept) else self._reference_output(batch)
            tally.add(batch, self._pairing.pairs(batch, wanted, self._output(model, batch)))
        return self._result(tally)

    def _result(self, tally: ScoreTally) -> Score:
        if (score := tally.score(self._kinds)) is None:
            raise ZeroskipError(
                "there is nothing to score: the batches or the outputs are empty, or every label is ignored. "
                "Pass at least one sample."
            )
        return score

    def _output(self, model: nn.Module, batch: Any) -> Any:
        inputs = batch if self._forward else without_labels(self._reference, batch)
        # Every model draws the same random numbers, and may write into its input.
        with evaluating(model), repeatable(seed=0):
            return run_batch(model, map_tensors(inputs, Tensor.clone), self._forward)

    def _reference_output(self, batch: Any) -> Any:
        try:
            with self._pairing.watching():
                output = self._output(self._reference, batch)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise_batch_error(error)
        # Without its cache, and copied, as the model may use its buffers again.
        return map_tensors(dict(named_outputs(output)), torch.clone) or output


def check_batches(reference: nn.Module, batches: Sequence[Any], forward: Forward | None = None) -> None:
    """Raises for what `Scorer` would, as far as the labels and a few batches show it."""
    # One batch of each make is run, and those with the least and the greatest label.
    makes: dict[Any, int] = {}
    extremes: list[tuple[float, int]] = []
    for index, batch in enumerate(batches):
        shape, make = next(tensors_in(batch), torch.empty(0)).shape, None
        for labels in labels_of(batch)[:1]:
            make = tuple(ours == theirs for ours, theirs in zip(labels.shape, shape, strict=False))
            given = labels.double()[labels.double() != IGNORED]
            extremes += [(float(end), index) for end in given.aminmax()] if len(given) else []
        makes.setdefault(make, index)
    chosen = {*makes.values(), *(pick(extremes)[1] for pick in (min, max) if extremes)}
    Scorer(reference, [batches[index] for index in sorted(chosen)], forward)
