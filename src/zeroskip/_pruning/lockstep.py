"""Brings every calibration batch to one layer after another. Only the activations still in use are held."""

import ctypes
import math
import sys
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zeroskip._model.layers import Layer
from zeroskip._pruning.calibration import joined, sample_count
from zeroskip._pruning.cursors import Crowd, Cursor
from zeroskip._pruning.dataflow import Mark
from zeroskip._pruning.samples import Sampler
from zeroskip._pruning.stage import Block, Site, Stage
from zeroskip._pruning.stepping import Run

_TOKEN_ROWS = 2**18
_CONV_ROWS = 3 * 2**14
"""The most samples in one layer's fit. Neighbouring positions of a filter say much the same."""
_ROWS_PER_INPUT = 32
"""With fewer samples for each of its inputs, a fit learns their accidents."""


class Usage:
    """How many of the tokens or positions that reached each layer were sampled."""

    def __init__(self) -> None:
        self._sampled: Counter[Site | None] = Counter()
        self._offered: Counter[Site | None] = Counter()

    def note(self, site: Site | None, sampler: Sampler) -> None:
        self._sampled[site] += len(sampler.rows)
        self._offered[site] += sampler.offered

    @property
    def least_share(self) -> float:
        return min(
            (self._sampled[site] / count for site, count in self._offered.items() if count), default=1.0
        )


@dataclass
class Lane:
    """One batch, in the model that is being pruned and, if asked for, in the dense one."""

    batch: Any
    own: Cursor
    dense: Cursor | None
    seed: int
    share: float = 1.0
    """Of all samples."""
    usage: Usage = field(default_factory=Usage)
    is_held_out: bool = False

    @property
    def rows(self) -> int:
        """How many samples it offers the layer at which it waits."""
        return Sampler(self.own.operation, self.batch, 1, 0).total

    def sampler(self) -> Sampler:
        operation = self.own.operation
        rows = _CONV_ROWS if operation.is_conv else _TOKEN_ROWS
        self.seed += 1
        sampler = Sampler(operation, self.batch, max(1, round(rows * self.share)), self.seed)
        self.usage.note(operation.site, sampler)
        return sampler

    def dense_twin(self) -> Cursor | None:
        """The dense run at the same site, if it gets there with an input of the same shape."""
        if self.dense is None or self.dense.advance({self.own.site}) is None:
            return None
        return self.dense if self.dense.operation.input.shape == self.own.operation.input.shape else None


def each_call(lanes: Sequence[Lane], calls: int) -> Iterator[Lane]:
    """The lanes, or for a layer with several calls new ones that stop at each. Use each before the next."""
    for lane in lanes:
        if calls == 1:
            yield lane
            continue
        with Run(lane.own.run.stage, lane.batch, lane.own.run.changes) as run:
            again = Lane(lane.batch, Cursor(run), None, lane.seed, lane.share / calls, lane.usage)
            yield from (again for each in run.operations() if each.site is lane.own.site)


def visit(
    stage: Stage,
    batches: Sequence[Any],
    sites: Collection[Site],
    changes: Mapping[int, Tensor],
    with_dense: bool = False,
    taps: Collection[Mark] = (),
    spares: Iterable[Any] = (),
    usage: Usage | None = None,
    held_out: Sequence[Any] = (),
) -> Generator[tuple[Any, list[Lane]], None, None]:
    """Yields each site once, with the lanes that wait at it. Close it, or its runs stay open.

    Meanwhile `changes` may grow and `taps` may shrink. Batches from `spares` catch up with the others at a
    conv that is short of samples: by then the maps are small, so they take little memory. Those that are
    `held_out` come along, but are seen only at blocks.
    """
    ahead, spares, usage = set(sites), iter(spares), usage or Usage()
    if stage.forward is None and hasattr(stage.model, "generate"):
        batches = joined(batches)
    with ExitStack() as runs:
        crowds = Crowd(len(batches)), Crowd(len(batches))
        for crowd in crowds:
            runs.callback(setattr, crowd, "latest", None)  # A cycle would hold the activations.

        def add_lane(batch: Any, is_held_out: bool = False) -> Lane:
            def start(changes: Mapping[int, Tensor], crowd: Crowd) -> Cursor:
                run = runs.enter_context(Run(stage, batch, changes, with_blocks=True))
                return Cursor(run, () if is_held_out else taps, crowd)

            own, dense = start(changes, crowds[0]), start({}, crowds[1]) if with_dense else None
            lanes.append(Lane(batch, own, dense, seed=len(lanes), usage=usage, is_held_out=is_held_out))
            return lanes[-1]

        lanes: list[Lane] = []
        for batch in batches:
            add_lane(batch)
        for batch in held_out:
            add_lane(batch, is_held_out=True)
        while ahead:
            waiting: dict[Site, list[Lane]] = {}
            for lane in lanes:
                if site := lane.own.advance(ahead):
                    waiting.setdefault(site, []).append(lane)
            if not waiting:
                return
            site = min(waiting, key=stage.ranks.__getitem__)
            present = [lane for lane in waiting[site] if isinstance(site, Block) or not lane.is_held_out]
            missing = _missing_rows(site, present)
            while missing > 0 and (batch := next(spares, None)) is not None:
                if (lane := add_lane(batch)).own.advance(ahead) is site:
                    present.append(lane)
                    missing -= lane.rows
            total = sum(sample_count(lane.batch) for lane in lanes if not lane.is_held_out)
            for lane in lanes:
                lane.share = sample_count(lane.batch) / total
            _release_memory(stage.device)
            if present:
                yield site, present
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
