"""Under torchrun: rank 0 searches, since timings differ between ranks, and the others join it to train."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from zeroskip import _api
from zeroskip._errors import ZeroskipError
from zeroskip._graph.record import RECORD
from zeroskip._model.batches import model_device, move
from zeroskip._model.copies import Model, copy_model
from zeroskip._optimize.arguments import Options
from zeroskip._optimize.training import Training, train

_PATIENCE = timedelta(days=7)
"""The others wait for as long as rank 0 prunes and times, which the default group would not."""


class _Train(NamedTuple):
    state: dict[str, Any]
    judged: set[bytes]
    epochs: int
    most: int | None


class _Result(NamedTuple):
    file: bytes
    search: Any


class Ranks:
    def __init__(self) -> None:
        self._group: Any = dist.new_group(timeout=_PATIENCE, backend="gloo")
        self.leads = dist.get_rank() == 0

    @staticmethod
    def are_several() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Bad input on one rank stops them all."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        causes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(causes, failure and str(failure), self._group)
        if failure is not None:
            raise failure
        for rank, cause in enumerate(causes):
            if cause is not None:
                raise ZeroskipError(f"on rank {rank}: {cause}")

    @contextmanager
    def leading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._share(f"on rank 0: {error}")
            raise

    def call_to_train(self, model: nn.Module, training: Training) -> None:
        state = move(dict(model.state_dict()), "cpu")
        self._share(_Train(state, training.judged, training.epochs, training.most))

    def hand_out(self, fast: nn.Module) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _api.save(fast, path := Path(folder, "model.safetensors"))
            self._share(_Result(path.read_bytes(), vars(fast)[RECORD].search))

    def follow(self, model: Model, training: Training, options: Options) -> Model:
        while isinstance(order := self._share(None), _Train):
            (pupil := copy_model(model)).load_state_dict(order.state)
            own = replace(training, judged=order.judged, epochs=order.epochs, most=order.most)
            train(pupil, model, own, options, distributed=True)
        if not isinstance(order, _Result):
            raise ZeroskipError(order)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.safetensors")).write_bytes(order.file)
            fast = _api.load(path, copy_model(model), device=model_device(model))
        vars(fast)[RECORD].search = order.search
        return fast

    def _share(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]
