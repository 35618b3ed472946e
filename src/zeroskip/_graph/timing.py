"""Times one step with each kernel that could run it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._graph.capture import MANY_ZEROS, LayerCall
from zeroskip._graph.specs import Spec
from zeroskip._graph.steps import Step
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels import DENSE, FAMILIES
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import Epilogue
from zeroskip._nn.affine import activate
from zeroskip._nn.forms import Form
from zeroskip._nn.route import convolution_of, padded, pads_apart
from zeroskip._ops import Operation, refusals, run, to_layout, tune
from zeroskip._ops.operation import output_shape
from zeroskip._runtime.gpu import gpu_of
from zeroskip._runtime.timer import microseconds

Size = int | Mapping[str, LayerCall]
"""A count of tokens, which for a conv is its batch, or the calls that a further example made."""

# Families are listed most promising first, and each one tried costs a compilation.
_MOST_FAMILIES = 3
# More products of nonzeros than these kernels make in a microsecond on one multiprocessor.
_MOST_PRODUCTS = {"ecr": 4e4, "ecr 3x3": 1e5, "scnn": 2e4}
_MOST_ELEMENTS = 2**29


class Timing(NamedTuple):
    form: Form
    kernel: str
    microseconds: float


def input_shape(step: Step, size: Size) -> tuple[int, ...] | None:
    """The step's input at another size. None if that size does not concern it."""
    if not isinstance(size, int):
        call = size.get(step.name)
        return call.x.shape if call and (step.is_linear or len(call.x.shape) == 4) else None
    shape = (size, step.x.shape[-1]) if step.is_linear else (size, *step.x.shape[1:])
    return shape if step.is_linear or math.prod(shape) <= _MOST_ELEMENTS else None


@dataclass
class Trial:
    """A step with stand-ins for its tensors. `layout` is its zone's, and None for the dense model's own."""

    step: Step
    weight: LayerWeight
    shape: tuple[int, ...]
    layout: Layout | None

    @cached_property
    def operation(self) -> Operation:
        step = self.step
        layout = (self.layout if step.inner_y else None) or step.y.layout(step.is_linear)
        return Operation(convolution_of(self.weight.layer.module), step.activation, step.pool, layout)

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        step, layer, dtype = self.step, self.weight.layer, self.step.y.dtype
        x = self._input()
        weight_shape = self.weight.shape
        scale = bias = residual = None
        if step.norm is not None:
            scale = bias = x.new_ones(weight_shape[0], dtype=torch.float32)
        elif layer.bias is not None:
            bias = layer.bias if layer.bias.dtype == dtype else layer.bias.float()
        if step.residual is not None:
            shape = output_shape(self.operation._replace(pool=None), x, weight_shape)
            layout = self.layout if step.inner_residual else None
            residual = step.residual.resized(shape, layout, step.is_linear).sample(dtype)
        return x, scale, bias, residual

    def _input(self, like: LayerCall | None = None) -> Tensor:
        """Random values, or those of a call. At another size only its share of zeros is kept."""
        step, module = self.step, self.weight.layer.module
        spec = step.x.resized(self.shape, self.layout if step.inner_x else None, step.is_linear)
        x = spec.sample(step.y.dtype, like.zeros if like else 0)
        if like and like.values is not None and like.values.shape == x.shape and all(x.stride()):
            x.copy_(like.values)
        return padded(module, x) if pads_apart(module) else x

    def packed(self, form: Form) -> StoredWeight:
        return self.weight.for_timing(form).to(self.step.y.dtype)

    def refusals(self, packed: StoredWeight) -> dict[str, str | None]:
        x, *rest = self._tensors
        return refusals(self.operation, x, packed, Epilogue(*rest))

    def time(self, packed: StoredWeight, kernel: str) -> float:
        x, *rest = self._tensors
        return tune(self.operation._replace(kernel=kernel), x, packed, Epilogue(*rest))

    def time_sparse(self, packed: StoredWeight) -> list[Timing]:
        able = [name for name, reason in self.refusals(packed).items() if reason is None]
        kernels = [name for name in able if name != DENSE and not FAMILIES[name].skips_input_zeros]
        return [Timing("sparse", kernel, self.time(packed, kernel)) for kernel in kernels[:_MOST_FAMILIES]]

    def time_dense(self) -> list[Timing]:
        return [Timing("dense", "dense", self.time(self.packed("dense"), "dense"))]

    def time_skipping(self, form: Form, call: LayerCall, rivals: Sequence[Timing]) -> list[Timing]:
        """The kernel that skips the zeros in this call's input, where it has a chance against `rivals`."""
        gpu, shape = gpu_of(self.step.x.device), self.weight.shape
        if gpu is None or call.zeros < MANY_ZEROS:
            return []
        x, *rest = self._tensors
        kernel, kept = ("scnn", 1 - self.weight.sparsity) if form == "sparse" else ("ecr", 1)
        outputs = math.prod(output_shape(self.operation._replace(pool=None), x, shape))
        rate = _MOST_PRODUCTS["ecr 3x3" if (kernel, shape[2:]) == ("ecr", (3, 3)) else kernel]
        least = outputs * shape[1:].numel() * kept * (1 - call.zeros) / (rate * gpu.multiprocessors)
        if any(each.microseconds < least for each in rivals):
            return []
        packed = self.packed(form)
        if self.refusals(packed).get(kernel, "absent") is not None:
            return []
        return [
            Timing(
                form,
                kernel,
                tune(self.operation._replace(kernel=kernel), self._input(call), packed, Epilogue(*rest)),
            )
        ]

    def time_widened(self) -> list[Timing]:
        """These kernels fuse everything, and read a layout that PyTorch's convolution would have copied."""
        kernel = "cpu" if self.step.x.device.type == "cpu" else "vector"
        may_gain = self.weight.sparse is None if kernel == "cpu" else self.layout == "feature_major"
        if self.step.is_linear or not may_gain:
            return []
        if self.weight.layer.groups > 1 and self.weight.shape[0] < 16 * self.weight.layer.groups:
            return []
        packed = self.packed("widened")
        is_able = self.refusals(packed).get(kernel, "absent") is None
        return [Timing("widened", kernel, self.time(packed, kernel))] if is_able else []

    def held_bytes(self, timing: Timing) -> int:
        """The weight's memory once this kernel has run."""
        x, *rest = self._tensors
        packed = self.packed(timing.form)
        run(self.operation._replace(kernel=timing.kernel), x, packed, *rest)
        return packed.resident_bytes()

    def time_by_the_clock(self, timing: Timing) -> tuple[float, float]:
        """Eager calls, host time included: of this kernel, and of PyTorch's own ops for the same work."""
        x, scale, bias, residual = self._tensors
        operation, packed = self.operation._replace(kernel=timing.kernel), self.packed(timing.form)
        dense = packed.to_dense()
        own_bias = None if bias is None or scale is not None else bias.to(x.dtype)

        def in_torch() -> None:
            geometry = operation.convolution
            y = F.linear(x, dense, own_bias) if geometry is None else F.conv2d(x, dense, own_bias, *geometry)
            y = y if scale is None else F.batch_norm(y, scale, scale)
            y = activate(y if residual is None else y.add_(residual), operation.activation)
            if operation.pool is not None:
                F.max_pool2d(y, *operation.pool)

        calls = [lambda: run(operation, x, packed, scale, bias, residual), in_torch]
        ours, theirs = clock_microseconds(calls, x.device, seconds=0.01)
        return ours, theirs


_conversions: dict[tuple[Spec, Layout], float] = {}


def conversion_microseconds(spec: Spec, layout: Layout, is_linear: bool) -> float:
    if (spec, layout) not in _conversions:
        x = spec.sample(spec.dtype)
        is_view = to_layout(x, layout, is_linear=is_linear).data_ptr() == x.data_ptr()
        calls = [lambda: to_layout(x, layout, is_linear=is_linear)]
        _conversions[spec, layout] = 0.0 if is_view else microseconds(calls, x.device, repeats=3)
    return _conversions[spec, layout]


def clock_microseconds(
    calls: Sequence[Callable[[], Any]], device: torch.device, seconds: float
) -> list[float]:
    """The time of each call in a loop. They take turns, so that a busy spell harms them alike."""

    def loop(call: Callable[[], Any], count: int) -> float:
        wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
        wait(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait(device)
        return (time.perf_counter() - start) / count

    with torch.no_grad():
        once = max(min(loop(call, 1), loop(call, 1)) for call in calls)
        rounds = max(2, min(5, int(seconds / once)))
        count = max(1, min(100, int(seconds / rounds / once)))
        times = [[loop(call, count) for call in calls] for _ in range(rounds)]
    return [1e6 * min(each) for each in zip(*times, strict=True)]
