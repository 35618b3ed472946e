"""Searches for the fastest model within an accuracy budget."""

from zeroskip._optimize.entry import optimize

__all__ = ["optimize"]
