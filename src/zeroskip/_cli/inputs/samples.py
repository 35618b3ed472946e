"""Samples that were read from disk."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from zeroskip._model.batches import map_tensors, tensors_in

Item = TypeVar("Item")


@dataclass(frozen=True)
class Samples:
    data: Tensor | dict[str, Tensor]
    """One sample after another along the first axis, in a random order."""
    noun: str
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(next(tensors_in(self.data)))

    def batches(self, start: int, stop: int, size: int) -> list[Any]:
        return [self._take(indices) for indices in torch.arange(start, stop).split(size)]

    def example(self, size: int) -> Any:
        """A full batch, with repeats if there are too few samples."""
        return self._take(torch.arange(size) % len(self))

    def _take(self, indices: Tensor) -> Any:
        return map_tensors(self.data, lambda tensor: tensor[indices])


class Inputs(Protocol):
    def random(self, batch: int) -> Any:
        """A made-up batch."""

    def read(self, path: Path, most: int) -> Samples:
        """Up to `most` samples from all over a file or folder."""


def shuffled(items: Sequence[Item]) -> list[Item]:
    """The same way every time. Data is often sorted by class."""
    return random.Random(0).sample(items, len(items))
