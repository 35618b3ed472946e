"""2:4 and V:2:M weights, for the sparse tensor cores.

Each filter tap's channels are cut into runs of M, the last one padded with zeros. A run becomes a quad:
four columns, of which each row keeps two. In 2:4 the quad is the run. In V:2:M each V adjacent rows
choose their four columns from the run.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._formats.base import StoredWeight
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.grouping import adjacent_grouping, kept_columns
from zeroskip._formats.patterns import TWO_FOUR_VECTOR_LENGTHS, Pattern

_QUADS_IN_STEP = 16
PADDING_CODE = 0b0100
# Below this length the gather costs more than plain 2:4, which then usually fits too.
_SHORTEST_FAST_VECTOR = 16
_WIDEST_DETECTED_SPAN = 256


class TwoFourWeight(StoredWeight):
    """
    values  [rows, 2 * quads]             the two kept weights of each quad
    codes   uint8 [steps, even rows, 8]   4 bits for each quad, the low ones first: the place of its first
                                          value, plus 4 times the later place of its second

    `quads` is rounded up to a multiple of 4, and a step is 16 quads. Codes that only pad are 0b0100.
    In memory the steps may lie further apart, where the codes are a view of a stack's.
    """

    format = "two_four"
    part_names: ClassVar[tuple[str, ...]] = ("codes", "values")

    @property
    def quads(self) -> int:
        """Without padding."""
        return _run_count(self.shape, self.pattern.span)

    def _places(self) -> tuple[Tensor, Tensor]:
        """Of the first and the second values, each uint8 [even rows, 16 * steps]."""
        pairs = self.parts["codes"].transpose(0, 1)
        codes = torch.stack([pairs & 15, pairs // 16], -1).flatten(1)
        return codes & 3, codes // 4

    def _to_quads(self) -> Tensor:
        """[rows, quads, 4]."""
        values = self.parts["values"].unflatten(1, (-1, 2))[:, : self.quads]
        first, second = (places[: len(values), : self.quads, None] for places in self._places())
        place = torch.arange(4, dtype=torch.uint8, device=self.device)
        return torch.where(first == place, values[..., :1], torch.where(second == place, values[..., 1:], 0))

    def to_matrix(self) -> Tensor:
        taps = self._to_quads().reshape(self.shape[0], math.prod(self.shape[2:]), -1)
        return taps[..., : self.shape[1]].flatten(1)

    def validate(self) -> None:
        if self.pattern.kind not in ("2:4", "V:2:M") or (self.pattern.span > 4) != ("columns" in self.parts):
            raise ZeroskipError(f"a {self.format} weight cannot have the pattern {self.pattern}")
        rows, quads = self.shape[0], self.quads
        values = self.require("values", self.dtype, (rows, 2 * (quads + -quads % 4)))
        codes = self.require("codes", torch.uint8, (-(-quads // _QUADS_IN_STEP), rows + rows % 2, 8))
        # Each half of a byte gets a 4, which outlasts the subtraction unless its places ascend.
        gaps = (codes & 0x33 | 0x44).sub_(codes >> 2 & 0x33)
        if gaps.numel() and gaps.bitwise_and_(0x44).amax():
            raise ZeroskipError("'codes' holds a pair of places that does not ascend")
        if values[:, 2 * quads :].count_nonzero():
            raise ZeroskipError("'values' is not zero past the last column")


class SharedTwoFourWeight(TwoFourWeight):
    """V:2:M with M above 4. It adds

    columns  int32 [ceil(rows / V), 4 * quads]  each quad's columns, ascending, then -1 for each one unused

    where `quads` is not rounded.
    """

    format = "shared_two_four"
    part_names = ("codes", "columns", "values")

    def to_matrix(self) -> Tensor:
        rows, width = self.matrix_shape
        columns = self.parts["columns"].long() % (width + 1)  # Unused ones land in a spare last column.
        columns = columns[torch.arange(rows, device=self.device) // self.pattern.rows]
        quads = self._to_quads().flatten(1)
        return quads.new_zeros(rows, width + 1).scatter_(1, columns, quads)[:, :width]

    def validate(self) -> None:
        super().validate()
        shape = (-(-self.shape[0] // self.pattern.rows), 4 * self.quads)
        columns = self.require("columns", torch.int32, shape).unflatten(1, (-1, 4))
        runs = run_columns(self.shape, self.pattern.span, self.device)
        used = columns != -1
        if (used & ((columns < runs[:, :1]) | (columns > runs.amax(1, keepdim=True)))).any():
            raise ZeroskipError("'columns' holds an index outside its run")
        if (used[..., 1:] & ((columns.diff() <= 0) | ~used[..., :-1])).any():
            raise ZeroskipError("'columns' does not ascend inside each run")


def run_columns(shape: Sequence[int], span: int, device: torch.device) -> Tensor:
    """int32 [runs, span]: the matrix columns of each run, with -1 past a tap's last channel."""
    numbers = torch.arange(1, math.prod(shape[1:]) + 1, dtype=torch.int32, device=device)
    return _in_runs(numbers[None], shape[1], span)[0] - 1


def pack_two_four(matrix: Tensor, shape: tuple[int, ...], pattern: Pattern) -> TwoFourWeight:
    """Raises where the zeros do not follow the pattern."""
    runs = _in_runs(matrix, shape[1], pattern.span)
    kept = runs != 0
    _check_counts(kept.sum(-1, dtype=torch.int32), 2, 1, shape, pattern)
    if pattern.span == 4:
        return TwoFourWeight(shape, pattern, compress_quads(runs))
    used = _used_columns(kept, pattern.rows)
    _check_counts(used.sum(-1), 4, pattern.rows, shape, pattern)
    places = used.byte().argsort(dim=-1, descending=True, stable=True)[..., :4]
    columns = run_columns(shape, pattern.span, matrix.device).expand_as(used).masked_fill(~used, -1)
    quads = runs.gather(-1, places.repeat_interleave(pattern.rows, 0)[: len(runs)])
    parts = {**compress_quads(quads), "columns": columns.gather(-1, places).flatten(1)}
    return SharedTwoFourWeight(shape, pattern, parts)


def detect_two_four(mask: Tensor, shape: tuple[int, ...]) -> Pattern | None:
    """The fastest of these patterns that the mask follows by design, and not by having few nonzeros."""
    nonzeros, channels = count_nonzero(mask), shape[1]

    def stored(span: int) -> int:
        return 2 * len(mask) * _run_count(shape, span)

    def fits(rows: Tensor, span: int) -> bool:
        return int(_in_runs(rows, channels, span).sum(-1, dtype=torch.int16).max()) <= 2

    sample = mask[:: -(-len(mask) // 16)].cpu()
    shared = None
    for span in range(min(channels, _WIDEST_DETECTED_SPAN), 4, -1):
        if nonzeros <= stored(span) <= 1.5 * nonzeros and fits(sample, span) and fits(mask, span):
            length = _longest_vector(_in_runs(mask, channels, span))
            if length >= _SHORTEST_FAST_VECTOR:
                return Pattern("V:2:M", length, span)
            if length > 2:  # Any two rows fit.
                shared = shared or Pattern("V:2:M", length, span)
    if channels > 2 and stored(4) <= 4 * nonzeros and fits(sample, 4) and fits(mask, 4):
        return Pattern("2:4")
    return shared


def _run_count(shape: Sequence[int], span: int) -> int:
    return math.prod(shape[2:]) * -(-shape[1] // span)


def _in_runs(matrix: Tensor, channels: int, span: int) -> Tensor:
    """[rows, runs, span]. A span wider than the tap shrinks to it."""
    span = min(span, max(channels, 4))
    taps = matrix.reshape(len(matrix), -1, channels)
    return (F.pad(taps, (0, -channels % span)) if channels % span else taps).reshape(len(matrix), -1, span)


def _used_columns(kept: Tensor, length: int) -> Tensor:
    """bool [groups, runs, span]."""
    grouping = adjacent_grouping(len(kept), length, kept.device)
    return kept_columns(kept.flatten(1), grouping).unflatten(1, kept.shape[1:])


def _longest_vector(kept: Tensor) -> int:
    height, longest = len(kept), 1
    for length in TWO_FOUR_VECTOR_LENGTHS:
        kept = _used_columns(kept, 2)
        if length >= 2 * height or int(kept.sum(-1, dtype=torch.int16).max()) > 4:
            break
        longest = length
    return longest


def _check_counts(counts: Tensor, most: int, length: int, shape: tuple[int, ...], pattern: Pattern) -> None:
    """`counts` is [groups of `length` rows, runs]."""
    too_many = (counts > most).flatten()
    if not too_many.any():
        return
    group, run = divmod(int(too_many.byte().argmax()), counts.shape[1])
    tap, place = divmod(run, -(-shape[1] // pattern.span))
    start, end = place * pattern.span, min(shape[1], (place + 1) * pattern.span)
    rows = f"{group}" if length == 1 else f"{group * length}:{min(shape[0], (group + 1) * length)}"
    taps = "" if len(shape) == 2 else ", {}, {}".format(*divmod(tap, shape[3]))
    raise ZeroskipError(
        f"the weight is not {pattern} along axis 1, its input {'channels' if taps else 'features'}: "
        f"the first bad group, weight[{rows}, {start}:{end}{taps}], has nonzeros in "
        f"{int(counts[group, run])} columns and may have {most}. "
        f"Prune it with zeroskip.mask(weight, '{pattern}'), or pack it with no pattern."
    )


def compress_quads(quads: Tensor) -> dict[str, Tensor]:
    """`values` and `codes` of [rows, quads, 4], which has at most two nonzeros in a quad."""
    rows, count, _ = quads.shape
    _, b, c, d = (quads != 0).unbind(-1)
    # Zeros make up the number where a quad has fewer than two nonzeros.
    second = 1 + (c | d).byte() + d.byte()
    first = torch.where(c & d, 2, (b & (c | d)).byte())
    values = quads.gather(-1, torch.stack([first, second], -1).long())
    codes = F.pad(first | second << 2, (0, -count % _QUADS_IN_STEP, 0, rows % 2), value=PADDING_CODE)
    return {"values": F.pad(values.flatten(1), (0, -count % 4 * 2)).contiguous(), "codes": in_words(codes)}


def in_words(codes: Tensor) -> Tensor:
    """`codes` as they are stored, from uint8 [even rows, quads of whole steps]."""
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return pairs.unflatten(1, (-1, 8)).transpose(0, 1).contiguous()
