"""The "two_four" family: 2:4 and V:2:M on the sparse tensor cores, with the kernels in mma/."""

import torch

from zeroskip._formats import StoredWeight, TwoFourWeight
from zeroskip._kernels.mma.family import MmaFamily
from zeroskip._kernels.problem import Problem


class TwoFourFamily(MmaFamily):
    name = "two_four"

    def takes_dtypes(self, x: torch.dtype, weight: torch.dtype, y: torch.dtype) -> bool:
        return x == weight == y or super().takes_dtypes(x, weight, y)

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if not isinstance(weight, TwoFourWeight):
            return f"it needs the pattern 2:4 or V:2:M, and the pattern is {weight.pattern}"
        return super().own_refusal(problem, weight)

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type == "cuda" and isinstance(weight, TwoFourWeight)
