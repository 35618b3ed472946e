"""What choosing a configuration needs to know about a layer, and the layouts that these kernels want."""

import math
from dataclasses import dataclass
from functools import cached_property

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.staging import buffer
from zeroskip._runtime.gpu import Gpu

# Below these sizes, scattered accesses cost less than a pass that avoids them.
_FEW_INPUTS, _FEW_OUTPUTS = 2**13, 2**17
_LEAST_DENSITY = 0.002


@dataclass(frozen=True)
class Work:
    problem: Problem
    density: float
    in_place: bool = False
    """Whether a kernel may not keep its own arrangement of the weight."""

    @classmethod
    def of(cls, problem: Problem, weight: BitmaskWeight) -> "Work":
        # Rounded as the tuner rounds it, so that weights which share a measurement get the same choices.
        density = round(weight.parts["values"].numel() / weight.shape.numel(), 2)
        return cls(problem.flattened(), max(density, _LEAST_DENSITY), weight.saves_memory)

    @cached_property
    def gpu(self) -> Gpu:
        return self.problem.target

    @cached_property
    def rows(self) -> int:
        return self.problem.y.shape[1]

    @cached_property
    def columns(self) -> int:
        return self.problem.group_channels * math.prod(self.problem.filter)

    @cached_property
    def positions(self) -> int:
        return math.prod(self.problem.unpooled_shape) // self.rows


def staged_input(problem: Problem) -> Strided | None:
    """Lanes lie along positions, so channels must not be the fastest axis of x."""
    return _transposed(problem.x) if math.prod(problem.x.shape) > _FEW_INPUTS else None


def staged_output(problem: Problem) -> Strided | None:
    if problem.pool is not None:
        return buffer(problem.unpooled_shape, "feature_major")
    return _transposed(problem.y) if math.prod(problem.y.shape) > _FEW_OUTPUTS else None


def _transposed(place: Strided) -> Strided | None:
    return buffer(place.shape, "feature_major") if place.strides[1] == 1 and place.positions > 1 else None
