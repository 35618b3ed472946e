"""Inputs of any shape, from a .npy file that holds them ready for the model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zeroskip._cli.inputs.samples import Samples, shuffled
from zeroskip._errors import ZeroskipError


class Arrays(NamedTuple):
    shape: tuple[int, ...]
    vocabulary: int | None = None
    """If the values are token ids."""

    def random(self, batch: int) -> Tensor:
        shape = (batch, *self.shape)
        return torch.randn(shape) if self.vocabulary is None else torch.randint(self.vocabulary, shape)

    def read(self, path: Path, most: int) -> Samples:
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
        chosen = stored[shuffled(range(len(stored)))[:most]]
        values = np.array(chosen, np.float32 if self.vocabulary is None else np.int64)
        return Samples(torch.from_numpy(values), "samples")
