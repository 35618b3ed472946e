"""Brings every calibration batch to one layer after another. Only the activations still in use are held."""

import ctypes
import math
import sys
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroskip._model.layers import Layer
from zeroskip._pruning.calibration import sample_count
from zeroskip._pruning.dataflow import Mark, Marker
from zeroskip._pruning.samples import Sampler
from zeroskip._pruning.stage import Operation, Site, Stage
from zeroskip._pruning.stepping import Run

_TOKEN_ROWS = 2**18
_CONV_ROWS = 3 * 2**14
"""The most samples in one layer's fit. Neighbouring positions of a filter say much the same."""
_ROWS_PER_INPUT = 32
"""With fewer samples for each of its inputs, a fit learns their accidents."""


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
    own: Cursor
    dense: Cursor | None
    seed: int
    share: float = 1.0
    """Of all samples."""

    @property
    def rows(self) -> int:
        """How many samples it offers the layer at which it waits."""
        return Sampler(self.own.operation, self.batch, 1, 0).total

    def sampler(self) -> Sampler:
        operation = self.own.operation
        rows = _CONV_ROWS if operation.is_conv else _TOKEN_ROWS
        self.seed += 1
        return Sampler(operation, self.batch, max(1, round(rows * self.share)), self.seed)

    def dense_twin(self) -> Cursor | None:
        """The dense run at the same site, if it gets there with an input of the same shape."""
        own = self.own.operation
        twin = self.dense.advance({own.site}) if self.dense else None
        return self.dense if twin is not None and twin.input.shape == own.input.shape else None


def each_call(lanes: Sequence[Lane], calls: int) -> Iterator[Lane]:
    """The lanes, or for a layer with several calls new ones that stop at each. Use each before the next."""
    for lane in lanes:
        if calls == 1:
            yield lane
            continue
        with Run(lane.own.run.stage, lane.batch, lane.own.run.changes) as run:
            again = Lane(lane.batch, Cursor(run, ()), None, lane.seed, lane.share / calls)
            yield from (again for each in run.operations() if each.site is lane.own.operation.site)


def visit(
    stage: Stage,
    batches: Sequence[Any],
    sites: Collection[Site],
    changes: Mapping[int, Tensor],
    with_dense: bool = False,
    taps: Collection[Mark] = (),
    spares: Iterable[Any] = (),
) -> Generator[tuple[Any, list[Lane]], None, None]:
    """Yields each site once, with the lanes that wait at it. Close it, or its runs stay open.

    Meanwhile `changes` may grow and `taps` may shrink. Batches from `spares` catch up with the others at a
    conv that is short of samples: by then the maps are small, so they take little memory.
    """
    ahead, spares = set(sites), iter(spares)
    with ExitStack() as runs:

        def start(batch: Any, changes: Mapping[int, Tensor]) -> Cursor:
            return Cursor(runs.enter_context(Run(stage, batch, changes)), taps)

        def add_lane(batch: Any) -> Lane:
            own, dense = start(batch, changes), start(batch, {}) if with_dense else None
            lanes.append(Lane(batch, own, dense, seed=len(lanes)))
            return lanes[-1]

        lanes: list[Lane] = []
        for batch in batches:
            add_lane(batch)
        while ahead:
            waiting: dict[Site, list[Lane]] = {}
            for lane in lanes:
                if lane.own.advance(ahead) and (site := lane.own.operation.site):
                    waiting.setdefault(site, []).append(lane)
            if not waiting:
                return
            site = min(waiting, key=stage.ranks.__getitem__)
            missing = _missing_rows(site, waiting[site])
            while missing > 0 and (batch := next(spares, None)) is not None:
                if (lane := add_lane(batch)).own.advance(ahead) and lane.own.operation.site is site:
                    waiting[site].append(lane)
                    missing -= lane.rows
            total = sum(sample_count(lane.batch) for lane in lanes)
            for lane in lanes:
                lane.share = sample_count(lane.batch) / total
            _release_memory(stage.device)
            yield site, waiting[site]
            _release_memory(stage.device)
            ahead.remove(site)


def _missing_rows(site: Site, lanes: list[Lane]) -> int:
    if not isinstance(site, Layer) or not site.is_conv:
        return 0
    wanted = min(_CONV_ROWS, _ROWS_PER_INPUT * math.prod(site.reshape.shape[1:]))
    return wanted - sum(lane.rows for lane in lanes)


def _release_memory(device: torch.device) -> None:
    """glibc keeps freed activations in its heap, in gaps that the next layer's sizes do not fit."""
    if device.type == "cpu" and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
