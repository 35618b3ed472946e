"""Configurations and launcher of the Triton kernel, which serves whatever the CUDA kernels do not."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroskip._formats import VectorWeight
from zeroskip._kernels.layout import ALIGNMENT
from zeroskip._kernels.problem import Epilogue, Problem, Step
from zeroskip._kernels.vector.groups import Groups, Load, groups_of
from zeroskip._runtime.triton_support import launcher


@dataclass(frozen=True)
class Portable:
    tile: int
    """Positions in a program."""
    depth: int
    """Kept columns in a step."""
    warps: int
    stages: int
    run: int
    """Positions loaded at once: 8 from aligned feature-major tensors, 1 from any other."""

    def guess_microseconds(self, load: Load) -> float:
        """A launch, each program's start and gathers, and a wait for each step."""
        programs = load.busiest(load.tiles(self.tile))
        gathers = load.kept * (self.tile + 64) / (30e3 if self.run > 1 else 8e3)
        if load.problem.is_eight_bit:  # Triton is that much slower with gathered bytes, on an H100.
            gathers *= 7
        return 3 + programs * (0.5 + gathers) + 0.1 * load.kept / self.depth

    def arguments(self, problem: Problem, groups: Groups) -> dict[str, Any]:
        """All of the kernel's arguments but a step's own."""
        import triton.language as tl

        places = [problem.x, problem.residual or problem.y, problem.y]
        # The margin covers padding and the last tile.
        is_small = max(groups.values.numel(), problem.y.positions, *(each.span for each in places)) < 2**30
        x_strides, residual_strides, y_strides = (
            tuple(s // self.run for s in each.strides) for each in places
        )
        return {
            **groups._asdict(),
            "groups": len(groups.rows),
            "samples": max(1, problem.sample_scales),
            "batch": problem.y.shape[0] // self.run,
            "runs": problem.y.positions // self.run,
            "image": (*problem.x.shape[2:], *problem.y.shape[2:]),
            "x_strides": x_strides,
            "residual_strides": residual_strides,
            "y_strides": y_strides,
            "CHANNELS": problem.group_channels if problem.filter != (1, 1) else 0,
            "FILTER": problem.filter,
            "STRIDE": problem.convolution.stride,
            "PADDING": problem.convolution.padding,
            "DILATION": problem.convolution.dilation,
            "ACTIVATION": problem.activation,
            "PRECISION": "tf32" if problem.allow_tf32 else "ieee",
            "INDEX": tl.int32 if is_small else tl.int64,
            "RUN": self.run,
            "LENGTH": groups.rows.shape[1],
            "WIDTH": self.tile,
            "DEPTH": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }

    def prepare(self, problem: Problem, weight: VectorWeight) -> Step:
        from zeroskip._kernels.vector.portable_kernel import gather_product

        groups = groups_of(problem, weight)
        programs = len(groups.rows) * math.ceil(problem.y.positions / self.tile)
        launch = launcher(gather_product, (programs,), problem.gpu)
        arguments = self.arguments(problem, groups)

        def step(x: Tensor, epilogue: Epilogue, y: Tensor) -> None:
            with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
                launch(x, *epilogue[:3], y, *epilogue.scales, **arguments)

        return step


def portable_configs(length: int, element_bytes: int) -> list[Portable]:
    """All fit in the 99 KB of shared memory of the smallest GPUs served."""
    warps, any_strides = 8 if length == 128 else 4, Portable(32, 32, 4, 2, 1)
    if element_bytes == 1:
        return [Portable(128, 64, warps, 4, ALIGNMENT), any_strides]
    if element_bytes == 4:
        return [Portable(128, 16, warps, 3, ALIGNMENT), any_strides]
    return [Portable(128, 32, 4, 5, ALIGNMENT), Portable(256, 32, warps, 4, ALIGNMENT), any_strides]
