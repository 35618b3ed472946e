"""Decides which weights are zero. It needs no kernel and no GPU."""

from zeroskip._pruning._masks import mask

__all__ = ["mask"]
