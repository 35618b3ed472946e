"""Data of any size: a sample is read from disk when a batch needs it."""

import itertools
import json
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch


class Reading(NamedTuple):
    """How a path is to be read."""

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    wants_labels: bool = True
    for_training: bool = False


@dataclass
class Dataset:
    count: int
    sample: Callable[[int], Any]
    """The sample at an index, or None if it is damaged."""
    collate: Callable[[list[Any]], Any]
    noun: str
    notes: list[str] = field(default_factory=list)
    labels: np.ndarray | None = None
    """One for each sample: an index into `names`, or the model's own class once `names` is empty."""
    names: Sequence[str] = ()
    damaged: dict[int, str] = field(default_factory=dict)
    """Why each sample that has been skipped so far was."""

    def batches(self, size: int, start: int = 0, stop: int | None = None) -> "Batches":
        """A span of the samples, which are shuffled the same way every time: data is often sorted."""
        return Batches(self, np.random.default_rng(0).permutation(self.count)[start:stop], size)

    def epochs(self, size: int, rank: int = 0, ranks: int = 1) -> "Epochs":
        """One rank's share, as long as every other's."""
        order = self.batches(size).order
        return Epochs(self, order[rank::ranks][: self.count // ranks], size)

    def example(self, size: int) -> Any:
        """A full batch without labels, with repeats if there are too few samples."""
        found = itertools.islice(self.readable(self.batches(size).order), size)
        return self.collate([sample for _, sample in itertools.islice(itertools.cycle(found), size)])

    def readable(self, order: Iterable[int]) -> Iterator[tuple[int, Any]]:
        return ((index, sample) for index in order if (sample := self.sample(int(index))) is not None)


@dataclass
class Batches:
    """Tensors, (images, labels), or mappings with or without "labels". It may be iterated again."""

    data: Dataset
    order: np.ndarray
    size: int

    def __len__(self) -> int:
        return -(-len(self.order) // self.size)

    def __iter__(self) -> Iterator[Any]:
        samples = self._samples()
        while chunk := list(itertools.islice(samples, self.size)):
            batch = self.data.collate([sample for _, sample in chunk])
            if self.data.labels is None:
                yield batch
            else:
                labels = torch.from_numpy(self.data.labels[[index for index, _ in chunk]])
                yield {**batch, "labels": labels} if isinstance(batch, Mapping) else (batch, labels)

    def _samples(self) -> Iterator[tuple[int, Any]]:
        return self.data.readable(self.order)


@dataclass
class Epochs(Batches):
    """In a new order each time that it is iterated."""

    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def _samples(self) -> Iterator[tuple[int, Any]]:
        order = self.random.permutation(self.order)
        # Repeats stand in for damaged samples, so that every rank takes as many steps.
        return itertools.islice(self.data.readable(itertools.chain(order, order)), len(order))


class Spool:
    """A list of JSON values that lies in a temporary file."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._store = sqlite3.connect("")
        weakref.finalize(self, self._store.close)
        self._store.execute("CREATE TABLE items (value)")
        rows = ((json.dumps(value),) for value in values)
        self.count = self._store.executemany("INSERT INTO items VALUES (?)", rows).rowcount

    def get(self, index: int) -> Any:
        (value,) = self._store.execute("SELECT value FROM items WHERE rowid = ?", (index + 1,)).fetchone()
        return json.loads(value)
