"""Layers as calls: validate, pick a kernel, run it."""

from zeroskip._ops.candidates import refusals, tune
from zeroskip._ops.compiled import run, to_layout
from zeroskip._ops.functional import conv2d, linear
from zeroskip._ops.operation import Operation

__all__ = ["Operation", "conv2d", "linear", "refusals", "run", "to_layout", "tune"]
