"""The forms in which a layer can hold one and the same weight."""

from typing import Literal

from torch import Tensor

from zeroskip._formats import PackedWeight, pack

Form = Literal["sparse", "dense", "widened"]
"""Packed by its own pattern, not packed at all, or as vectors that keep every column that any row uses."""


def make_form(form: Form, weight: Tensor) -> PackedWeight:
    if form == "widened":
        return pack(weight, f"vector:{next((length for length in (16, 32) if len(weight) <= length), 64)}")
    return pack(weight, "dense" if form == "dense" else None)


def is_sparse(weight: PackedWeight) -> bool:
    return weight.pattern != "dense"
