"""Benchmarks of layers and whole models. Each figure comes with a check of the result."""

from zeroskip._bench.cases import Conv, LayerCase, Linear
from zeroskip._bench.layers import LayerResult, measure_layer

__all__ = ["Conv", "LayerCase", "LayerResult", "Linear", "measure_layer"]
