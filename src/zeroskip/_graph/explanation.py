"""The report of `explain`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from rich.console import RenderableType
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._html import Bar
from zeroskip._model.layers import Layer, find_layers
from zeroskip._nn.packed import PackedLayer
from zeroskip._nn.record import DECISION, record_of
from zeroskip._report import Report, format_bytes, table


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
        yield from self.notes


def explain(model: nn.Module) -> Explanation:
    layers = [_explain_layer(layer) for layer in find_layers(model) if DECISION in vars(layer.module)]
    record = next(filter(None, map(record_of, model.modules())), None)
    if not layers and record is None:
        raise ZeroskipError(
            f"{type(model).__name__} is not accelerated. Pass what zeroskip.accelerate returns, or use "
            "zeroskip.inspect on a plain model."
        )
    timed = [layer for layer in layers if layer.microseconds is not None]
    plain_bytes = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
    swapped = [layer for layer in layers if isinstance(model.get_submodule(layer.name), PackedLayer)]
    return Explanation(
        layers,
        record and record.goal,  # type: ignore[arg-type]
        _sum([layer.microseconds for layer in timed]),
        _sum([layer.dense_microseconds for layer in timed]),
        None if record is None else record.microseconds,
        None if record is None else record.dense_microseconds,
        plain_bytes + sum(layer.bytes for layer in swapped),
        plain_bytes + sum(layer.dense_bytes for layer in swapped),
        [] if record is None else list(dict.fromkeys(record.notes)),
    )


def format_microseconds(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"


def _explain_layer(layer: Layer) -> LayerExplanation:
    module, weight = layer.module, getattr(layer.module, "weight")  # noqa: B009
    dense_bytes = weight.numel() * weight.element_size()
    forms = module._forms if isinstance(module, PackedLayer) else {}
    held = sum(form.resident_bytes() for form in forms.values()) if forms else dense_bytes
    decision = asdict(vars(module)[DECISION])
    return LayerExplanation(
        layer.name, **decision, packed="sparse" in forms, bytes=held, dense_bytes=dense_bytes
    )


def _row(layer: LayerExplanation, longest: float) -> list[str | Bar]:
    short = {"batch_norm": "bn", "residual": "add", "max_pool": "pool"}
    return [
        layer.name or "(the model)",
        layer.pattern,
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
