"""Eight-bit arithmetic in plain PyTorch. It defines the result that every kernel must give.

A layer computes  y[n, r] = t[n] * scales[r] * sum over c of  values[r, c] * q[n, c],  where

    q[n, c]       = round(x[n, c] / input_scales[c] / t[n])
    values[r, c]  = round(weight[r, c] * input_scales[c] / scales[r])

n is a token or an image. t[n] is 1 where the input's range is fixed, and else fits q[n] to the whole range.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError

Precision = Literal["int8", "fp8", "int8-weights"]

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
"""By eight-bit dtype. A range is scaled to this. Only an input that saturates becomes -128."""

SMALLEST_SCALE = 2.0**-100

SATURATES = {torch.int8: 127.499, FP8: 464.0}
"""From here on a value is no longer nearest to the largest one. bfloat16's own rounding stays below."""

UNSCALED = "dynamic unscaled"
"""The end of the `rounding_key` of a weight that was rounded with no calibration."""


def checked_precision(precision: Any) -> Precision:
    if precision not in get_args(Precision):
        raise ZeroskipError(f"unknown precision {precision!r}. Use 'int8', 'fp8' or 'int8-weights'.")
    return precision


def dtype_of(precision: Precision) -> torch.dtype:
    return FP8 if precision == "fp8" else torch.int8


@dataclass(frozen=True, eq=False)
class Quantization:
    """How one layer is rounded."""

    precision: Precision
    scales: Tensor
    """float32, positive, one for each row of the weight."""
    input_scales: Tensor
    """float32, positive, one for each channel of the input, of all groups."""
    is_static: bool = False
    """Whether the input's range is fixed."""

    @classmethod
    def nearest(
        cls, weight: Tensor, precision: Precision, input_scales: Tensor | None = None, is_static: bool = False
    ) -> "Quantization":
        """With scales that just hold each row."""
        if input_scales is None:
            input_scales = torch.ones(weight.shape[1], device=weight.device)
        largest = _largest_in_rows(weight, input_scales)
        return cls(precision, scale_for(largest, dtype_of(precision)), input_scales, is_static)

    def holding(self, weight: Tensor) -> "Quantization":
        """On the weight's device, with a new scale for each row that has outgrown its own."""
        scales, input_scales = self.scales.to(weight.device), self.input_scales.to(weight.device)
        dtype, largest = dtype_of(self.precision), _largest_in_rows(weight.detach(), input_scales)
        scales = torch.where(largest < SATURATES[dtype] * scales, scales, scale_for(largest, dtype))
        return Quantization(self.precision, scales, input_scales, self.is_static)

    def values_of(self, weight: Tensor) -> Tensor:
        """In eight bits, of an [out, in] or [out, in / groups, height, width] weight."""
        dtype, scaled = dtype_of(self.precision), weight.float() / self.steps(weight.shape)
        # Adding zero turns -0 into 0, so that a zero is a byte of zero.
        return (on_grid(scaled.clamp(min=-LARGEST[dtype]), dtype) + 0.0).to(dtype)

    def steps(self, shape: torch.Size) -> Tensor:
        """What a value of 1 stands for, in a shape that broadcasts against the weight."""
        return self.scales.view(-1, *[1] * (len(shape) - 1)) / per_weight(self.input_scales, shape)

    def least_weights(self, shape: torch.Size) -> Tensor:
        """They round to zero and are not zero, in float16 too where a step is large enough."""
        return (self.steps(shape) * (2.0**-11 if self.precision == "fp8" else 0.25)).clamp(max=2.0**-24)


def per_weight(input_scales: Tensor, shape: torch.Size) -> Tensor:
    """A number for each channel of the input, in a shape that broadcasts against the weight."""
    by_group = input_scales.view(-1, shape[1], *[1] * (len(shape) - 2))
    return by_group if len(by_group) == 1 else by_group.repeat_interleave(shape[0] // len(by_group), 0)


def _largest_in_rows(weight: Tensor, input_scales: Tensor) -> Tensor:
    return (weight.float() * per_weight(input_scales, weight.shape)).abs().flatten(1).amax(1)


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """NaN where `largest` is not finite."""
    return (largest / LARGEST[dtype]).clamp(min=SMALLEST_SCALE) + largest * 0


def on_grid(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest number that `dtype` has, still in floating point. Ties go to even, and NaN stays."""
    if dtype == torch.int8:
        return scaled.round().clamp(-128, 127)
    return scaled.clamp(-LARGEST[FP8], LARGEST[FP8]).to(FP8).to(scaled.dtype)


def in_eight_bits(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """int8 has no NaN, and gets zero for it."""
    if dtype == torch.int8:
        return on_grid(scaled.nan_to_num(), dtype).to(dtype)
    return scaled.clamp(-LARGEST[FP8], LARGEST[FP8]).to(FP8)


def round_input(
    x: Tensor, input_scales: Tensor, dtype: torch.dtype, *, is_static: bool, is_linear: bool
) -> tuple[Tensor, Tensor]:
    """q, and t as a flat float32 vector. t is NaN for a sample that holds one, which carries it past int8."""
    scaled = x.float() / (input_scales if is_linear else input_scales[:, None, None])
    largest = scaled.abs().amax(-1 if is_linear else (1, 2, 3), keepdim=True)
    sample_scales = largest.clamp(max=0) + 1 if is_static else scale_for(largest, dtype)
    return in_eight_bits(scaled if is_static else scaled / sample_scales, dtype), sample_scales.flatten()


def key_dtype(key: str) -> torch.dtype:
    return FP8 if key.startswith("fp8") else torch.int8


def is_static_key(key: str) -> bool:
    return " static " in key


def rounding_key(dtype: torch.dtype, input_scales: Tensor, is_static: bool) -> str:
    """Equal where two layers round an input alike, so that they can share the result."""
    name, scales = "fp8" if dtype == FP8 else "int8", input_scales.cpu()
    if not is_static and bool((scales == 1).all()):
        return f"{name} {UNSCALED}"
    digest = hashlib.sha256(scales.numpy().tobytes()).hexdigest()[:16]
    return f"{name} {'static' if is_static else 'dynamic'} {digest}"
