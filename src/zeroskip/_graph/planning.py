"""Chooses each group's layout and each step's kernel, by measurement."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from zeroskip._formats.tensor import Choice
from zeroskip._graph.forms import FEWEST_WEIGHTS, MARGIN, Option, best_option
from zeroskip._graph.groups import LayoutGroup, find_groups
from zeroskip._graph.observation import MANY_ZEROS, LayerCall, Subgraph
from zeroskip._graph.rounded_edges import find_rounded_edges
from zeroskip._graph.specs import CallSpec
from zeroskip._graph.steps import Step
from zeroskip._graph.timing import (
    Size,
    Timing,
    Trial,
    conversion_microseconds,
    held_bytes,
    input_shape,
    pool_microseconds,
)
from zeroskip._graph.vocabulary import is_pool
from zeroskip._graph.weights import LayerWeight
from zeroskip._kernels import DENSE, FAMILIES
from zeroskip._kernels.layout import Layout
from zeroskip._progress import track

FEW_TOKENS = 64
"""Up to this many, a launch costs about as much as a Linear layer's work."""
# With goal="memory" a layer should hold little more than its packed size. Failing that, it may hold this
# share of its dense size. A few small tables do not count.
_OVER_PACKED, _SHARE_OF_DENSE, _SMALL_BYTES = 1.2, 0.9, 2**14
# A language model's head gets only the last token of each sequence.
_MOST_HEAD_TOKENS = 16


@dataclass(frozen=True)
class Settings:
    goal: str = "speed"
    compiles: bool = False
    """Whether Inductor will fuse the ops between the layers."""
    sizes: Sequence[Size] = ()
    may_unpack: bool = True
    """Whether a sparse layer's dense weight may be built, to be timed."""
    times_dense: bool = True
    """Whether each step is also timed dense in the layout that suits dense, for the report."""
    implied: Sequence[int] = ()
    """Where the model generates text: the further counts of tokens that its Linear layers get."""


@dataclass
class Measured:
    """A step at one size."""

    elements: int
    timings: list[Timing]
    chosen: Timing
    refusals: dict[str, str | None] = field(default_factory=dict)
    is_stacked: bool = False
    for_fewer: Timing | None = None
    """A kernel that loses at this size to unpacking the weight, whose cost does not fall with the size."""
    in_place: Timing | None = None
    """The fastest way to run the sparse form that keeps no copy."""
    passed_over: Timing | None = None
    """A faster kernel that was not worth its memory."""


@dataclass
class StepPlan:
    step: Step
    call: CallSpec
    sizes: list[Measured]
    """The example's comes first."""
    is_plain: bool
    """Whether the model's own modules run it, unfused."""
    input_zeros: float
    dense_microseconds: float | None = None
    layout_above: int = 0
    stacks_up_to: float = 0
    """Both as in `Tuning`."""
    saves_memory: bool = False

    def follow_stack(self) -> None:
        """A layer that was to stay dense, and has joined a sparse stack, is not held both ways."""
        apart = [size for size in self.sizes if not size.is_stacked]
        is_sparse = any(size.is_stacked and size.chosen.form == "sparse" for size in self.sizes)
        for size in apart if is_sparse and self.saves_memory else ():
            if size.chosen.form == "dense" and size.in_place is not None:
                size.chosen, size.passed_over = size.in_place, size.chosen

    @property
    def choices(self) -> list[Choice]:
        """Each kernel serves the sizes that are nearer to its own than to another's, by ratio."""
        ordered = sorted(self.sizes, key=lambda size: size.elements)
        choices = [
            _choice(size.chosen, math.sqrt(size.elements * larger.elements))
            for size, larger in itertools.pairwise(ordered)
            if size.chosen[:2] != larger.chosen[:2]
        ]
        smallest, largest = ordered[0], ordered[-1]
        if (skipping := smallest.for_fewer) is not None:
            even = smallest.elements * smallest.chosen.microseconds / skipping.microseconds
            choices.insert(0, _choice(skipping, even))
        if (reach := FAMILIES[largest.chosen.kernel].reach) < math.inf:
            return [*choices, _choice(largest.chosen, reach * largest.elements), Choice(DENSE, "dense")]
        return [*choices, _choice(largest.chosen)]


def _option(timings: Sequence[Sequence[Timing]], saves_memory: bool) -> list[Option]:
    """The fastest of each size's, unless a size has none."""
    has_all = bool(timings) and all(timings)
    return [Option(tuple(filter(None, map(_fastest, timings))), saves_memory)] if has_all else []


def _fastest(timings: Sequence[Timing]) -> Timing | None:
    return min(timings, key=lambda each: each.microseconds, default=None)


def _choice(timing: Timing, up_to: float | None = None) -> Choice:
    return Choice(timing.kernel, timing.form, None if up_to is None else int(up_to))


@dataclass
class GroupPlan:
    group: LayoutGroup
    layout: Layout | None
    """None keeps the dense model's layouts."""
    steps: list[StepPlan]
    microseconds: float

    @property
    def needs_graph(self) -> bool:
        """Whether anything in it goes beyond running each layer by itself."""
        packed = [plan for plan in self.steps if not plan.is_plain]
        return bool(packed) and (self.layout is not None or any(plan.step.fused for plan in packed))


def groups_to_plan(
    graphs: Sequence[Subgraph], calls: Mapping[str, LayerCall], weights: Mapping[str, LayerWeight]
) -> list[LayoutGroup]:
    """A layer that runs outside every graph is a group by itself."""
    eligible = {name for name, call in calls.items() if call.is_direct and weights[name].obstacle is None}
    for graph, steps in graphs:
        find_rounded_edges(
            graph, {s: key for s in steps if s.name in eligible and (key := weights[s.name].input_key)}
        )
    groups = [
        group
        for graph, steps in graphs
        for group in find_groups(graph, [s for s in steps if s.name in eligible])
    ]
    eligible -= {step.name for group in groups for step in group.steps}
    return groups + [
        LayoutGroup(call.step.is_linear, [call.step]) for name, call in calls.items() if name in eligible
    ]


class Planner:
    def __init__(
        self, calls: Mapping[str, LayerCall], weights: Mapping[str, LayerWeight], settings: Settings
    ) -> None:
        self._calls, self._weights, self._settings = calls, weights, settings
        self._last = [None, *calls][-1]
        self._held: dict[object, float] = {}
        # By all that they depend on, since a model's blocks are alike.
        self._measured: dict[Hashable, tuple[list[Measured], bool]] = {}
        self._dense_times: dict[Hashable, float] = {}

    def plan(self, groups: Sequence[LayoutGroup]) -> list[GroupPlan]:
        return [self._plan_group(group) for group in track(groups, "Timing kernels")]

    def dense_microseconds(self, step: Step, group: LayoutGroup) -> float:
        """The dense family's time in floating point, in the layout that suits it."""
        prefers_channels_last = group.is_free and not group.is_linear and step.x.device.type == "cuda"
        weight = self._weights[step.name].in_floating_point()
        trial = Trial(step, weight, step.x.shape, "channels_last" if prefers_channels_last else None)
        if (key := (trial.call, weight.layer.weight.shape)) not in self._dense_times:
            self._dense_times[key] = trial.time_dense().microseconds
        return self._dense_times[key]

    def _plan_group(self, group: LayoutGroup) -> GroupPlan:
        best, least = None, math.inf
        # A CPU times each layer with warm caches, which flatters the layouts that it has to copy from.
        margin = MARGIN if group.steps[0].x.device.type == "cpu" else 1.0
        for layout in self.layouts(group):
            pools = sum(pool_microseconds(node, layout) for node in group.passing if is_pool(node))
            if faster := self._plan_in(group, layout, margin * least - pools):
                best, least = faster, faster.microseconds + pools
        assert best is not None
        for plan in best.steps:
            if self._settings.times_dense and self._may_run_dense(plan.step):
                own = [] if self._weights[plan.step.name].quantization else plan.sizes[0].timings
                timed = [each.microseconds for each in own if each[:2] == ("dense", DENSE)]
                plan.dense_microseconds = min([self.dense_microseconds(plan.step, group), *timed])
        return best

    def layouts(self, group: LayoutGroup) -> list[Layout | None]:
        """The likeliest comes first, so that the others can be given up early. It also wins a tie."""
        if not group.is_free:
            return [None]
        if group.is_linear:
            return (
                [None, "feature_major"] if any(self._weights[s.name].sparse for s in group.steps) else [None]
            )
        if group.steps[0].x.device.type == "cuda":
            weights = [self._weights[step.name].sparse for step in group.steps]
            layouts: list[Layout | None] = ["feature_major", "channels_last"]
            if all(each is None or each.pattern.kind in ("2:4", "V:2:M") for each in weights):
                layouts.reverse()
            return [*layouts, None] if len(weights) == 1 else layouts
        return [None, "channels_last", "feature_major"]

    def _plan_in(self, group: LayoutGroup, layout: Layout | None, bound: float) -> GroupPlan | None:
        total, plans = self.conversions(group, layout), []
        steps = (
            track(group.steps, f"Timing {layout or 'standard'} layers")
            if len(group.steps) > 8
            else group.steps
        )
        for step in steps:
            if total >= bound:
                return None
            plans.append(self._plan_step(step, layout))
            total += sum(size.chosen.microseconds for size in plans[-1].sizes)
        return GroupPlan(group, layout, plans, total) if total < bound else None

    def conversions(self, group: LayoutGroup, layout: Layout | None) -> float:
        # Inductor merges a copy to or from channels-last into the ops around it.
        if layout is None or (layout == "channels_last" and self._settings.compiles):
            return 0.0
        kind, step = group.is_linear, group.steps[0]
        entering, leaving = (
            [node.meta["spec"] for node in dict(edges)] for edges in (group.entries, group.exits)
        )
        cost = sum(conversion_microseconds(spec, layout, kind) for spec in entering) + sum(
            conversion_microseconds(spec.resized(spec.shape, layout, kind), spec.layout(kind), kind)
            for spec in leaving
        )
        shapes = [shape for shape in self._shapes(step) if math.prod(shape[:-1]) > self._layout_above(step)]
        return cost * sum(map(math.prod, shapes)) / math.prod(step.x.shape)

    def _layout_above(self, step: Step) -> int:
        """Few tokens do not pay for the conversions of a layout that was chosen for many."""
        has_many = step.is_linear and any(math.prod(each[:-1]) > FEW_TOKENS for each in self._shapes(step))
        return FEW_TOKENS if has_many else 0

    def _shapes(self, step: Step) -> list[tuple[int, ...]]:
        shapes = {math.prod(step.x.shape): step.x.shape}
        implied = self._settings.implied if step.is_linear else ()
        most = _MOST_HEAD_TOKENS if step.name == self._last else math.inf
        sizes = [*self._settings.sizes, *(tokens for tokens in implied if tokens <= most)]
        for shape in filter(None, (input_shape(step, size) for size in sizes)):
            shapes.setdefault(math.prod(shape), shape)
        return list(shapes.values())

    def _may_run_dense(self, step: Step) -> bool:
        return self._settings.may_unpack or self._weights[step.name].sparse is None

    def _plan_step(self, step: Step, layout: Layout | None) -> StepPlan:
        weight, call = self._weights[step.name], self._calls[step.name]
        few = self._layout_above(step)
        trials = [
            Trial(step, weight, shape, layout if math.prod(shape[:-1]) > few else None, call.stand_in_zeros)
            for shape in self._shapes(step)
        ]
        own_values = step.name if call.zeros >= MANY_ZEROS else None  # Some kernels are timed on them.
        key = weight.likeness, own_values, step.feeds_other_ops, layout, *(trial.call for trial in trials)
        if key not in self._measured:
            self._measured[key] = self._measure_sizes(trials, call)
        known, saves_memory = self._measured[key]
        sizes = list(map(replace, known))
        is_dense = all(size.chosen[:2] == ("dense", DENSE) for size in sizes)
        in_own_layouts = layout is None or not (step.inner_x or step.inner_y or step.inner_residual)
        # cuBLAS adds the bias by itself, so a Linear gains nothing from a fused pass that follows it.
        gains_by_fusion = not step.is_linear and bool(step.fused)
        is_plain = is_dense and in_own_layouts and not gains_by_fusion and weight.quantization is None
        return StepPlan(
            step, trials[0].call, sizes, is_plain, call.zeros, layout_above=few, saves_memory=saves_memory
        )

    def _measure_sizes(self, trials: Sequence[Trial], call: LayerCall) -> tuple[list[Measured], bool]:
        """With whether the kernels are to save memory."""
        sizes, weight = [self._measure(trial, call) for trial in trials], trials[0].weight
        matters = self._settings.implied or weight.layer.weight.numel() >= FEWEST_WEIGHTS
        if self._settings.goal == "memory" or not (matters and (weight.sparse or weight.quantization)):
            return sizes, weight.saves_memory
        lean = [replace(trial, weight=weight.saving_memory()) for trial in trials]
        packed = [self._measure(trial, call) for trial in lean] if weight.sparse else []
        may_run_dense = self._may_run_dense(trials[0].step)
        options = [
            *_option([[size.chosen] for size in packed], True),
            *_option([self._dense_timings(trial) for trial in lean if may_run_dense], True),
            *_option([size.timings for size in packed], True),
            *_option([[each for each in size.timings if each.form == "sparse"] for size in sizes], False),
            *_option([[each for each in size.timings if each.form == "dense"] for size in sizes], False),
            *_option([[size.chosen] for size in sizes], False),
        ]
        tokens = [math.prod(trial.shape[:-1]) for trial in trials]
        best = best_option(
            options,
            [size.timings[-1] for size in sizes] if may_run_dense else None,
            tokens.index(1) if self._settings.implied and trials[0].step.is_linear else None,
            lambda option: held_bytes(lean if option.saves_memory else trials, option.timings),
        )
        for size, chosen in zip(sizes, best.timings, strict=True):
            size.passed_over = (
                size.chosen if size.chosen.microseconds < MARGIN * chosen.microseconds else None
            )
            size.chosen = chosen
        for size, own in zip(sizes, packed, strict=False):
            size.in_place, size.for_fewer = own.chosen, own.for_fewer if best is options[0] else None
        return sizes, best.saves_memory

    def _measure(self, trial: Trial, call: LayerCall) -> Measured:
        weight, elements = trial.weight, math.prod(trial.shape)
        timings: list[Timing] = []
        refusals: dict[str, str | None] = {}
        if weight.sparse is not None:
            packed = trial.packed("sparse")
            timings, refusals = trial.time_sparse(packed), trial.refusals(packed)
            timings += trial.time_skipping("sparse", call, timings)
            if weight.saves_memory:
                return self._measure_for_memory(trial, timings, refusals)
            if not self._settings.may_unpack:
                timings.append(Timing("sparse", DENSE, trial.time(packed, DENSE)))
                return Measured(elements, timings, min(timings, key=lambda each: each.microseconds), refusals)
        # Long vectors gain nothing from being made longer.
        if not timings or weight.sparse is None or weight.sparse.pattern.rows < 32:
            timings += trial.time_unpruned()
        dense, *slower = self._dense_timings(trial)
        timings += slower
        timings += trial.time_skipping("dense", call, [*timings, dense])
        fastest = _fastest(timings) or dense
        wins = fastest.microseconds < MARGIN * dense.microseconds
        return Measured(elements, [*timings, dense], fastest if wins else dense, refusals)

    def _dense_timings(self, trial: Trial) -> list[Timing]:
        """The fastest comes first."""
        if trial.weight.quantization is None:
            return [self._time_dense(trial)]
        return sorted(trial.time_unpacked(), key=lambda each: each.microseconds)

    def _time_dense(self, trial: Trial) -> Timing:
        """Inductor merges a dense layer's epilogue into the op that follows, at the cost of the residual."""
        step, dense = trial.step, trial.time_dense()
        is_merged = self._settings.compiles and step.feeds_other_ops and step.fused
        # Merged or not, an activation costs a CPU as much as a thin conv does.
        is_cpu_conv = step.x.device.type == "cpu" and not step.is_linear
        if not is_merged or is_cpu_conv or trial.layout == "feature_major":
            return dense
        y = step.nodes[0].meta["spec"]
        bias = step.bias if step.is_linear else None
        product = replace(step, y=y, bias=bias, norm=None, residual=None, activation=None, pool=None)
        bare = replace(trial, step=product).time_dense().microseconds
        return dense._replace(
            microseconds=(bare + dense.microseconds) / 2 if step.residual else min(bare, dense[2])
        )

    def _measure_for_memory(
        self, trial: Trial, timings: list[Timing], refusals: dict[str, str | None]
    ) -> Measured:
        packed, elements = trial.packed("sparse"), math.prod(trial.shape)
        small = self._fastest_that_saves_memory(trial, timings)
        # On thousands of tokens, unpacking single weights costs a GPU less than skipping them.
        may_gain = packed.pattern.kind == "unstructured" and packed.device.type != "cpu"
        may_gain = may_gain and (self._settings.may_unpack or self._settings.goal == "speed")
        if small is not None and not may_gain:
            return Measured(elements, timings, small, refusals)
        unpacking = Timing("sparse", DENSE, trial.time(packed, DENSE))
        if small is not None and small.microseconds <= unpacking.microseconds:
            return Measured(elements, timings, small, refusals)
        return Measured(elements, timings, unpacking, refusals, for_fewer=small)

    def _fastest_that_saves_memory(self, trial: Trial, timings: Sequence[Timing]) -> Timing | None:
        """Some kernels keep an arrangement of their own beside the packed weight."""
        packed = trial.packed("sparse")

        def held(timing: Timing) -> float:
            key = (timing, packed.shape, packed.pattern, trial.shape)
            if key not in self._held:
                self._held[key] = held_bytes([trial], [timing]) / packed.nbytes
            return self._held[key] * packed.nbytes

        dense_bytes = packed.shape.numel() * packed.dtype.itemsize
        for limit in (_OVER_PACKED * packed.nbytes, _SHARE_OF_DENSE * dense_bytes):
            for timing in sorted(timings, key=lambda each: each.microseconds):
                if held(timing) <= limit + _SMALL_BYTES:
                    return timing
        return None
