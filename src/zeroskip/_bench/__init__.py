"""Benchmarks of layers and whole models. Each figure comes with a check of the result."""

from zeroskip._bench.cases import Conv, LayerCase, Linear, ModelCase
from zeroskip._bench.layers import LayerResult, measure_layer
from zeroskip._bench.models import ModelResult, measure_model, prepare_model, time_model

__all__ = [
    "Conv",
    "LayerCase",
    "LayerResult",
    "Linear",
    "ModelCase",
    "ModelResult",
    "measure_layer",
    "measure_model",
    "prepare_model",
    "time_model",
]
