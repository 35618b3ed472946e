"""A run that stops at sites. Where there is much data, it waits there with only its block's inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroskip._model.batches import tensors_in
from zeroskip._pruning.checkpoints import Checkpoint, is_repeatable
from zeroskip._pruning.dataflow import Mark, Marker
from zeroskip._pruning.stage import Operation, Site
from zeroskip._pruning.stepping import Run, enter_block, leave_block

_CROWDED_BYTES = 2**28
"""From here on a block's inputs, of all batches in one model, are too many to hold its activations too."""
_DEVICE_BYTES = 2**31
"""From here on they wait on the host."""
_MOST_REPLAYED = 16
"""Layers. To run a block again for each of its experts would take quadratic time."""


@dataclass
class Crowd:
    """The runs of one model. In a crowded block, only the one that was used last keeps its activations."""

    size: int
    latest: "Cursor | None" = None

    def give_turn(self, cursor: "Cursor") -> None:
        if self.latest is not None and self.latest is not cursor:
            self.latest.park()
        self.latest = cursor


class Cursor:
    """On the way to a site it keeps the results of the operations in `taps`."""

    def __init__(self, run: Run, taps: Collection[Mark] = (), crowd: Crowd | None = None):
        self.run, self._taps, self._crowd, self._marker = run, taps, crowd, Marker()
        self.site: Site | None = None
        """Where it waits."""
        self.tapped: dict[Mark, Tensor] = {}
        self.checkpoint: Checkpoint | None = None
        """Of the block that it is in, if that can be run again."""
        self._at_entry = self._marker.mark, dict(self.tapped)
        self._edits: dict[Site | None, Callable[[Tensor], Tensor]] = {}
        self._passed: set[Site] = set()
        self._is_crowded = self._is_parked = False

    @property
    def operation(self) -> Operation:
        """The one that it has stopped at."""
        if self._is_parked:
            self._run_to({self.site})
        assert self.run.pending is not None
        return self.run.pending

    def advance(self, stops: Collection[Site | None]) -> Site | None:
        if self.site is None or self.site not in stops:
            self._run_to(stops)
        return self.site

    def edit_input(self, edit: Callable[[Tensor], Tensor]) -> None:
        """Of the operation that it has stopped at, also when the block is run again."""
        self._edits[self.site] = edit
        if not self._is_parked:
            self.operation.input = edit(self.operation.input)

    def park(self) -> None:
        if self._is_crowded and len(self._passed) <= _MOST_REPLAYED:
            self.rewind()

    def rewind(self) -> None:
        """Back to the start of its block."""
        if self.checkpoint is not None and not self._is_parked:
            self.run.rewind()
            self.checkpoint.put_away()
            mark, tapped = self._at_entry
            self._marker, self.tapped, self._is_parked = Marker(mark), dict(tapped), True

    def _run_to(self, stops: Collection[Site | None]) -> None:
        if self._crowd is not None:
            self._crowd.give_turn(self)
        edits, is_replay = dict(self._edits) if self._is_parked else {}, self._is_parked
        if self.checkpoint is not None and self._is_parked:
            self.checkpoint.restore()
        self._is_parked = False
        for operation in self.run.operations():
            if edit := edits.pop(operation.site, None):
                operation.input = edit(operation.input)
            if operation.site in stops:
                self.site = operation.site
                return
            if operation.function is leave_block:
                self.checkpoint, self._edits = None, {}
            elif operation.function is not enter_block:
                self._pass(operation)
            elif not is_replay:
                self._enter(operation)
            is_replay = False
        self.site = self.run.output = None  # A language model's logits are larger than all else.

    def _pass(self, operation: Operation) -> None:
        if operation.site is not None:
            self._passed.add(operation.site)
        if (mark := self._marker.see(operation)) in self._taps:
            self.tapped[mark] = self.run.execute()

    def _enter(self, entry: Operation) -> None:
        self.checkpoint, self._edits, self._passed = None, {}, set()
        self.tapped = {mark: tensor for mark, tensor in self.tapped.items() if mark in self._taps}
        self._marker, self._at_entry = Marker(self._marker.mark), (self._marker.mark, dict(self.tapped))
        if self._crowd is None or self.run.has_state or not is_repeatable(entry):
            return
        inputs = list(tensors_in((entry.args, entry.kwargs)))
        size = self._crowd.size * sum(tensor.nbytes for tensor in inputs)
        place = torch.device("cpu") if size > _DEVICE_BYTES else self.run.stage.device
        self.checkpoint, self._is_crowded = Checkpoint(self.run, entry, place), size > _CROWDED_BYTES
        if self._is_crowded:
            self.run.offload(but=inputs)
