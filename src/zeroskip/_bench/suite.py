"""Runs rows of benchmarks one after another, and keeps their results in a JSON file."""

import json
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import RenderableType
from rich.text import Text

from zeroskip._bench.cases import GenerationCase, LayerCase, ModelCase, Row
from zeroskip._bench.environment import Environment
from zeroskip._bench.generation import measure_generation
from zeroskip._bench.layers import measure_layer
from zeroskip._bench.models import measure_model
from zeroskip._errors import ZeroskipError
from zeroskip._progress import track
from zeroskip._report import Report, table
from zeroskip._runtime.gpu import STAND_IN_VARIABLE


@dataclass
class Outcome:
    name: str
    case: str
    commit: str | None = None
    """A resumed file may hold rows of several commits."""
    seconds: float = 0.0
    result: dict[str, Any] | None = None
    error: str | None = None

    @property
    def summary(self) -> str:
        figure = f"failed: {self.error}" if self.result is None else f"{self.result['speedup']:.2f}x"
        return f"{self.name}: {figure} ({self.seconds:.1f} s)"


@dataclass(repr=False)
class SuiteReport(Report):
    environment: Environment
    rows: list[Outcome]

    def parts(self) -> Iterator[RenderableType]:
        versions = (f"{name} {version}" for name, version in self.environment.versions.items() if version)
        yield f"{self.environment.device}; {', '.join(versions)}"
        figures: tuple[str, ...] = ("Sparse, us", "Dense, us", "Speed-up", "Untuned", "Rival", "Own call")
        yield table(("Row", *figures, "Note"), map(_cells, self.rows), right=figures)
        if sets := _sets_of_sweep(self.rows):
            figures = ("Shapes", "Geometric mean", "Tenth percentile")
            yield table(("Set", *figures), (_set_cells(*each) for each in sets.items()), right=figures)
        for row in self.rows:
            if row.error:
                yield f"{row.name}: {row.error}"


def _cells(row: Outcome) -> list[str | Text]:
    result = row.result or {}
    dense: Any = result.get("dense_microseconds")
    sparse, untuned = result.get("microseconds"), result.get("untuned_microseconds")
    rival = min((time for time in result.get("rivals", {}).values() if isinstance(time, float)), default=None)
    ratios = (*(time and dense / time for time in (sparse, untuned, rival)), result.get("call_speedup"))
    over = f"{result['speedup']:.2f}x {result['over']}" if "over" in result else ""
    return [
        row.name,
        *("" if time is None else f"{time:,.1f}" for time in (sparse, dense)),
        *("" if ratio is None else f"{ratio:.2f}x" for ratio in ratios),
        over if result else Text("failed", "bold red"),
    ]


def _sets_of_sweep(rows: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    sets = defaultdict(list)
    for row in rows:
        if row.name.startswith("sweep/"):
            sets[row.name.rpartition("/")[0]].append(row)
    return sets


def _set_cells(name: str, rows: Sequence[Outcome]) -> list[str]:
    speedups = [row.result["speedup"] for row in rows if row.result]
    count = str(len(rows)) if len(speedups) == len(rows) else f"{len(speedups)} of {len(rows)}"
    return [name, count, *([f"{each:.2f}x" for each in mean_and_tenth(speedups)] if speedups else ["", ""])]


def mean_and_tenth(speedups: Sequence[float]) -> tuple[float, float]:
    """The geometric mean, and the tenth percentile, interpolated between its two neighbours."""
    return statistics.geometric_mean(speedups), float(np.percentile(speedups, 10))


def select(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """The rows that a name, a group such as `vector` or a wildcard picks. No names pick all."""

    def picks(name: str, row: Row) -> bool:
        return fnmatchcase(row.name, name) or row.name.startswith(f"{name}/")

    for name in names:
        if not any(picks(name, row) for row in rows):
            raise ZeroskipError(f"no row is called {name!r}. `zeroskip bench suite --list` names them.")
    return [row for row in rows if not names or any(picks(name, row) for name in names)]


def run_suite(
    rows: Sequence[Row],
    device: torch.device,
    output: Path,
    *,
    resume: bool = False,
    finished: Callable[[Outcome], object] = lambda outcome: None,
) -> SuiteReport:
    """Rewrites `output` after every row. With `resume`, the rows that it holds results for are kept."""
    environment, draft = Environment.of(device), output.with_name(f".{output.name}.partial")
    outcomes = _read_outcomes(output, environment) if resume and output.exists() else {}
    waiting = [row for row in rows if row.name not in outcomes or outcomes[row.name].result is None]
    with closing(_Runner(device)) as runner:
        for row in track(waiting, "Benchmarking"):
            outcome = outcomes[row.name] = runner.run(row)
            outcome.commit = environment.commit
            report = SuiteReport(environment, list(outcomes.values()))
            draft.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
            draft.replace(output)
            finished(outcome)
    return SuiteReport(environment, [outcomes[row.name] for row in rows])


class _Runner:
    """Runs a row in this process if it can: one has a single architecture, and does not survive a fault."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._other: ProcessPoolExecutor | None = None
        self._architecture: str | None = None

    def run(self, row: Row) -> Outcome:
        if row.architecture != self._architecture:
            self.close()
            self._architecture = row.architecture
        if row.architecture is None and _still_works(self._device):
            return _run(row, self._device)
        if self._other is None:
            context = multiprocessing.get_context("spawn")
            self._other = ProcessPoolExecutor(1, context, _stand_in_for, (row.architecture,))
        future = self._other.submit(_run, row, self._device)
        error = future.exception()
        outcome = future.result() if error is None else Outcome(row.name, str(row), error=_describe(error))
        if outcome.error:
            self.close()
        return outcome

    def close(self) -> None:
        if self._other is not None:
            self._other.shutdown()
            self._other = None


def _stand_in_for(architecture: str | None) -> None:
    if architecture is not None:
        os.environ[STAND_IN_VARIABLE] = architecture


def _run(row: Row, device: torch.device) -> Outcome:
    outcome, case, start = Outcome(row.name, str(row)), row.case, time.perf_counter()
    try:
        result = _measure(case, device)
        outcome.result = result.to_dict() if row.over is None else _over_rival(result.to_dict(), row.over)
    except Exception as error:  # Whatever one row does, the others still run.
        outcome.error = _describe(error)
    outcome.seconds = time.perf_counter() - start
    return outcome


def _measure(case: LayerCase | ModelCase | GenerationCase, device: torch.device) -> Report:
    if isinstance(case, GenerationCase):
        return measure_generation(case, device)
    return measure_layer(case, device) if isinstance(case, LayerCase) else measure_model(case, device)


def _over_rival(result: dict[str, Any], rival: str) -> dict[str, Any]:
    time = result["rivals"].get(rival, "it was not timed")
    if isinstance(time, str):
        raise ZeroskipError(f"{rival} failed: {time}")
    return {**result, "speedup": time / result["microseconds"], "over": rival}


def _still_works(device: torch.device) -> bool:
    """After a fault in a kernel, every later call of the process fails."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ZeroskipError) else f"{type(error).__name__}: {str(error)[:1000]}"


def _read_outcomes(path: Path, environment: Environment) -> dict[str, Outcome]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        device = stored["environment"]["device"]
        known = [field.name for field in fields(Outcome)]  # Older files hold further keys.
        rows = [Outcome(**{key: row[key] for key in known if key in row}) for row in stored["rows"]]
        outcomes = {row.name: row for row in rows}
    except (ValueError, KeyError, TypeError) as error:
        raise ZeroskipError(
            f"{path} does not hold results of this suite ({error}). Choose another --output."
        ) from error
    if device != environment.device:
        raise ZeroskipError(
            f"{path} was measured on {device}, and this is {environment.device}. Choose another --output."
        )
    return outcomes
