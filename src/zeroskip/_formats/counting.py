"""Counts nonzeros in little memory."""

from torch import Tensor

# On a GPU, PyTorch takes nine bytes for each element that it counts.
_AT_ONCE = 2**24


def count_nonzero(tensor: Tensor) -> int:
    if tensor.numel() <= _AT_ONCE:
        return int(tensor.count_nonzero())
    rows = max(1, _AT_ONCE * len(tensor) // tensor.numel())
    return int(sum(piece.count_nonzero() for piece in tensor.split(rows)))
