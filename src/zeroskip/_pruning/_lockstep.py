"""Brings every calibration batch to one layer after another. Only the activations still in use are held."""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zeroskip._pruning._calibration import sample_count
from zeroskip._pruning._dataflow import Mark, Marker
from zeroskip._pruning._samples import Sampler
from zeroskip._pruning._stepping import Operation, Run, Site, Stage

_TOKEN_ROWS = 2**18
_CONV_ROWS = 2**15
"""The most samples in one layer's fit. Neighbouring positions of a filter say much the same."""


class Cursor:
    """A run that stops at sites. On the way it keeps the results of the operations in `taps`."""

    def __init__(self, run: Run, taps: Collection[Mark]):
        self.run, self._taps, self._marker = run, taps, Marker()
        self.tapped: dict[Mark, Tensor] = {}

    @property
    def operation(self) -> Operation:
        """The one that it has stopped at."""
        assert self.run.pending is not None
        return self.run.pending

    def advance(self, stops: Collection[Site | None]) -> Operation | None:
        for operation in self.run.operations():
            if operation.site in stops:
                return operation
            if (mark := self._marker.see(operation)) in self._taps:
                self.tapped[mark] = self.run.execute()
        return None


@dataclass
class Lane:
    """One batch, in the model that is being pruned and, if asked for, in the dense one."""

    batch: Any
    share: float
    """Of all samples."""
    own: Cursor
    dense: Cursor | None
    seed: int

    def sampler(self) -> Sampler:
        operation = self.own.operation
        rows = _CONV_ROWS if operation.name == "conv2d" else _TOKEN_ROWS
        self.seed += 1
        return Sampler(operation, self.batch, max(1, round(rows * self.share)), self.seed)

    def dense_twin(self) -> Cursor | None:
        """The dense run at the same site, if it gets there with an input of the same shape."""
        own = self.own.operation
        twin = self.dense.advance({own.site}) if self.dense else None
        return self.dense if twin is not None and twin.input.shape == own.input.shape else None


def visit(
    stage: Stage,
    batches: Sequence[Any],
    sites: Collection[Site],
    changes: Mapping[int, Tensor],
    with_dense: bool = False,
    taps: Collection[Mark] = (),
) -> closing[Any]:
    """A context that yields each site once, with the lanes that wait at it. `changes` may grow meanwhile."""
    return closing(_visit(stage, batches, set(sites), changes, with_dense, taps))


def _visit(
    stage: Stage,
    batches: Sequence[Any],
    ahead: set[Site],
    changes: Mapping[int, Tensor],
    with_dense: bool,
    taps: Collection[Mark],
) -> Generator[tuple[Site, list[Lane]], None, None]:
    total = sum(map(sample_count, batches))
    position = {module: index for index, module in enumerate(stage.model.modules())}
    with ExitStack() as runs:

        def start(batch: Any, changes: Mapping[int, Tensor]) -> Cursor:
            return Cursor(runs.enter_context(Run(stage, batch, changes)), taps)

        lanes = []
        for index, batch in enumerate(batches):
            own, dense = start(batch, changes), start(batch, {}) if with_dense else None
            lanes.append(Lane(batch, sample_count(batch) / total, own, dense, seed=index))
        while ahead:
            waiting: dict[Site, list[Lane]] = {}
            for lane in lanes:
                if lane.own.advance(ahead) and (site := lane.own.operation.site):
                    waiting.setdefault(site, []).append(lane)
            if not waiting:
                return
            # Batches part ways only where the model routes them. The earliest layer goes first.
            site = min(waiting, key=lambda site: position[site.module])
            yield site, waiting[site]
            ahead.remove(site)
