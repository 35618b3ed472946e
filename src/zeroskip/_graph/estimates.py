"""What a model would gain from a pattern, measured on stand-in weights before anything is pruned."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight, store
from zeroskip._formats.patterns import Pattern, parse_pattern
from zeroskip._graph.capture import Capture, CapturedForward
from zeroskip._graph.groups import LayoutGroup
from zeroskip._graph.installation import install
from zeroskip._graph.observation import Feed, observe_calls, observe_graphs
from zeroskip._graph.planning import GroupPlan, Planner, Settings, groups_to_plan
from zeroskip._graph.program import Mode
from zeroskip._graph.record import unrounded_twin
from zeroskip._graph.steps import Step
from zeroskip._graph.timing import Timing, Trial, conversion_microseconds
from zeroskip._graph.weights import LayerWeight, layer_weights
from zeroskip._kernels import DENSE
from zeroskip._kernels.layout import Layout
from zeroskip._model.agreement import repeatable
from zeroskip._model.batches import Forward, copied, model_device, model_dtype, move, run_batch
from zeroskip._model.copies import copy_model
from zeroskip._model.rounding import Precision, Quantization
from zeroskip._pruning import Timings, mask
from zeroskip._runtime.timer import race

_DENSE = Pattern("dense")
_GPU_PATTERNS = ("2:4", "shuffled:16", "shuffled:32", "shuffled:64", "128:2:8", "unstructured")
_CPU_PATTERNS = ("unstructured", "shuffled:4", "shuffled:16")
# What one-shot pruning can afford. A group's layout is the one that suits these best.
_LIKELY = (("2:4", 0.5), ("shuffled:64", 0.5))


class Estimator:
    """`model` must be plain and in eval mode. It is never run or changed.

    Its quantized layers are imagined in floating point, unless it `keeps_rounding`. That needs the whole
    model's `microseconds`, which are otherwise measured.
    """

    def __init__(
        self, model: nn.Module, feed: Feed, microseconds: float | None = None, *, keeps_rounding: bool = False
    ) -> None:
        self.weights = layer_weights(copy_model(model, share_weights=True).requires_grad_(False))
        self._model = unrounded_twin(model, keeps_maps=keeps_rounding).requires_grad_(False)
        self._feed, self._microseconds, self._keeps_rounding = feed, microseconds, keeps_rounding
        self._calls, _ = observe_calls(model := self._model, feed)
        self._capture = Capture((), Mode(), replays_any_shape=model_device(model).type == "cuda")
        graphs = observe_graphs(model, feed, self._capture)
        self._groups = groups_to_plan(
            graphs, self._calls, self.weights if keeps_rounding else layer_weights(model)
        )
        self._stand_in = lru_cache(maxsize=32)(_stand_in)
        self._dense_weights = self.imagined(_DENSE, 0.0, ())
        self._dense_plan = self.plan(self._dense_weights)

    @property
    def calls(self) -> Collection[str]:
        """The layers that the example calls, in order."""
        return self._calls

    def multiplies(self, name: str) -> int:
        call = self._calls.get(name)
        return (
            0
            if call is None
            else call.count * math.prod(call.step.y.shape) * self.weights[name].layer.weight[0].numel()
        )

    def imagined(self, pattern: Pattern, sparsity: float, names: Collection[str]) -> dict[str, LayerWeight]:
        """The weights, with the named ones pruned and the others dense."""
        return {
            name: self._imagine(name, pattern if name in names else _DENSE, sparsity) for name in self.weights
        }

    def plan(self, weights: Mapping[str, LayerWeight]) -> list[GroupPlan]:
        return Planner(self._calls, weights, Settings(times_dense=False)).plan(self._groups)

    def layer_times(self, plans: Sequence[GroupPlan]) -> dict[str, float]:
        """Of every layer that is called. A group's conversions are shared out among its steps."""
        times: dict[str, list[float]] = defaultdict(list)
        for plan in plans:
            own = [step.sizes[0].chosen.microseconds for step in plan.steps]
            for step, time in zip(plan.steps, own, strict=True):
                fit = self._fit_of(step.sizes[0].chosen)
                times[step.step.name].append(time * fit + (plan.microseconds - sum(own)) / len(own))
        return {
            name: call.count * sum(times[name]) / len(times[name])
            if name in times
            else self._apart[name] * self._fit
            for name, call in self._calls.items()
        }

    @cached_property
    def dense_microseconds(self) -> float:
        """The whole dense model at its best here: fused or not, and on a GPU replayed as a graph."""
        return self._microseconds or min(self._race(self._dense_models))

    def speedup_of(self, pruned: nn.Module) -> float:
        """At least 1, since `accelerate` leaves a model dense rather than slow it down."""
        weights = layer_weights(pruned := copy_model(pruned, share_weights=True).requires_grad_(False))
        plans = self.plan(weights)
        if not any(step.sizes[0].chosen.form == "sparse" for plan in plans for step in plan.steps):
            return 1.0
        ours, *dense = self._race([self._fused(pruned, plans, weights), *self._dense_models])
        return max(1.0, min(dense) / ours)

    @cached_property
    def _dense_models(self) -> list[nn.Module]:
        fused, plain = (copy_model(self._model, share_weights=True) for _ in range(2))
        if self._capture.replays_any_shape:
            CapturedForward(plain, self._capture)
        return [self._fused(fused, self._dense_plan, self._dense_weights), plain]

    def _fused(
        self, model: nn.Module, plans: Sequence[GroupPlan], weights: Mapping[str, LayerWeight]
    ) -> nn.Module:
        install(model, plans, weights, "speed")
        CapturedForward(model, Capture((), Mode(), self._capture.replays_any_shape))
        return model

    def _race(self, models: Sequence[nn.Module]) -> list[float]:
        with repeatable(), torch.no_grad():
            return race([partial(self._feed, model) for model in models], model_device(self._model))

    @cached_property
    def dense_times(self) -> dict[str, float]:
        return self.layer_times(self._dense_plan)

    def detour_microseconds(self, name: str) -> float:
        """What a conv in floating point adds among others in eight bits: a conversion on either side."""
        call, rounding = self._calls[name], self.weights[name].quantization
        if call.step.is_linear or rounding is None or not rounding.is_static:
            return 0.0
        maps = (spec.resized(spec.shape, "standard", False) for spec in (call.step.x, call.step.y))
        return call.count * sum(conversion_microseconds(spec, "channels_last", False) for spec in maps)

    @property
    def rest(self) -> float:
        """The time of all that is not a layer or fused into one."""
        return max(0.0, self.dense_microseconds - sum(self.dense_times.values()))

    def timings(self, patterns: Sequence[Pattern], *, keeps_layouts: bool = False) -> Timings:
        """For a pruner that mixes patterns, and so needs each layer's time apart from its neighbours'.

        With `keeps_layouts` no other layouts are tried than the dense model's, which takes far less time.
        """
        places = defaultdict(list)
        for group, plan in zip(self._groups, self._dense_plan, strict=True):
            layouts = [plan.layout] if keeps_layouts else self._layouts_for_a_mix(group)
            for step in group.steps:
                places[step.name].append((step, group, layouts))

        def layer(name: str, pattern: Pattern, sparsity: float) -> float:
            if name not in places:
                return self.dense_times.get(name, 0.0) if pattern == _DENSE else math.inf
            times = [
                min(self._time(step, group, layout, pattern, sparsity) for layout in layouts)
                for step, group, layouts in places[name]
            ]
            return self._calls[name].count * sum(times) / len(times)

        return Timings(patterns, layer, self.rest, self.speedup_of, self.dense_microseconds)

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self._calls, self._dense_weights, Settings())

    @cached_property
    def _apart(self) -> dict[str, float]:
        """The time of each layer that cannot be packed, and so is no step."""
        planned = {step.name for group in self._groups for step in group.steps}
        return {
            name: call.count
            * Trial(call.step, self._dense_weights[name], call.step.x.shape, None).time_dense()[2]
            for name, call in self._calls.items()
            if name not in planned
        }

    @cached_property
    def _fit(self) -> float:
        """Where the dense model as a whole beats the sum of its layers, they are that much faster in it."""
        counts = {name: call.count for name, call in self._calls.items()}
        steps = [step for plan in self._dense_plan for step in plan.steps]
        times = {step.step.name: step.sizes[0].chosen.microseconds * counts[step.step.name] for step in steps}
        return min(1.0, self.dense_microseconds / max(1e-9, sum((times | self._apart).values())))

    def _fit_of(self, timing: Timing) -> float:
        """On a GPU the cause is a warm cache, which helps every kernel. On a CPU it helps dense alone."""
        return self._fit if timing.kernel == DENSE or model_device(self._model).type == "cuda" else 1.0

    def _layouts_for_a_mix(self, group: LayoutGroup) -> list[Layout | None]:
        if not group.is_free:
            return [None]
        if group.is_linear:  # Such a group is small, and its layers tend to take one pattern.
            return [None, "feature_major"]

        def likely_time(layout: Layout | None) -> float:
            options = [(_DENSE, 0.0), *((parse_pattern(name), sparsity) for name, sparsity in _LIKELY)]
            return sum(
                min(self._time(step, group, layout, *each) for each in options) for step in group.steps
            )

        return [min(self._planner.layouts(group), key=likely_time)]

    def _time(
        self, step: Step, group: LayoutGroup, layout: Layout | None, pattern: Pattern, sparsity: float
    ) -> float:
        weight = self._imagine(step.name, pattern, sparsity)
        trial = Trial(step, weight, step.x.shape, layout, self._calls[step.name].stand_in_zeros)
        if pattern == _DENSE:
            timings = trial.time_unpacked() if weight.quantization else [trial.time_dense()]
            timings += trial.time_unpruned()
        else:
            timings = [] if weight.sparse is None else trial.time_sparse(trial.packed("sparse"))
        fastest = min((each.microseconds * self._fit_of(each) for each in timings), default=math.inf)
        return fastest + self._planner.conversions(group, layout) / len(group.steps)

    def _imagine(self, name: str, pattern: Pattern, sparsity: float) -> LayerWeight:
        real = self.weights[name]
        imagined = copy.copy(real) if self._keeps_rounding else real.in_floating_point()
        imagined.sparse = None if pattern == _DENSE else self._stand_in(_Like.of(imagined), pattern, sparsity)
        return imagined


def timings_for_pruning(
    model: nn.Module,
    batch: Any,
    forward: Forward | None,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
) -> Timings:
    def placed(model: nn.Module) -> nn.Module:
        return copy_model(model, share_weights=True).to(device=device, dtype=dtype)

    try:
        model = placed(model)
        batch = move(batch, model_device(model), model_dtype(model) if dtype or forward is None else None)
        estimator = Estimator(model, lambda each: run_batch(each, copied(batch), forward))
        names = _GPU_PATTERNS if model_device(model).type == "cuda" else _CPU_PATTERNS
        timings = estimator.timings([parse_pattern(name) for name in names])
        return replace(timings, speedup_of=lambda pruned: estimator.speedup_of(placed(pruned)))
    except torch.OutOfMemoryError as error:
        raise ZeroskipError(
            "the pattern 'auto' times the whole model, which does not fit on the device. "
            "Name a pattern, with budget=True."
        ) from error


def sizes_for_pruning(model: nn.Module, patterns: Sequence[Pattern], total: int) -> Timings:
    """Bytes in place of times. The accelerated model holds `total` of them."""
    weights, stand_in = layer_weights(model), lru_cache(maxsize=32)(_stand_in)

    def layer(name: str, pattern: Pattern, sparsity: float) -> float:
        like = _Like.of(weights[name])
        if pattern == _DENSE:
            return like.shape.numel() * (1 if like.precision else like.dtype.itemsize)
        stored = None if weights[name].obstacle else stand_in(like, pattern, sparsity)
        return math.inf if stored is None else stored.nbytes

    return Timings(patterns, layer, 0.0, baseline=total)


class _Like(NamedTuple):
    """All of a weight that its time and size depend on, but for its zeros."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    groups: int
    precision: Precision | None
    is_static: bool

    @classmethod
    def of(cls, own: LayerWeight) -> "_Like":
        weight, rounding = own.layer.weight, own.quantization
        rounded = (rounding.precision, rounding.is_static) if rounding else (None, False)
        return cls(weight.shape, weight.dtype, weight.device, own.layer.groups, *rounded)


def _stand_in(like: _Like, pattern: Pattern, sparsity: float) -> StoredWeight | None:
    """None where the pattern does not fit the shape."""
    # The order of the rows costs a kernel nothing, so the search for one is skipped.
    name = f"vector:{pattern.rows}" if pattern.kind == "shuffled" else str(pattern)
    generator = torch.Generator(like.device).manual_seed(0)
    weight = torch.empty(like.shape, device=like.device).uniform_(0.5, 1, generator=generator)
    scales = weight.new_ones(like.shape[1] * like.groups)
    rounding = like.precision and Quantization.nearest(weight, like.precision, scales, like.is_static)
    try:
        return store(
            (weight * mask(weight, name, sparsity, groups=like.groups)).to(like.dtype), name, rounding
        )
    except ZeroskipError:
        return None
