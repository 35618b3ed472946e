"""Counts nonzeros in little memory."""

import torch
from torch import Tensor

# On a GPU, PyTorch takes nine bytes for each element that it counts.
_AT_ONCE = 2**24


def count_nonzero(tensor: Tensor) -> int:
    tensor = torch.atleast_1d(tensor)
    rows = max(1, _AT_ONCE * len(tensor) // max(1, tensor.numel()))
    return int(sum(piece.count_nonzero() for piece in tensor.split(rows)))
