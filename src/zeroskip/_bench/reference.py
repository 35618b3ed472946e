"""Checks a layer's output, element by element, against the dense layer in higher precision."""

import math

import torch
from torch import Tensor

from zeroskip._bench.cases import LayerCase
from zeroskip._bench.timing import float32_precision, without_cudnn
from zeroskip._errors import ZeroskipError

# TF32 keeps ten bits of both factors, and may truncate them.
_TF32_EPSILON = 2.0**-9
# Hopper's tensor cores truncate a running sum of fp8 products to about 14 bits, again and again.
_FP8_SUMS_EPSILON = 2.0**-7


class Reference:
    """The right output for one standard normal input, and how far each element may stray from it."""

    def __init__(self, case: LayerCase, x: Tensor, weight: Tensor, slack: float = 1) -> None:
        precise = torch.float64 if case.dtype == torch.float32 else torch.float32
        weight = weight.to(precise)
        with float32_precision(tf32=False), without_cudnn():
            self._wanted = case.layer.dense(x.to(precise, memory_format=torch.contiguous_format), weight)
        rounding = _TF32_EPSILON if case.tf32 else torch.finfo(case.dtype).eps
        rounding = max(rounding, _FP8_SUMS_EPSILON) if case.precision == "fp8" else rounding
        summing = torch.finfo(torch.float32).eps * math.sqrt(weight[0].numel())
        typical = weight.flatten(1).norm(dim=1).view(-1, *[1] * (x.ndim - 2))
        self._allowed = slack * (2 * rounding + 4 * summing) * (self._wanted.abs() + typical)

    def check(self, output: Tensor, source: str) -> float:
        """The largest error, as a share of what is allowed. Raises if that is above one."""
        if output.shape != self._wanted.shape:
            raise ZeroskipError(
                f"{source} gave the shape {list(output.shape)}, not {list(self._wanted.shape)}."
            )
        errors = (output - self._wanted).abs()
        shares = torch.where(errors == 0, 0, errors / self._allowed).nan_to_num(math.inf, math.inf)
        worst = float(shares.max())
        if worst > 1:
            wrong = (shares > 1).nonzero()
            first = tuple(wrong[0].tolist())
            raise ZeroskipError(
                f"{source} gave a wrong result: {len(wrong):,} of {output.numel():,} "
                f"elements are off. The first, at {list(first)}, is {float(output[first]):.5g} and should "
                f"be {float(self._wanted[first]):.5g}."
            )
        return worst
