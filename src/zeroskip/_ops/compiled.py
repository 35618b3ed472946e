"""Sends eager calls straight to their plan."""

from zeroskip._ops.dispatch import run_eagerly as run

__all__ = ["run"]
