"""The forms in which a layer can hold one and the same weight."""

from typing import Literal

from torch import Tensor

from zeroskip._formats import StoredWeight, store

Form = Literal["sparse", "dense", "widened"]
"""Packed by its own pattern, not packed at all, or as vectors that keep every column that any row uses."""


def make_form(form: Form, weight: Tensor) -> StoredWeight:
    if form == "widened":
        return store(weight, f"vector:{next((length for length in (16, 32) if len(weight) <= length), 64)}")
    return store(weight, "dense" if form == "dense" else None)


def is_sparse(weight: StoredWeight) -> bool:
    return weight.is_sparse
