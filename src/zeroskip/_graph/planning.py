"""Chooses each zone's layout and each step's kernel, by measurement."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from zeroskip._graph.capture import Capture, LayerCall
from zeroskip._graph.steps import Step, find_steps
from zeroskip._graph.timing import Size, Timing, Trial, conversion_microseconds, input_shape
from zeroskip._graph.weights import LayerWeight
from zeroskip._graph.zones import Zone, zones_in, zones_outside_traces
from zeroskip._kernels.layout import Layout
from zeroskip._nn.route import Choice
from zeroskip._progress import track

# A sparse kernel has to beat dense by more than the timer's noise.
MARGIN = 0.97
# With goal="memory" a layer should hold little more than its packed size. Failing that, it may hold this
# share of its dense size. A few small tables do not count.
_OVER_PACKED, _SHARE_OF_DENSE, _SMALL_BYTES = 1.2, 0.9, 2**14


class Caution(IntEnum):
    """Each level is tried only if the whole model was slower than dense at the one before."""

    NONE = 0
    OWN_LAYOUTS = 1
    """Every tensor keeps the dense model's layout, and dense layers stay PyTorch's own."""
    ALL_DENSE = 2


@dataclass(frozen=True)
class Settings:
    goal: str = "speed"
    cuda_graph: bool = False
    sizes: Sequence[Size] = ()
    caution: Caution = Caution.NONE
    may_unpack: bool = True
    """Whether a sparse layer's dense weight may be built, to be timed."""
    times_dense: bool = True
    """Whether each step is also timed dense in the layout that suits dense, for the report."""


@dataclass
class Measured:
    """A step at one size."""

    elements: int
    timings: list[Timing]
    chosen: Timing
    refusals: dict[str, str | None] = field(default_factory=dict)
    lost_on_host: bool = False
    is_stacked: bool = False
    for_fewer: Timing | None = None
    """A kernel that loses at this size to unpacking the weight, whose cost does not fall with the size."""


@dataclass
class StepPlan:
    step: Step
    layout: Layout
    """Of its output."""
    sizes: list[Measured]
    """The example's comes first."""
    is_plain: bool
    """Whether the model's own modules run it, unfused."""
    input_zeros: float
    dense_microseconds: float | None = None

    @property
    def choices(self) -> list[Choice]:
        """Each kernel serves the sizes that are nearer to its own than to another's, by ratio."""
        ordered = sorted(self.sizes, key=lambda size: size.elements)
        choices = [
            Choice(*size.chosen[:2], math.sqrt(size.elements * larger.elements))
            for size, larger in zip(ordered, ordered[1:], strict=False)  # noqa: RUF007
            if size.chosen[:2] != larger.chosen[:2]
        ]
        smallest, largest = ordered[0], ordered[-1]
        if (skipping := smallest.for_fewer) is not None:
            even = smallest.elements * smallest.chosen.microseconds / skipping.microseconds
            choices.insert(0, Choice(*skipping[:2], even))
        if largest.chosen.kernel == "ecr":  # With more positions the tensor cores soon overtake it.
            return [*choices, Choice(*largest.chosen[:2], 2 * largest.elements), Choice("dense", "dense")]
        return [*choices, Choice(*largest.chosen[:2])]


class Stack(NamedTuple):
    """Layers that share one launch on a single token, in the order of their calls."""

    names: list[str]
    kernel: str


@dataclass
class ZonePlan:
    zone: Zone
    layout: Layout | None
    """None keeps the dense model's layouts."""
    steps: list[StepPlan]
    microseconds: float
    stacks: list[Stack] = field(default_factory=list)


def find_zones(found: Capture, weights: Mapping[str, LayerWeight], *, fuse: bool = True) -> list[Zone]:
    eligible = {name for name in found.calls if weights[name].obstacle is None}
    zones = [
        zone
        for trace in (found.traces if fuse else [])
        for zone in zones_in(trace, find_steps(trace, eligible))
    ]
    traced = {step.name for zone in zones for step in zone.steps}
    linears = {name for name in eligible if weights[name].layer.kind != "conv2d"}
    rest = {
        name: call
        for name, call in found.calls.items()
        if name in eligible - traced and (name in linears or len(call.x.shape) == 4)
    }
    return [*zones, *zones_outside_traces(rest, linears)]


class Planner:
    def __init__(self, found: Capture, weights: Mapping[str, LayerWeight], settings: Settings) -> None:
        self._calls, self._weights, self._settings = found.calls, weights, settings
        self._clocked: dict[object, bool] = {}
        self._held: dict[object, float] = {}

    def plan(self, zones: Sequence[Zone]) -> list[ZonePlan]:
        return [self._plan_zone(zone) for zone in track(zones, "Timing kernels")]

    def dense_microseconds(self, step: Step, zone: Zone) -> float:
        """The dense family's time in the layout that suits it."""
        prefers_channels_last = zone.is_free and not zone.is_linear and step.x.device.type == "cuda"
        trial = Trial(
            step, self._weights[step.name], step.x.shape, "channels_last" if prefers_channels_last else None
        )
        return trial.time_dense()[0].microseconds

    def _plan_zone(self, zone: Zone) -> ZonePlan:
        best = None
        for layout in self.layouts(zone):
            best = self._plan_in(zone, layout, math.inf if best is None else best.microseconds) or best
        assert best is not None
        for plan in best.steps:
            if self._settings.times_dense and self._may_run_dense(plan.step):
                timed = [
                    each.microseconds for each in plan.sizes[0].timings if each[:2] == ("dense", "dense")
                ]
                plan.dense_microseconds = min([self.dense_microseconds(plan.step, zone), *timed])
        return best

    def layouts(self, zone: Zone) -> list[Layout | None]:
        """The likeliest comes first, so that the others can be given up early. It also wins a tie."""
        if not zone.is_free or self._settings.caution:
            return [None]
        if zone.is_linear:
            return (
                [None, "feature_major"] if any(self._weights[s.name].sparse for s in zone.steps) else [None]
            )
        if zone.steps[0].x.device.type == "cuda":
            return ["feature_major", "channels_last", *([None] if zone.trace is None else [])]
        return [None, "channels_last", "feature_major"]

    def _plan_in(self, zone: Zone, layout: Layout | None, bound: float) -> ZonePlan | None:
        total, plans = self.conversions(zone, layout), []
        steps = (
            track(zone.steps, f"Timing {layout or 'standard'} layers") if len(zone.steps) > 8 else zone.steps
        )
        for step in steps:
            if total >= bound:
                return None
            plans.append(self._plan_step(step, layout))
            total += sum(size.chosen.microseconds for size in plans[-1].sizes)
        return ZonePlan(zone, layout, plans, total) if total < bound else None

    def conversions(self, zone: Zone, layout: Layout | None) -> float:
        if layout is None:
            return 0.0
        kind, step = zone.is_linear, zone.steps[0]
        cost = sum(conversion_microseconds(spec, layout, kind) for spec in zone.entering) + sum(
            conversion_microseconds(spec.resized(spec.shape, layout, kind), spec.layout(kind), kind)
            for spec in zone.leaving
        )
        return cost * sum(map(math.prod, self._shapes(step))) / math.prod(step.x.shape)

    def _shapes(self, step: Step) -> list[tuple[int, ...]]:
        shapes = {math.prod(step.x.shape): step.x.shape}
        for shape in filter(None, (input_shape(step, size) for size in self._settings.sizes)):
            shapes.setdefault(math.prod(shape), shape)
        return list(shapes.values())

    def _may_run_dense(self, step: Step) -> bool:
        return self._settings.may_unpack or self._weights[step.name].sparse is None

    def _plan_step(self, step: Step, layout: Layout | None) -> StepPlan:
        weight, call = self._weights[step.name], self._calls[step.name]
        trials = (Trial(step, weight, shape, layout) for shape in self._shapes(step))
        measured = [(trial.operation.layout, self._measure(trial, call)) for trial in trials]
        output_layout, sizes = measured[0][0], [size for _, size in measured]
        assert output_layout is not None
        is_dense = all(size.chosen[:2] == ("dense", "dense") for size in sizes)
        in_own_layouts = layout is None or not (step.inner_x or step.inner_y or step.inner_residual)
        # cuBLAS adds the bias by itself, so a Linear gains nothing from a fused pass that follows it.
        gains_by_fusion = not step.is_linear and bool(step.fused) and not self._settings.caution
        is_plain = is_dense and in_own_layouts and not gains_by_fusion
        return StepPlan(step, output_layout, sizes, is_plain, call.zeros)

    def _measure(self, trial: Trial, call: LayerCall) -> Measured:
        settings, weight, elements = self._settings, trial.weight, math.prod(trial.shape)
        timings: list[Timing] = []
        refusals: dict[str, str | None] = {}
        if weight.sparse is not None:
            packed = trial.packed("sparse")
            timings, refusals = trial.time_sparse(packed), trial.refusals(packed)
            timings += trial.time_skipping("sparse", call, timings)
            if settings.goal == "memory":
                return self._measure_for_memory(trial, timings, refusals)
        if not any(each.kernel == "vector" for each in timings) or weight.sparse.pattern.rows < 32:  # type: ignore[union-attr]
            timings += trial.time_widened()
        (dense,) = trial.time_dense()
        timings += trial.time_skipping("dense", call, [*timings, dense])
        fastest = min(timings, key=lambda each: each.microseconds, default=dense)
        wins = fastest.microseconds < MARGIN * dense.microseconds and settings.caution < Caution.ALL_DENSE
        counts_host = wins and settings.caution == Caution.OWN_LAYOUTS and not settings.cuda_graph
        lost_on_host = counts_host and not self._wins_by_the_clock(trial, fastest)
        return Measured(
            elements,
            [*timings, dense],
            fastest if wins and not lost_on_host else dense,
            refusals,
            lost_on_host,
        )

    def _measure_for_memory(
        self, trial: Trial, timings: list[Timing], refusals: dict[str, str | None]
    ) -> Measured:
        packed, elements = trial.packed("sparse"), math.prod(trial.shape)
        frugal = self._fastest_that_saves_memory(trial, timings)
        # On thousands of tokens, unpacking single weights costs a GPU less than skipping them.
        may_gain = packed.pattern.kind == "unstructured" and packed.device.type != "cpu"
        if frugal is not None and not (may_gain and self._settings.may_unpack):
            return Measured(elements, timings, frugal, refusals)
        unpacking = Timing("sparse", "dense", trial.time(packed, "dense"))
        if frugal is not None and frugal.microseconds <= unpacking.microseconds:
            return Measured(elements, timings, frugal, refusals)
        return Measured(elements, timings, unpacking, refusals, for_fewer=frugal)

    def _fastest_that_saves_memory(self, trial: Trial, timings: Sequence[Timing]) -> Timing | None:
        """Some kernels keep an arrangement of their own beside the packed weight."""
        packed = trial.packed("sparse")

        def held_bytes(timing: Timing) -> float:
            key = (timing, packed.shape, packed.pattern, trial.shape)
            if key not in self._held:
                self._held[key] = trial.held_bytes(timing) / packed.nbytes
            return self._held[key] * packed.nbytes

        dense_bytes = packed.shape.numel() * packed.dtype.itemsize
        for limit in (_OVER_PACKED * packed.nbytes, _SHARE_OF_DENSE * dense_bytes):
            for timing in sorted(timings, key=lambda each: each.microseconds):
                if held_bytes(timing) <= limit + _SMALL_BYTES:
                    return timing
        return None

    def _wins_by_the_clock(self, trial: Trial, timing: Timing) -> bool:
        # Equal layers share one cached measurement, so a timing also names its problem.
        if timing not in self._clocked:
            ours, theirs = trial.time_by_the_clock(timing)
            self._clocked[timing] = ours < 0.9 * theirs
        return self._clocked[timing]
