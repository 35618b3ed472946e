"""What these kernels' configurations share: what they know of a layer, and the layouts that they want."""

import math
from dataclasses import dataclass
from functools import cached_property

from zeroskip._formats import BitmaskWeight
from zeroskip._kernels.cuda import KernelConfig
from zeroskip._kernels.layout import Strided
from zeroskip._kernels.problem import Problem, Step
from zeroskip._kernels.staging import Staging, buffer, pool_staging, prepare_staged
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


class UnstructuredConfig(KernelConfig):
    def staging(self, problem: Problem) -> Staging:
        return Staging()

    def prepare(self, problem: Problem, weight: BitmaskWeight) -> Step:
        return prepare_staged(problem, self.staging(problem), lambda inner: self.kernel_step(inner, weight))

    def kernel_step(self, problem: Problem, weight: BitmaskWeight) -> Step:
        raise NotImplementedError


def held_configs(weight: BitmaskWeight, problem: Problem) -> set[UnstructuredConfig]:
    """Those that the weight has been packed for."""
    return weight._derived.setdefault(("held", problem.convolution), set())


def lane_staging(problem: Problem) -> Staging:
    """Lanes lie along positions, so channels must not be the fastest axis of x or y."""
    x, y = _transposed(problem.x, _FEW_INPUTS), _transposed(problem.y, _FEW_OUTPUTS)
    return Staging(x, pool_staging(problem).y or y)


def _transposed(place: Strided, few: int) -> Strided | None:
    is_scattered = place.strides[1] == 1 and place.positions > 1 and math.prod(place.shape) > few
    return buffer(place.shape, "feature_major") if is_scattered else None
