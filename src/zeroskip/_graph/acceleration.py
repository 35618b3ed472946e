"""Plans a model, checks the result against the dense model, and races the ways to run it."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight
from zeroskip._graph.capture import Capture, CapturedForward, shapes_of
from zeroskip._graph.installation import install
from zeroskip._graph.observation import feeding, observe_calls, observe_graphs, repeating, run_example
from zeroskip._graph.planning import GroupPlan, Planner, Settings, groups_to_plan
from zeroskip._graph.program import Mode, gains_by_compiling
from zeroskip._graph.record import RECORD, Record, make_plain, plain_twin, unrounded_twin
from zeroskip._graph.siblings import Stacks, join_biases, plan_stacks
from zeroskip._graph.weights import check_loaded, layer_weights
from zeroskip._io.request import Request, describe_example
from zeroskip._model.agreement import relative_error, repeatable
from zeroskip._model.batches import Arguments, example_arguments, model_device, model_dtype
from zeroskip._model.copies import Model, copy_model
from zeroskip._model.offload import offloaded_tensors
from zeroskip._model.rounding import FP8
from zeroskip._ops.tuning import expire_disturbed
from zeroskip._runtime.timer import race

Way = Mode | None
"""How a model runs. None is its own Python, with nothing captured."""

# Far above rounding, and far below what a wrong graph gives.
_TOLERANCES = {torch.float16: 0.03, torch.bfloat16: 0.1}
_TOLERANCE = 0.01
# A last bit can flip a rounding, and that flips more in the next layer, up to the noise of eight bits itself.
_ROUNDED_TOLERANCES = {torch.int8: 0.1, FP8: 0.2}
# How much slower than dense the whole model may measure, and how much a less simple way must gain.
_NOISE, _LEAST_GAIN = 1.01, 1.02

_log = logging.getLogger(__name__)


def accelerate(model: Model, example: Any, tune_for: Iterable[Any], request: Request, inplace: bool) -> Model:
    check_loaded(model)
    arguments, sizes = example_arguments(example), _checked_sizes(tune_for)
    described = [size if isinstance(size, int) else describe_example(size) for size in sizes]
    request = request._replace(example=describe_example(arguments), tune_for=described)
    with torch.inference_mode(False), torch.no_grad():
        source = plain_twin(model)
        search = _Search(source, request, arguments, sizes, has_dense=True)
        if not inplace:
            join_biases(model := copy_model(search.applied(source)), search.stacks)
            return model
        make_plain(model)
        return search.applied(model)


def accelerate_loaded(model: Model, request: Request, *, keeps_packed: bool = False) -> Model:
    """In place, for a model whose sparse layers came packed from a file. It has no dense twin to race.

    With `keeps_packed` none of them is made dense, whatever the goal.
    """
    with torch.inference_mode(False), torch.no_grad():
        source = copy_model(model, share_weights=True)
        try:
            example, sizes = request.stand_ins(model_device(model), model_dtype(model))
            twin = copy_model(source, share_weights=True)
            search = _Search(twin, request, example, sizes, has_dense=False, keeps_packed=keeps_packed)
        except ZeroskipError as error:
            search = _Search(source, request, None, (), has_dense=False)
            search.note(f"Not tuned, since {error} zeroskip.accelerate tunes it.")
        return search.applied(model)


def _checked_sizes(tune_for: Any) -> list[int | Arguments]:
    is_one = isinstance(tune_for, int | Tensor | dict) or not isinstance(tune_for, Iterable)
    sizes = [tune_for] if is_one else list(tune_for)
    for size in sizes:
        if isinstance(size, bool | float | str | None) or (isinstance(size, int) and size < 1):
            raise ZeroskipError(
                f"tune_for holds {size!r}. It takes token counts of 1 or more, or further examples."
            )
    return [size if isinstance(size, int) else example_arguments(size) for size in sizes]


class _Search:
    """Only copies of `source` are run, so a model that keeps state starts from where it was."""

    def __init__(
        self,
        source: nn.Module,
        request: Request,
        example: Arguments | None,
        sizes: Sequence[Any],
        has_dense: bool,
        keeps_packed: bool = False,
    ) -> None:
        # A weight that came packed could not have needed a gradient.
        plain = [(name, x) for name, x in source.named_parameters() if not isinstance(x, PackedWeight)]
        frozen = [name for name, parameter in plain if not parameter.requires_grad]
        self._record = Record(request, frozen)
        self._source, self._request = source.eval().requires_grad_(False), request
        self._examples = [] if example is None else [example, *(s for s in sizes if not isinstance(s, int))]
        # With nothing to time, packed layers stay so.
        self._goal = "memory" if example is None else request.goal
        self._weights = layer_weights(source, saves_memory=request.goal == "memory")
        self._is_quantized = any(weight.quantization for weight in self._weights.values())
        self._is_on_gpu = model_device(source).type == "cuda"
        self._plans: list[GroupPlan] = []
        self.stacks: Stacks = []
        self._keep_dense = self._compiles = False
        self._capture, self._dense_capture = self._new_capture(), self._new_capture()
        self._way: Way = Mode(replays=self._capture.replays_any_shape)
        if request.cuda_graph and not self._is_on_gpu:
            self.note("It runs without a CUDA graph, since it is not on a GPU.")
        if example is not None:
            expire_disturbed()
            self._plan(example, sizes, may_unpack=has_dense or (request.goal == "speed" and not keeps_packed))
            self._choose_way(against_dense=has_dense and request.goal == "speed")

    def note(self, text: str) -> None:
        _log.info("%s", text)
        self._record.notes.append(text)

    def applied(self, model: Model) -> Model:
        self._install(model.eval().requires_grad_(False), self._way)
        join_biases(model, self.stacks)
        self._capture.mode = self._way or Mode()
        self._capture.forget_graphs()  # They read the copies' memory.
        vars(model)[RECORD] = self._record
        return model

    def _plan(self, example: Arguments, sizes: Sequence[Any], may_unpack: bool) -> None:
        # The ops that round would hide the layers.
        source = unrounded_twin(self._source, keeps_maps=True) if self._is_quantized else self._source
        calls, self._expected = observe_calls(source, feeding(example))
        if self._is_quantized:
            self._expected = run_example(copy_model(self._source, share_weights=True), feeding(example))
        # An offloaded model swaps its parameters as it runs, which no graph can follow.
        is_offloaded = offloaded_tensors(self._source)
        graphs = [] if is_offloaded else observe_graphs(source, feeding(example), self._dense_capture)
        self._has_graphs = any(len(each.graph.nodes) for each in graphs)
        self._compiles = self._request.compile and any(
            gains_by_compiling(graph, {node for step in steps for node in step.nodes})
            for graph, steps in graphs
        )
        others = [s if isinstance(s, int) else observe_calls(source, feeding(s))[0] for s in sizes]
        settings = Settings(self._goal, self._compiles, others, may_unpack)
        self._plans = Planner(calls, self._weights, settings).plan(
            groups_to_plan(graphs, calls, self._weights)
        )
        if self._goal == "speed":
            self.stacks = plan_stacks(self._plans, self._weights)
        dtypes = {model_dtype(self._source), *(call.step.y.dtype for call in calls.values())}
        self._tolerance = max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes)  # type: ignore[arg-type]
        for dtype in filter(None, {weight.eight_bit_dtype for weight in self._weights.values()}):
            self._tolerance = max(self._tolerance, _ROUNDED_TOLERANCES[dtype])

    def _choose_way(self, *, against_dense: bool) -> None:
        ways = self._correct_ways()
        self._way = ways[0]
        if len(ways) == 1 and not against_dense:
            return
        runners = [self._runner(way) for way in ways]
        if against_dense:
            dense_way = Mode(replays=True) if self._capture.replays_any_shape else None
            runners.append(self._runner(dense_way, dense=True))
        times = [self._race(runners, example) for example in self._examples]
        totals = [math.prod(each) ** (1 / len(each)) for each in zip(*times, strict=True)]
        best = 0
        for index in range(len(ways)):
            best = index if _LEAST_GAIN * totals[index] < totals[best] else best
        _log.info("Microseconds by way of running, then dense: %s %s", ways, times)
        self._way, self._record.microseconds = ways[best], times[0][best]
        if not against_dense:
            return
        self._record.dense_microseconds = times[0][-1]
        is_packed = any(not step.is_plain for plan in self._plans for step in plan.steps)
        has_lost = any(each[best] > _NOISE * each[-1] for each in times)
        if has_lost and self._is_quantized:  # Floating point would give other results, so it cannot stand in.
            self.note("It is slower than the same model in floating point, so quantizing does not pay here.")
        elif has_lost and is_packed and not self._keep_dense:
            self.note("The plan with the fastest layers lost to dense as a whole.")
            self._keep_dense, self._capture = True, self._new_capture()
            self._choose_way(against_dense=True)

    def _ways(self) -> list[Way]:
        """The simplest comes first."""
        compiling = [False, True] if self._compiles else [False]
        if not self._has_graphs:
            if self._capture.replays_any_shape:
                self.note("It runs without a CUDA graph, since none of its code could be captured.")
            return [None]
        if self._capture.replays_any_shape:
            return [Mode(compiles, True) for compiles in compiling]
        is_fused = not self._keep_dense and any(plan.needs_graph for plan in self._plans)
        if self._goal == "memory":
            return [Mode() if is_fused else None, *[Mode(True)] * self._compiles]
        may_replay = self._is_on_gpu and self._request.cuda_graph is None
        return [
            None,
            *(
                Mode(compiles, replays)
                for replays in (False, True)[: 1 + may_replay]
                for compiles in compiling
            ),
        ]

    def _correct_ways(self) -> list[Way]:
        ways = self._ways()
        errors = {way: self._error(way) for way in dict.fromkeys(way and Mode(way.compiles) for way in ways)}
        if max(errors.values()) <= self._tolerance:
            return ways
        plain_error = errors[None] if None in errors else self._error(None)
        if plain_error > self._tolerance:
            self.note(
                f"On the example its output differs from the dense model's by {plain_error:.1%}. A model "
                "that magnifies rounding does this: check it with zeroskip.compare."
            )
            warnings.warn(self._record.notes[-1], stacklevel=6)
        limit = max(self._tolerance, 2 * plain_error)
        correct = [way for way in ways if way is None or errors[Mode(way.compiles)] <= limit < math.inf]
        if len(correct) < len(ways):
            kind = "compiled" if any(correct) else "fused"
            self.note(f"It is not {kind}, since its output then differed from the dense model's.")
        return correct or [None]

    def _error(self, way: Way) -> float:
        self._capture.mode = way or Mode()
        try:
            return relative_error(run_example(self._twin(way), feeding(self._examples[0])), self._expected)
        except Exception as error:
            if way is not None:
                _log.warning("The captured model failed in %s", way, exc_info=True)
                return math.inf
            raise ZeroskipError(f"{type(self._source).__name__} fails once it is packed: {error}") from error

    def _runner(self, way: Way, *, dense: bool = False) -> Callable[[Arguments], Callable[[], Any]]:
        capture = self._dense_capture if dense else self._capture
        model = unrounded_twin(self._source) if dense else self._twin(way)
        if dense and way is not None:
            CapturedForward(model, capture)

        def on(example: Arguments) -> Callable[[], Any]:
            feed = repeating(example)

            def call() -> Any:
                capture.mode = way or Mode()
                return feed(model)

            return call

        return on

    def _race(
        self, runners: Sequence[Callable[[Arguments], Callable[[], Any]]], example: Arguments
    ) -> list[float]:
        with repeatable():
            return race([runner(example) for runner in runners], model_device(self._source))

    def _twin(self, way: Way) -> nn.Module:
        self._install(twin := copy_model(self._source, share_weights=True), way)
        return twin

    def _install(self, model: nn.Module, way: Way) -> None:
        install(model, self._plans, self._weights, self._goal, keep_dense=self._keep_dense)
        if way is not None:
            CapturedForward(model, self._capture)

    def _new_capture(self) -> Capture:
        tuned = [shapes_of(*example) for example in self._examples]
        return Capture(tuned, Mode(), self._is_on_gpu and self._request.cuda_graph is True)
