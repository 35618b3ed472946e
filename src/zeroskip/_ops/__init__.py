"""Layers as calls: validate, pick a kernel, run it. Importing it registers the ops and the overrides."""

from zeroskip._ops import batch_norm, layer_norm, overrides
from zeroskip._ops.candidates import refusals, tune
from zeroskip._ops.conversion import to_layout
from zeroskip._ops.functional import conv2d, linear
from zeroskip._ops.library import run
from zeroskip._ops.operation import Operation

__all__ = [
    "Operation",
    "batch_norm",
    "conv2d",
    "layer_norm",
    "linear",
    "overrides",
    "refusals",
    "run",
    "to_layout",
    "tune",
]
