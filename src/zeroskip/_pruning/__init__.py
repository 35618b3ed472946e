"""Decides which weights are zero, and how they are rounded. It needs no kernel and no GPU."""

from zeroskip._pruning.finetuning import finetune
from zeroskip._pruning.hold import hold_masks
from zeroskip._pruning.masks import mask
from zeroskip._pruning.planner import Timings
from zeroskip._pruning.pruner import prune
from zeroskip._pruning.quantizer import quantize
from zeroskip._pruning.request import Request
from zeroskip._pruning.schedule import Schedule

__all__ = ["Request", "Schedule", "Timings", "finetune", "hold_masks", "mask", "prune", "quantize"]
