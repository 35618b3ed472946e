"""What a tokenwise kernel computes, and where its tensors lie."""

from typing import Literal, NamedTuple

import torch

from zeroskip._kernels.layout import Layout

Kind = Literal["copy", "gate", "rms_norm", "layer_norm"]


class Formula(NamedTuple):
    """Of x, `other`, `gain` and `bias`, along the last axis and in float32. Only x must be given.

    copy    x
    gate    activation(x) * other
    a norm  normalized(x) * (gain + offset) + bias + other
    """

    kind: Kind
    dtype: torch.dtype
    """Of the result."""
    activation: str | None = None
    epsilon: float = 0.0
    offset: float = 0.0
    layout: Layout | None = None
    """Of the result. None follows x."""


class Rounding(NamedTuple):
    """How a result becomes the input of layers in eight bits."""

    dtype: torch.dtype
    is_static: bool
    layout: Layout


class Rows(NamedTuple):
    """A call without its values. A row is what a norm averages over: a token, or one head of it."""

    formula: Formula
    rounding: Rounding | None
    device: torch.device
    x_dtype: torch.dtype
    gain_dtype: torch.dtype | None
    """Of the bias too."""
    has_fixed_terms: bool
    """Whether the gain and the bias are parameters, which no kernel before this one writes."""
    height: int
    heads: int
    """All the rows, and those of one token."""
    width: int
    x: tuple[int, int]
    other: tuple[int, int] | None
    """The strides from token to token and from head to head. Features are adjacent."""
    y: tuple[int, int] | None
    rounded: tuple[int, int] | None
    """The strides from row to row and from feature to feature. None for a result that is not wanted."""
