"""Launches depthwise.h. It skips no zeros: a depthwise conv waits for memory, and gains by its epilogue."""

import math
from dataclasses import dataclass

from zeroskip._formats import StoredWeight
from zeroskip._kernels.cpu import library
from zeroskip._kernels.problem import Problem, Step
from zeroskip._runtime.native import instruction_set


@dataclass(frozen=True)
class Depthwise:
    @staticmethod
    def fits(problem: Problem) -> bool:
        is_channels_last = all(each.strides[1] == 1 for each in (problem.x, *problem.outputs))
        is_depthwise = problem.group_channels == problem.group_filters == 1
        return is_depthwise and is_channels_last and problem.x.shape[1] >= instruction_set().lanes

    def prepare(self, problem: Problem, weight: StoredWeight) -> Step:
        (batch, channels, height, width), (stride, padding, dilation, _) = (
            problem.y.shape,
            problem.convolution,
        )
        work = math.prod(problem.filter) * width * channels / instruction_set().lanes
        return library.native_step(
            "run_depthwise",
            library.Depthwise,
            x=problem.x,
            y=problem.y,
            residual=problem.residual,
            batch=batch,
            channels=channels,
            height=problem.x.shape[2],
            width=problem.x.shape[3],
            output_height=height,
            output_width=width,
            filter_height=problem.filter[0],
            filter_width=problem.filter[1],
            stride_y=stride[0],
            stride_x=stride[1],
            padding_y=padding[0],
            padding_x=padding[1],
            dilation_y=dilation[0],
            dilation_x=dilation[1],
            activation=library.ACTIVATIONS.index(problem.activation),
            filter=weight.derive("cpu taps", lambda: weight.to_matrix().float().t().contiguous()),
            grain=math.ceil(library.LEAST_WORK / work),
        )
