"""Plans a model, checks the result against the dense model, and hands it over."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._graph.agreement import relative_error, repeatable
from zeroskip._graph.capture import capture, feeding, run_example
from zeroskip._graph.copies import plain_twin, twin, with_own_tensors
from zeroskip._graph.planning import Caution, Planner, Settings, ZonePlan, find_zones
from zeroskip._graph.rewriting import apply_plan
from zeroskip._graph.siblings import plan_stacks
from zeroskip._graph.timing import Size, clock_microseconds
from zeroskip._graph.weights import check_loaded, layer_weights
from zeroskip._io.examples import describe_example
from zeroskip._model.batches import Arguments, example_arguments, model_device, model_dtype
from zeroskip._model.layers import Model
from zeroskip._nn.record import RECORD, Record, make_plain
from zeroskip._nn.replay import Replay, copied

GOALS = ("speed", "memory")

# Far above rounding, and far below what a wrong graph gives.
_TOLERANCES = {torch.float16: 0.03, torch.bfloat16: 0.1}
_TOLERANCE = 0.01
# How much slower than dense the whole model may measure before a plan is given up.
_NOISE = 1.01
# A model that waits for the host varies by a tenth from one race to the next, so a close one is repeated.
_MOST_RACES = 6
_CLEAR_LEAD = 1.25


def accelerate(
    model: Model, example: Any, goal: str, tune_for: Iterable[Any], cuda_graph: bool, inplace: bool
) -> Model:
    if goal not in GOALS:
        raise ZeroskipError(f"unknown goal {goal!r}. Use 'speed' or 'memory'.")
    check_loaded(model)
    arguments, sizes = example_arguments(example), _checked_sizes(tune_for)
    with torch.inference_mode(False), torch.no_grad():
        source = plain_twin(model).eval()
        record = Record(
            goal,
            bool(cuda_graph),
            describe_example(arguments),
            [size if isinstance(size, int) else describe_example(size) for size in sizes],
            [name for name, parameter in source.named_parameters() if not parameter.requires_grad],
            model_device(source).type,
        )
        search = _Search(source, arguments, sizes, record, may_unpack=True)
        plans = search.best_plan(against_dense=goal == "speed")
        if inplace:
            make_plain(model.eval())
        result = search.applied(model if inplace else twin(source), plans)
        return search.finished(result if inplace else with_own_tensors(result))


def accelerate_loaded(model: Model, record: Record, example: Arguments | None, sizes: Sequence[Any]) -> Model:
    """In place, for a model whose sparse layers came packed from a file. It has no dense twin to race."""
    with torch.inference_mode(False), torch.no_grad():
        model.eval()
        if record.device_type != model_device(model).type:
            record.device_type, record.caution = model_device(model).type, Caution.NONE
        try:
            search = _Search(model, example, sizes, record, may_unpack=record.goal == "speed")
        except ZeroskipError as error:
            record.notes.append(f"Not tuned, since the saved example could not be run: {error}")
            search = _Search(model, None, (), record, may_unpack=False)
        return search.finished(search.applied(model, search.best_plan(against_dense=False)))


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
    """Works on copies: `source` itself is never run or changed."""

    def __init__(
        self,
        source: nn.Module,
        example: Arguments | None,
        sizes: Sequence[Any],
        record: Record,
        may_unpack: bool,
    ) -> None:
        self._source, self._example, self._record = source, example, record
        self._examples = [] if example is None else [example, *(s for s in sizes if not isinstance(s, int))]
        self._found = None if example is None else capture(twin(source), feeding(example))
        self._weights = layer_weights(source, frugal=record.goal == "memory")
        measured: list[Size] = [
            size if isinstance(size, int) else capture(twin(source), feeding(size), with_traces=False).calls
            for size in sizes
        ]
        self._is_graphed = record.cuda_graph and record.device_type == "cuda"
        goal = "memory" if example is None else record.goal  # With nothing to time, packed layers stay so.
        self._settings = Settings(goal, self._is_graphed, measured, Caution(record.caution), may_unpack)

    def best_plan(self, *, against_dense: bool) -> list[ZonePlan]:
        plans = self._correct_plan()
        while (
            against_dense and self._is_slower_than_dense(plans) and self._settings.caution < Caution.ALL_DENSE
        ):
            self._record.caution += 1
            self._settings = replace(self._settings, caution=Caution(self._record.caution))
            plans = self._correct_plan()
        if self._record.caution:
            hint = " cuda_graph=True removes the cost of launching kernels." if self._lacks_graph else ""
            self._record.notes.append(f"The plan with the fastest layers lost to dense as a whole.{hint}")
        return plans

    def applied(self, model: Model, plans: Sequence[ZonePlan]) -> Model:
        apply_plan(model, plans, self._weights, self._settings)
        return model

    def finished(self, model: Model) -> Model:
        model.requires_grad_(False)
        vars(model)[RECORD] = self._record
        if self._record.cuda_graph and (failure := self._graph(model)):
            self._record.notes.append(f"It runs without a CUDA graph: {failure}.")
        return model

    @property
    def _lacks_graph(self) -> bool:
        return self._record.device_type == "cuda" and not self._is_graphed

    def _graph(self, model: nn.Module) -> str | None:
        replay = vars(model)["forward"] = Replay(model, vars(model).get("forward"))
        failures = [replay.capture(*args, **kwargs) for args, kwargs in copied(self._examples)]
        return failures[0] if failures else None

    def _correct_plan(self) -> list[ZonePlan]:
        if self._found is None:
            return []
        planner = Planner(self._found, self._weights, self._settings)
        fused = planner.plan(find_zones(self._found, self._weights))
        if self._settings.goal == "speed" and self._settings.caution < Caution.ALL_DENSE:
            plan_stacks(fused, self._weights)
        dtypes = {model_dtype(self._source), *(call.y.dtype for call in self._found.calls.values())}
        tolerance = max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes)  # type: ignore[arg-type]
        if (fused_error := self._error(fused, strict=False)) <= tolerance:
            return fused
        swapped = planner.plan(find_zones(self._found, self._weights, fuse=False))
        if (swapped_error := self._error(swapped, strict=True)) > tolerance:
            note = (
                f"On the example its output differs from the dense model's by {swapped_error:.1%}. A model "
                "that magnifies rounding does this: check it with zeroskip.compare."
            )
            self._record.notes.append(note)
            warnings.warn(note, stacklevel=5)
        if fused_error <= 2 * swapped_error < math.inf:
            return fused
        self._record.notes.append(
            "Nothing is fused, since the fused model's output differed from the dense one's."
        )
        return swapped

    def _error(self, plans: Sequence[ZonePlan], *, strict: bool) -> float:
        assert self._found is not None
        assert self._example is not None
        trial = self.applied(twin(self._source), plans)
        try:
            return relative_error(run_example(trial, feeding(self._example)), self._found.output)
        except Exception as error:
            if not strict:
                return math.inf
            raise ZeroskipError(
                f"{type(trial).__name__} fails once its layers are packed: {error}"
            ) from error

    def _is_slower_than_dense(self, plans: Sequence[ZonePlan]) -> bool:
        """Races the two whole models, as the user will run them, on every example."""
        models = [self.applied(twin(self._source), plans), twin(self._source)]
        for model in models if self._is_graphed else []:
            self._graph(model)
        is_changed = any(not step.is_plain for plan in plans for step in plan.steps)
        with repeatable():
            times = [_race(models, example, _MOST_RACES if is_changed else 1) for example in self._examples]
        for model in models:  # A graph that waited for the garbage collector could go during a capture.
            vars(model).pop("forward", None)
        self._record.microseconds, self._record.dense_microseconds = times[0]
        return is_changed and any(ours > _NOISE * theirs for ours, theirs in times)


def _race(models: Sequence[nn.Module], example: Arguments, most_races: int) -> tuple[float, float]:
    """The best times of the planned model and the dense one. One lost race may be a busy machine."""
    callers, device = [_caller(model, example) for model in models], model_device(models[1])
    ours = theirs = math.inf
    for earlier in range(most_races):
        ours, theirs = map(min, (ours, theirs), clock_microseconds(callers, device, 0.1))
        if theirs > _CLEAR_LEAD * ours or (earlier and ours > _CLEAR_LEAD * theirs):
            break
    return ours, theirs


def _caller(model: nn.Module, example: Arguments) -> Callable[[], Any]:
    args, kwargs = copied(example)
    return lambda: model(*args, **kwargs)
