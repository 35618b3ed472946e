"""The report of `explain`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight
from zeroskip._formats.parameters import packed_weight
from zeroskip._graph.capture import CapturedForward
from zeroskip._graph.record import Decision, decision_of, record_of, state_of
from zeroskip._graph.weights import sparsity_of
from zeroskip._html import Bar
from zeroskip._kernels import DENSE
from zeroskip._kernels.problem import ACTIVATIONS, IN_FLOATING_POINT
from zeroskip._model.layers import Layer, find_layers
from zeroskip._model.quantized import quantization_of
from zeroskip._model.rounding import LARGEST
from zeroskip._ops.dispatch import resolve
from zeroskip._report import Report, format_bytes, format_microseconds, table
from zeroskip._runtime.gpu import STAND_IN_VARIABLE, gpu_of


@dataclass(frozen=True)
class LayerExplanation:
    """Times are of the layer with what is fused into it, on the example, and None where it was not timed."""

    name: str
    pattern: str
    sparsity: float
    kernel: str
    reason: str
    fused: tuple[str, ...]
    layout: str | None
    microseconds: float | None
    dense_microseconds: float | None
    input_zeros: float | None
    """The share of its input that was zero on the example."""
    packed: bool
    """Whether it holds its weight without the zeros."""
    bytes: int
    dense_bytes: int
    precision: str | None = None
    """"int8", "fp8" or "int8-weights", if it is quantized."""

    @property
    def speedup(self) -> float | None:
        return _ratio(self.dense_microseconds, self.microseconds)


@dataclass(repr=False)
class Explanation(Report):
    layers: list[LayerExplanation]
    goal: str | None
    microseconds: float | None
    dense_microseconds: float | None
    """Sums over the timed layers."""
    model_microseconds: float | None
    dense_model_microseconds: float | None
    """The whole model by the clock, against the dense one run the same way, where they were raced."""
    bytes: int
    dense_bytes: int
    """Of the whole model."""
    notes: list[str]
    compiled: bool
    """Whether Inductor runs the ops between the layers, at the tuned shapes."""
    cuda_graph: bool
    search: Any = None
    """The `SearchReport`, if the model came from `optimize`."""
    stand_in: str | None = None
    """The GPU's name, as in "NVIDIA H200 as sm_86", if ZEROSKIP_ARCH makes it stand in for another."""

    @property
    def speedup(self) -> float | None:
        """Of the layers alone."""
        return _ratio(self.dense_microseconds, self.microseconds)

    def parts(self) -> Iterator[RenderableType]:
        numbers = ("zeros", "input zeros", "time", "vs dense", "size")
        headers = ("layer", "pattern", *numbers[:2], "kernel", "fused", *numbers[2:], "reason")
        longest = max((layer.microseconds or 0 for layer in self.layers), default=0)
        yield table(headers, (_row(layer, longest) for layer in self.layers), right=numbers)
        yield ""
        if layers := _against(self.microseconds, self.dense_microseconds):
            yield f"Layers: {layers} for dense with the same fusion."
        if whole := _against(self.model_microseconds, self.dense_model_microseconds):
            yield f"Whole model: {whole} for the unfused dense model."
        grew = self.goal == "speed" and self.bytes > self.dense_bytes
        hint = " Some layers keep a second form for speed: goal='memory' holds less." if grew else ""
        yield f"Memory: {format_bytes(self.bytes)} against {format_bytes(self.dense_bytes)} dense.{hint}"
        ways = ["compiled by Inductor"] * self.compiled + ["replayed as a CUDA graph"] * self.cuda_graph
        if ways:
            yield f"At the tuned shapes it is {' and '.join(ways)}."
        if self.stand_in:
            yield f"By {STAND_IN_VARIABLE} it runs on {self.stand_in}. The dense kernels are the GPU's own."
        yield from self.notes
        if self.search is not None:
            yield from ("", self.search)


def explain(model: nn.Module) -> Explanation:
    captured = [m for m in model.modules() if isinstance(vars(m).get("forward"), CapturedForward)]
    is_part = record_of(model) is None and not captured
    fused = {each for owner in ([model] if is_part else captured) for each in owner.modules()}
    planned = [layer for layer in find_layers(model) if decision_of(layer)]
    layers = [_explain_layer(layer, layer.module in fused) for layer in planned]
    record = next(filter(None, map(record_of, model.modules())), None)
    if not layers and record is None:
        raise ZeroskipError(
            f"{type(model).__name__} is not accelerated. Pass what zeroskip.accelerate returns, or use "
            "zeroskip.inspect on a plain model."
        )
    timed = [layer for layer in layers if layer.microseconds is not None]
    tensors = itertools.chain(model.parameters(), model.buffers())
    plain_bytes = sum(tensor.nbytes for tensor in tensors if not isinstance(tensor, PackedWeight))
    swapped = [own for own, layer in zip(layers, planned, strict=True) if packed_weight(layer) is not None]
    is_current = all(state_of(each) == decision_of(each).state for each in planned)
    captures = [vars(owner)["forward"].capture for owner in captured]
    return Explanation(
        layers,
        None if record is None else record.request.goal,
        _sum([layer.microseconds for layer in timed]),
        _sum([layer.dense_microseconds for layer in timed]),
        record.microseconds if record and is_current else None,
        record.dense_microseconds if record and is_current else None,
        plain_bytes + sum(layer.bytes for layer in swapped),
        plain_bytes + sum(layer.dense_bytes for layer in swapped),
        list(
            dict.fromkeys([*(record.notes if record else ()), *(n for each in captures for n in each.notes)])
        ),
        any(each.is_compiled for each in captures) and is_current,
        any(each.is_replayed for each in captures) and is_current,
        record and record.search,
        next((gpu.name for each in model.parameters() if (gpu := gpu_of(each.device)) and gpu.real), None),
    )


def _explain_layer(layer: Layer, is_captured: bool) -> LayerExplanation:
    weight, packed, made = layer.weight, packed_weight(layer), decision_of(layer)
    kernel, remark = _running_kernel(packed, made) if layer.has_kernels else (DENSE, None)
    sparsity = sparsity_of(weight)
    if state_of(layer) != made.state or kernel != made.kernel:
        pattern = packed.pattern if packed is not None and packed.stored.is_sparse else made.pattern
        reason = "not timed since it was moved, cast or given another weight"
        if kernel == DENSE and packed is not None and packed.stored.is_sparse and not packed.precision:
            reason = f"unpacked on each call; {reason}"
        fused = made.fused
        if fused and not _fuses(weight, activation := made.call.operation.activation):
            fused = fused[: fused.index(activation)]
        made = Decision(pattern if sparsity else "dense", kernel, reason, fused, input_zeros=made.input_zeros)
    dense_bytes = weight.numel() * weight.element_size()
    return LayerExplanation(
        layer.name,
        made.pattern,
        sparsity,
        kernel,
        "; ".join(filter(None, (made.reason, remark))),
        made.fused if is_captured and packed is not None else (),
        made.layout if is_captured or made.call is None else None,
        made.microseconds,
        made.dense_microseconds,
        made.input_zeros,
        packed=packed is not None and packed.stored.is_sparse,
        bytes=dense_bytes if packed is None else packed.stored.resident_bytes(),
        dense_bytes=dense_bytes,
        precision=getattr(quantization_of(layer) if packed is None else packed, "precision", None),
    )


def _running_kernel(weight: PackedWeight | None, made: Decision) -> tuple[str, str | None]:
    """What the dispatcher would run now on an input like the example's, and a remark on its precision."""
    if weight is None or made.call is None or weight.is_meta:
        return DENSE if weight is None else "any", None
    was_cast = made.state[1] != weight.dtype  # If not, the layer may compute in autocast's dtype.
    x, epilogue = made.call.samples(weight.device, weight.dtype if was_cast else made.call.dtype)
    operation = made.call.operation
    if was_cast and operation.float_dtype:
        operation = operation._replace(float_dtype=weight.dtype)
    operation = operation if _fuses(weight, operation.activation) else operation._replace(activation=None)
    call, problem, family, config = resolve(operation, x, weight.stored, epilogue, weight.description)
    is_widened = weight.precision is not None and problem.weight_dtype not in LARGEST
    return family.name, IN_FLOATING_POINT if is_widened else family.remark(problem, call.weight, config)


def _fuses(weight: Tensor, activation: str | None) -> bool:
    """A CPU's kernels know more activations than a GPU's."""
    return weight.is_cpu or activation in ACTIVATIONS


def _row(layer: LayerExplanation, longest: float) -> list[str | Bar]:
    short = {"batch_norm": "bn", "residual": "add", "max_pool": "pool"}
    return [
        layer.name or "(the model)",
        " ".join(filter(None, (layer.pattern, layer.precision))),
        "" if math.isnan(layer.sparsity) else f"{layer.sparsity:.0%}",
        "" if layer.input_zeros is None else f"{layer.input_zeros:.0%}",
        layer.kernel,
        "+".join(short.get(part, part) for part in layer.fused),
        Bar(format_microseconds(layer.microseconds), _ratio(layer.microseconds, longest) or 0),
        "" if layer.speedup is None else f"{layer.speedup:.2f}x",
        format_bytes(layer.bytes),
        layer.reason,
    ]


def _against(ours: float | None, dense: float | None) -> str:
    if not (ours and dense):
        return ""
    return f"{dense / ours:.2f}x, at {format_microseconds(ours)} against {format_microseconds(dense)}"


def _ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first and second else None


def _sum(times: list[float | None]) -> float | None:
    return None if None in times or not times else sum(filter(None, times))
