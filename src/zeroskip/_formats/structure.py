"""Chooses the vector length and the grouping under which a mask packs best."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.grouping import adjacent_grouping, identical_rows, kept_columns, shuffled_grouping
from zeroskip._formats.patterns import VECTOR_LENGTHS, Pattern

# How many more values than it must a grouping may store, in exchange for longer vectors.
_SLACK = 1.1
# Below this length a loose fit is no sign of structure: unstructured masks show one too.
_SHORTEST_LOOSE_VECTOR = 16


@dataclass(frozen=True)
class Structure:
    pattern: Pattern
    grouping: Tensor
    stored: int
    """Values stored, less the padding that the height of the matrix makes unavoidable."""


class StructureSearch:
    """Looks for row groups in one mask."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._nonzeros = count_nonzero(mask)

    def for_pattern(self, pattern: Pattern) -> Structure:
        """The best grouping that `pattern` allows, however many zeros it stores."""
        found = (
            self._best(pattern.rows, force=True)
            if pattern.kind == "shuffled"
            else self._adjacent(pattern.rows)
        )
        return Structure(pattern, found.grouping, found.stored)

    def detect(self, lengths: Sequence[int] = VECTOR_LENGTHS) -> Structure | None:
        """The longest of these vectors that the mask is made of, if it is made of any."""
        height = len(self._mask)
        loose = []
        for length in (length for length in reversed(lengths) if length < 2 * height):
            found = self._best(length, force=False)
            if found.stored <= _SLACK * self._nonzeros and self._skips_zeros(found):
                return found
            if length >= _SHORTEST_LOOSE_VECTOR:
                loose.append(found)
        # Zeros inside the kept vectors can be many: dead channels underflow in half precision.
        limit = min(2 * self._nonzeros, 0.8 * self._mask.numel())
        loose = [found for found in loose if found.stored <= limit]
        fewest = min((found.stored for found in loose), default=0)
        return next((found for found in loose if found.stored <= _SLACK * fewest), None)

    def _skips_zeros(self, found: Structure) -> bool:
        """Whether the grouping leaves out most zeros, which matters when there are few."""
        return 2 * (found.stored - self._nonzeros) <= self._mask.numel() - self._nonzeros

    @cached_property
    def _labels(self) -> Tensor:
        return identical_rows(self._mask)

    def _best(self, length: int, *, force: bool) -> Structure:
        adjacent = self._adjacent(length)
        if adjacent.stored == self._nonzeros or len(adjacent.grouping) == 1:
            return adjacent
        grouping = shuffled_grouping(self._mask, self._labels, length, force=force)
        if grouping is None:
            return adjacent
        shuffled = self._measure(Pattern("shuffled", length), grouping)
        return shuffled if shuffled.stored < 0.99 * adjacent.stored else adjacent

    def _adjacent(self, length: int) -> Structure:
        grouping = adjacent_grouping(len(self._mask), length, self._mask.device)
        return self._measure(Pattern("vector", length), grouping)

    def _measure(self, pattern: Pattern, grouping: Tensor) -> Structure:
        lengths = kept_columns(self._mask, grouping).sum(1)
        most_unused, shortest_group = (grouping < 0).sum(1).max(0)
        unavoidable = min(int(most_unused), -len(self._mask) % pattern.rows) * int(lengths[shortest_group])
        return Structure(pattern, grouping, int(lengths.sum()) * pattern.rows - unavoidable)
