"""Times one step with each kernel that could run it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from zeroskip._formats import Form, PackedWeight, StoredWeight
from zeroskip._graph.observation import MANY_ZEROS, LayerCall
from zeroskip._graph.specs import CallSpec, Spec
from zeroskip._graph.steps import Step
from zeroskip._graph.vocabulary import spec_of
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels import DENSE, FAMILIES
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.problem import Epilogue, Problem
from zeroskip._ops import Operation, refusals, run, to_layout, tune
from zeroskip._ops.lowering import lowered
from zeroskip._ops.operation import describe, output_shape, simplified
from zeroskip._runtime.timer import timed

Size = int | Mapping[str, LayerCall]
"""A count of tokens, which for a conv is its batch, or the calls that a further example made."""

# Families are listed most promising first, and each one tried costs a compilation.
_MOST_FAMILIES = 3
_MOST_ELEMENTS = 2**29
# On a CPU, a pointwise conv with so few channels spends more on changing the layout than its zeros save.
_THIN = 32


class Timing(NamedTuple):
    form: Form
    kernel: str
    microseconds: float


def input_shape(step: Step, size: Size) -> tuple[int, ...] | None:
    """The step's input at another size. None if that size does not concern it."""
    if not isinstance(size, int):
        return size[step.name].step.x.shape if step.name in size else None
    shape = (size, step.x.shape[-1]) if step.is_linear else (size, *step.x.shape[1:])
    return shape if step.is_linear or math.prod(shape) <= _MOST_ELEMENTS else None


@dataclass
class Trial:
    """A step with stand-ins for its tensors. `layout` is its group's, and None for the dense model's own."""

    step: Step
    weight: LayerWeight
    shape: tuple[int, ...]
    layout: Layout | None
    zeros: float = 0.0
    """The share of them in the input. It counts only in eight bits."""

    @cached_property
    def call(self) -> CallSpec:
        step, dtype, weight_shape = self.step, self.step.y.dtype, self.weight.layer.weight.shape
        layout = (self.layout if step.inner_y else None) or step.y.layout(step.is_linear)
        operation = Operation(step.convolution, step.activation, step.pool, layout)
        x = replace(
            step.x.resized(self.shape, self.layout if step.inner_x else None, step.is_linear), dtype=dtype
        )
        term = Spec((weight_shape[0],), (1,), torch.float32, x.device)
        bias = step.bias and replace(term, dtype=dtype if step.bias.dtype == dtype else term.dtype)
        shape = output_shape(operation._replace(pool=None), torch.empty(x.shape, device="meta"), weight_shape)
        inner = self.layout if step.inner_residual else None
        residual = step.residual and step.residual.resized(shape, inner, step.is_linear)
        terms = (term, term) if step.norm else (None, bias)
        if (own := self.weight.eight_bit_dtype) is None:
            return CallSpec(operation, x, (*terms, residual))
        x = replace(x, dtype=own) if step.rounded_x else x
        residual = replace(residual, dtype=own) if residual and step.residual_scales else residual
        samples = math.prod(x.shape[:-1]) if step.is_linear else x.shape[0]
        of_residual, of_output = (
            weight_shape[0] * bool(each) for each in (step.residual_scales, step.output_scales)
        )
        scales = 0, samples * (step.rounded_x and not of_output), of_residual, of_output
        return CallSpec(operation._replace(float_dtype=dtype), x, (*terms, residual), scales, self.zeros)

    @cached_property
    def _tensors(self) -> tuple[Tensor, Epilogue]:
        return simplified(self.call.operation, *self.call.samples(self.step.y.device, self.step.y.dtype))

    def packed(self, form: Form) -> StoredWeight:
        return self.weight.for_timing(form, shares=True).to(self.step.y.dtype)

    def refusals(self, packed: StoredWeight) -> dict[str, str | None]:
        return refusals(self.call.operation, self._tensors[0], packed, self._tensors[1])

    def time(self, packed: StoredWeight, kernel: str, x: Tensor | None = None) -> float:
        own, epilogue = self._tensors
        return tune(self.call.operation._replace(kernel=kernel), own if x is None else x, packed, epilogue)

    def time_sparse(self, packed: StoredWeight) -> list[Timing]:
        able = [name for name, reason in self.refusals(packed).items() if reason is None and name != DENSE]
        kernels = [name for name in able if not FAMILIES[name].skips_input_zeros][:_MOST_FAMILIES]
        return [Timing("sparse", kernel, self.time(packed, kernel)) for kernel in kernels]

    def time_dense(self) -> Timing:
        return Timing("dense", DENSE, self.time(self.packed("dense"), DENSE))

    def time_unpacked(self) -> list[Timing]:
        """Every kernel for a dense weight in eight bits. The library's convs, which widen it, come last."""
        packed = self.packed("dense")
        kernels = [name for name, reason in self.refusals(packed).items() if reason is None and name != DENSE]
        if not (kernels and packed.rounds_input) or self._problem(packed).is_pointwise:
            kernels.append(DENSE)
        return [Timing("dense", kernel, self.time(packed, kernel)) for kernel in kernels]

    def time_skipping(self, form: Form, call: LayerCall, rivals: Sequence[Timing]) -> list[Timing]:
        """The kernels that skip the zeros in this call's input, where they have a chance against `rivals`."""
        if self.step.x.device.type != "cuda" or self.weight.quantization or call.zeros < MANY_ZEROS:
            return []
        packed, best = self.packed(form), min((each.microseconds for each in rivals), default=math.inf)
        problem = self._problem(packed)
        return [
            Timing(form, name, self.time(packed, name, self._input_like(call)))
            for name, family in FAMILIES.items()
            if family.skips_input_zeros
            and not family.refusal(problem, packed)
            and family.least_microseconds(problem, packed, call.zeros) <= best
        ]

    def time_unpruned(self) -> list[Timing]:
        """Kernels that skip nothing here, but fuse everything and read layouts that PyTorch would copy."""
        is_rounded = self.weight.eight_bit_dtype is not None
        if self.step.is_linear and not is_rounded:
            return []
        filters, channels, *taps = self.weight.layer.weight.shape
        is_thin = taps == [1, 1] and min(filters, channels) <= _THIN and self.layout == "channels_last"
        is_on_cpu = self.step.x.device.type == "cpu"
        may_widen = (
            (is_thin or is_rounded or not self.weight.sparse) if is_on_cpu else self.layout == "feature_major"
        )
        problem = self._problem(self.packed("sparse" if self.weight.sparse else "dense"))
        return [
            Timing(form, name, self.time(packed, name))
            for name, family in FAMILIES.items()
            if (not self.weight.quantization if (form := family.unpruned_form) == "dense" else may_widen)
            and family.gains_on_unpruned(problem)
            and not self.refusals(packed := self.packed(form))[name]
        ]

    def run(self, packed: StoredWeight, kernel: str) -> None:
        """Leaves in the weight whatever the kernel derives from it."""
        x, epilogue = self._tensors
        run(self.call.operation._replace(kernel=kernel), x, PackedWeight(packed), epilogue)

    def _problem(self, packed: StoredWeight) -> Problem:
        return describe(*lowered(self.call.operation, self._tensors[0], packed, self._tensors[1])[:4])

    def _input_like(self, call: LayerCall) -> Tensor:
        """The call's own values. At another size only its share of zeros is kept."""
        x = self.call.x.sample(self.step.y.dtype, call.zeros)
        is_same = call.values is not None and call.values.shape == x.shape and all(x.stride())
        return x.copy_(call.values) if is_same and call.values is not None else x


def held_bytes(trials: Sequence[Trial], timings: Sequence[Timing]) -> int:
    """The memory of a layer that has run each of its trials with that kernel, and in that form."""
    forms = {form: trials[0].packed(form) for form in {each.form for each in timings}}
    for trial, timing in zip(trials, timings, strict=True):
        trial.run(forms[timing.form], timing.kernel)
    return sum(each.resident_bytes() for each in forms.values())


_times: dict[Hashable, float] = {}


def _microseconds(key: Hashable, spec: Spec, function: Callable[[Tensor], object]) -> float:
    if (known := _times.get((key, spec))) is not None:
        return known
    x = spec.sample(spec.dtype)
    result = function(x)
    if isinstance(result, Tensor) and result.data_ptr() == x.data_ptr():
        return 0.0
    time, is_disturbed = timed([lambda: function(x)], x.device, repeats=3)
    if not is_disturbed:
        _times[key, spec] = time
    return time


def conversion_microseconds(spec: Spec, layout: Layout, is_linear: bool) -> float:
    return _microseconds(layout, spec, lambda x: to_layout(x, layout, is_linear=is_linear))


def pool_microseconds(pool: Node, layout: Layout | None) -> float:
    """A CPU pools several times faster in channels-last. Zero elsewhere, or if the window is not constant."""
    source, *rest = pool.all_input_nodes
    spec = spec_of(source)
    if rest or spec is None or spec.device.type != "cpu" or not callable(call := pool.target):
        return 0.0
    # Feature-major maps are pooled as standard ones, with batch and channels swapped.
    spec = spec.resized(spec.shape, "standard" if layout == "feature_major" else layout, False)
    key = call, repr((pool.args[1:], pool.kwargs)), torch.get_num_threads()
    return _microseconds(key, spec, lambda x: call(x, *pool.args[1:], **pool.kwargs))
