"""The cosine similarity of one output of two models."""

import torch
from torch import Tensor

from zeroskip._model.differences import chunks, known_values
from zeroskip._model.intervals import ratio_interval
from zeroskip._model.outputs import Pair
from zeroskip._model.scores import Score


class Cosines:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, pair: Pair) -> None:
        samples, owners = pair.owners.unique(return_inverse=True)
        rows = torch.cat([_products(*sides) for sides in chunks(pair)])
        self._sums.append(rows.new_zeros(len(samples), rows.shape[1]).index_add_(0, owners, rows))

    def score(self) -> Score:
        shared, first, second, counts = torch.cat(self._sums).T
        # A single number has no direction, so the samples then make up one vector together.
        ours, theirs = (x.mean() if counts.max() <= 1 else x for x in (first, second))
        # Half the squared distance of the unit vectors, which is 1 - cosine.
        losses = (first / ours + second / theirs) / 2 - shared / (ours * theirs).sqrt()
        losses = torch.where(ours * theirs == 0, (ours != theirs).double(), losses).clamp(min=0)
        drop = 100 * float(losses.mean())
        low, high = (min(100 * end, 200.0) for end in ratio_interval(losses, torch.ones_like(losses)))
        return Score("cosine", 100.0, 100 - drop, drop, (low, high), max(drop, high), None, len(losses))


def _products(wanted: Tensor, got: Tensor) -> Tensor:
    """Each row's inner product, squared lengths and size. Integers count as one-hot vectors."""
    device = "cpu" if got.is_mps else got.device  # MPS has no float64.
    is_whole = not wanted.is_floating_point()
    wanted, got = wanted.to(device).double(), got.to(device).double()
    if is_whole:
        terms = [wanted == got, *[torch.ones_like(got)] * 3]
    else:
        known = known_values(wanted, got)
        wanted, got = torch.where(known, wanted, 0), torch.where(known, got, 0)
        terms = [wanted * got, wanted * wanted, got * got, known]
    return torch.stack([term.sum(1, dtype=torch.float64) for term in terms], 1).cpu()
