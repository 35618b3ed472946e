"""Scores models by the user's own metric, as `Scorer` does by their outputs."""

import math

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.copies import copy_model
from zeroskip._model.scores import Score
from zeroskip._optimize.arguments import Metric


class MetricScorer:
    def __init__(self, reference: nn.Module, metric: Metric) -> None:
        self._metric = metric
        self._reference = self._value(copy_model(reference))
        if not math.isfinite(self._reference):
            raise ZeroskipError(f"the metric gives {self._reference} for the model as it is. Check it.")

    def score(self, model: nn.Module) -> Score:
        value = self._value(model)
        drop = self._reference - value
        return Score(
            "metric", self._reference, value, drop, None, drop if math.isfinite(drop) else math.inf, None, 0
        )

    def _value(self, model: nn.Module) -> float:
        with torch.no_grad():
            value = self._metric(model)
        model.eval()
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ZeroskipError(
                f"the metric returned a {type(value).__name__}. It must return one number."
            ) from None
