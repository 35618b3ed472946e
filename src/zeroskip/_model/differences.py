"""Sums how one output of two models differs, sample by sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.outputs import Pair

_MOST_COLUMNS = 16
"""So few values are separate quantities, each in its own unit."""
_MASKED = -1e4
"""From here down, a value on which both models agree stands for "ruled out", and would drown the others."""
_CHUNK_VALUES = 2**21
_GPU_CHUNK_VALUES = 2**24
"""The host waits for the GPU a dozen times in each chunk."""


class Differences:
    def __init__(self, pair: Pair):
        self.name, self.kind, self.is_scalar = pair.name, pair.kind, pair.is_scalar
        self.epsilon = max(torch.finfo(x.dtype).eps if x.is_floating_point() else 0 for x in pair[2:4])
        self.answers: Counter[int] = Counter()
        """How often the reference gave each class."""
        self.misses: Counter[int] = Counter()
        self.columns: dict[int, Any] = defaultdict(int)
        """By width, which may change with the batch: each column's count, sum and sum of squares."""
        self._batches: dict[str, list[Tensor]] = defaultdict(list)

    @property
    def has_columns(self) -> bool:
        return len(self.columns) == 1 and min(self.columns) <= _MOST_COLUMNS

    def per_sample(self, figure: str) -> Tensor:
        """The sums of one of `_figures`, for every sample that had a prediction."""
        return torch.cat(self._batches[figure])

    def total(self, figure: str) -> float:
        return float(self.per_sample(figure).sum())

    def add(self, pair: Pair) -> None:
        check_reference(pair)
        if self.kind is None or pair.kind == "values":
            self.kind = pair.kind  # One batch may tell what another did not.
        samples, owners = pair.owners.unique(return_inverse=True)
        device = "cpu" if pair.wanted.is_mps else pair.wanted.device  # MPS has no float64.
        sums: dict[str, Tensor] = {}
        for *sides, index in chunks(pair, owners):
            for figure, rows in self._figures(*(side.to(device).double() for side in sides)).items():
                sums.setdefault(figure, torch.zeros(len(samples), *rows.shape[1:], dtype=torch.float64))
                sums[figure].index_add_(0, index, rows.cpu().double())
        for figure, values in sums.items():
            self._batches[figure].append(values)

    def _figures(self, wanted: Tensor, got: Tensor) -> dict[str, Tensor]:
        same = wanted == got
        known = known_values(wanted, got)
        values = torch.where(known, wanted, 0)
        errors, sizes = torch.where(same, 0, wanted - got).square(), values.square()
        self.columns[wanted.shape[1]] += torch.stack([known.sum(0), values.sum(0), sizes.sum(0)]).cpu()
        figures = {"rows": torch.ones(len(wanted)), "error": errors.sum(1), "size": sizes.sum(1)}
        if wanted.shape[1] <= _MOST_COLUMNS:
            figures |= {"column errors": errors, "column sizes": sizes}
        if self.kind == "detections":
            # An object counts by its score, and as found if the other model gives it at least half of that.
            most, least = wanted.maximum(got)[:, 0].nan_to_num(1), wanted.minimum(got)[:, 0]
            return figures | {"weight": most, "agreed": most * (least >= most / 2)}
        if self.kind == "values":
            return figures
        if self.kind == "labels":
            answers, agreed = wanted[:, 0].long(), same[:, 0]
        else:
            answers = wanted.argmax(1)
            agreed = (answers == got.argmax(1)) & ~got.isnan().any(1)
            figures |= _score_figures(wanted, got, values)
        self.answers.update(answers.tolist())
        self.misses.update(answers[~agreed].tolist())
        return figures | {"weight": figures["rows"], "agreed": agreed}


def check_reference(pair: Pair) -> None:
    if pair.wanted.isnan().any():
        raise ZeroskipError(f"the reference model's {pair.name} holds NaN. Check the batches and weights.")


def chunks(pair: Pair, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Both sides' rows and further columns beside them, in pieces small enough to work on."""
    step = max(1, (_GPU_CHUNK_VALUES if pair.wanted.is_cuda else _CHUNK_VALUES) // pair.wanted.shape[1])
    return zip(*(x.split(step) for x in (pair.wanted, pair.got, *columns)), strict=True)


def known_values(wanted: Tensor, got: Tensor) -> Tensor:
    return wanted.isfinite() & ~((wanted == got) & (wanted <= _MASKED))


def log_chances(wanted: Tensor, got: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities of both sides, and the rows that held probabilities and not logits."""
    are_chances = (wanted.amin(1) >= 0) & ((wanted.sum(1) - 1).abs() < 0.01)
    if are_chances.any():
        wanted, got = (torch.where(are_chances[:, None], x.clamp(min=1e-30).log(), x) for x in (wanted, got))
    return wanted.log_softmax(1), got.log_softmax(1), are_chances


def divergences(wanted: Tensor, got: Tensor) -> Tensor:
    """KL(wanted || got) of each row of log-probabilities. What the reference rules out adds nothing."""
    return torch.where(wanted > -torch.inf, wanted.exp() * (wanted - got), 0).sum(1)


def _score_figures(wanted: Tensor, got: Tensor, known: Tensor) -> dict[str, Tensor]:
    *logs, are_chances = log_chances(wanted, got)
    first, second = wanted.topk(2).values.unbind(1)
    lead = (first - second).nan_to_num(0, 0, 0)
    return {
        "divergence": divergences(*logs),
        "normalised": are_chances | (wanted.logsumexp(1).abs() < 0.01),
        "unit length": ~are_chances & ((known.norm(dim=1) - 1).abs() < 0.01),
        "confidence": logs[0].amax(1).exp().nan_to_num(1),
        "lead": lead,
        "squared lead": lead.square(),
        "deviation": (known - known.mean(1, keepdim=True)).square().mean(1).sqrt(),
    }
