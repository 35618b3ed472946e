"""Brings every calibration batch to one layer after another. Only the activations still in use are held."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from torch import Tensor

from zeroskip._pruning._calibration import sample_count
from zeroskip._pruning._dataflow import Mark, Marker
from zeroskip._pruning._knobs import K
from zeroskip._pruning._samples import Sampler
from zeroskip._pruning._stepping import Operation, Run, Site, Stage

_TOKEN_ROWS = 2**18


class Cursor:
    """A run that stops at sites. On the way it keeps the results of the operations in `taps`."""

    def __init__(self, run: Run, taps: Collection[Mark]):
        self.run, self._taps, self._marker = run, taps, Marker()
        self.tapped: dict[Mark, Tensor] = {}

    def advance(self, stops: Collection[Site]) -> Operation | None:
        for operation in self.run.operations():
            if operation.site in stops:
                return operation
            if (mark := self._marker.see(operation)) in self._taps:
                self.tapped[mark] = self.run.execute()
        return None


class Lane:
    """One batch, in the model that is being pruned and, if asked for, in the dense one."""

    def __init__(self, index: int, batch: Any, share: float, own: Cursor, dense: Cursor | None):
        self.index, self.batch, self.share = index, batch, share
        self.own, self.dense = own, dense

    @property
    def operation(self) -> Operation:
        assert self.own.run.pending is not None
        return self.own.run.pending

    def sampler(self, seed: int) -> Sampler:
        rows = K["rows"] if self.operation.name == "conv2d" else _TOKEN_ROWS
        return Sampler(self.operation, self.batch, max(1, round(rows * self.share)), seed + self.index)

    def dense_twin(self) -> Cursor | None:
        """The dense run at the same site. None where routing has sent it other tokens, or none."""
        if self.dense is None or self.operation.site is None:
            return None
        twin = self.dense.advance({self.operation.site})
        return self.dense if twin is not None and twin.input.shape == self.operation.input.shape else None


def visit(
    stage: Stage,
    batches: Sequence[Any],
    sites: Collection[Site],
    changes: Mapping[int, Tensor],
    *,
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
) -> Iterator[tuple[Site, list[Lane]]]:
    total = sum(map(sample_count, batches))
    position = {module: index for index, module in enumerate(stage.model.modules())}
    with ExitStack() as runs:

        def start(batch: Any, changes: Mapping[int, Tensor]) -> Cursor:
            return Cursor(runs.enter_context(Run(stage, batch, changes)), taps)

        lanes = [
            Lane(
                index,
                batch,
                sample_count(batch) / total,
                start(batch, changes),
                start(batch, {}) if with_dense else None,
            )
            for index, batch in enumerate(batches)
        ]
        while ahead:
            waiting: dict[Site, list[Lane]] = {}
            for lane in lanes:
                if lane.own.advance(ahead) and (site := lane.operation.site):
                    waiting.setdefault(site, []).append(lane)
            if not waiting:
                return
            # Batches part ways only where the model routes them. The earliest layer goes first.
            site = min(waiting, key=lambda site: position[site.module])
            yield site, waiting[site]
            ahead.remove(site)
