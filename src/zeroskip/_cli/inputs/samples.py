"""Samples that were read from disk, and the plainest source of them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from zeroskip._cli.inputs.dataset import Dataset, Reading
from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import map_tensors, tensors_in

Item = TypeVar("Item")

_CHECKED_BYTES = 2**26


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

    def open(self, path: Path, reading: Reading) -> Dataset:
        """All of it, checked but left on disk, with the labels that it has."""


def shuffled(items: Sequence[Item]) -> list[Item]:
    """The same way every time. Data is often sorted by class."""
    return random.Random(0).sample(items, len(items))


class Arrays(NamedTuple):
    """Inputs of any shape, from a .npy file that holds them ready for the model."""

    shape: tuple[int, ...]
    vocabulary: int | None = None
    """If the values are token ids."""

    def random(self, batch: int) -> Tensor:
        shape = (batch, *self.shape)
        return torch.randn(shape) if self.vocabulary is None else torch.randint(self.vocabulary, shape)

    def read(self, path: Path, most: int) -> Samples:
        stored = self._stored(path)
        chosen = stored[shuffled(range(len(stored)))[:most]]
        self._check(path, chosen)
        return Samples(self._tensor(chosen), "samples")

    def open(self, path: Path, reading: Reading) -> Dataset:
        if not (stored := self._stored(path)).size:
            raise ZeroskipError(f"{path} holds no samples.")
        for part in np.array_split(stored, -(-stored.nbytes // _CHECKED_BYTES)):
            self._check(path, part)
        return Dataset(len(stored), stored.__getitem__, self._tensor, "samples")

    def _stored(self, path: Path) -> np.ndarray:
        try:
            stored = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, SyntaxError, OSError) as error:
            raise ZeroskipError(
                f"cannot read {path} ({error}). This model takes a .npy file with one sample in each row."
            ) from error
        if stored.ndim < 2 or stored.dtype.kind not in "biuf":
            raise ZeroskipError(
                f"{path} holds {stored.dtype} {list(stored.shape)}. Save numbers, one sample a row."
            )
        return stored

    def _check(self, path: Path, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise ZeroskipError(f"{path} holds NaN or infinity. Save finite samples.")
        if self.vocabulary is not None and not np.isin(values, np.arange(self.vocabulary)).all():
            raise ZeroskipError(f"{path} must hold token ids: whole numbers from 0 to {self.vocabulary - 1}.")

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32 if self.vocabulary is None else np.int64))
