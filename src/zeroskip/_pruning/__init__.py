"""Decides which weights are zero. It needs no kernel and no GPU."""

from zeroskip._pruning._finetune import finetune
from zeroskip._pruning._hold import Schedule, hold_masks
from zeroskip._pruning._masks import mask
from zeroskip._pruning._planner import Timings
from zeroskip._pruning._prune import prune

__all__ = ["Schedule", "Timings", "finetune", "hold_masks", "mask", "prune"]
