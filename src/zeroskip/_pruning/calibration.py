"""Calibration data: checked, cut into pieces of bounded size, and split into parts to fit and to judge."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import batch_arguments, iterate_batches, map_tensors, real_tokens, tensors_in
from zeroskip._progress import length_of
from zeroskip._runtime.subclass import tree_map

MAX_PIECES = 512
"""Every piece's activations are held at once, so a longer stream is cut short."""
_MAX_BYTES = 2**29
_PIECE_VALUES = 2_500_000
_PIECE_TOKENS = 2048
_TOKEN_MASKS = ("src_mask", "tgt_mask", "attn_mask")
"""PyTorch's masks of tokens by tokens, whose first axis may be as long as the input's."""
_HELD_OUT = 8
"""One sample in this many is kept out of the fit."""
_MOST_JOINED, _FEWEST_JOINED = 4, 24
"""Pieces in one, and in all afterwards."""
_STEPS = 16
"""A descent wants this many pieces, and holds one in as many out."""


@dataclass
class Calibration:
    typical: Any
    """The batch of median size, uncut."""
    fit: list[Any]
    held_out: list[Any]
    shortfall: str
    """Says how much was read, if that was not all."""

    def notes(self, least_share: float) -> list[str]:
        """For a report. `least_share` is of the tokens or positions that a layer's fit sampled."""
        notes = [self.shortfall] if self.shortfall else []
        if least_share < 1:
            notes.append(
                "Some layers got more tokens or positions than a fit needs. They used an even spread over "
                f"all the samples: {100 * least_share:.3g}% at the least."
            )
        return notes


def gather(batches: Any, *, opaque: bool) -> Calibration:
    """Reads the batches once. `opaque` ones, which only the user's `forward` understands, are never cut."""
    pieces: list[Any] = []
    sized: list[tuple[int, Any]] = []
    size, shortfall = 0, ""
    for index, batch in enumerate(iterate_batches(batches, "calibration")):
        if len(pieces) >= MAX_PIECES or size >= _MAX_BYTES:
            total = f" of {count:,}" if (count := length_of(batches)) else ""
            samples = "" if opaque else f", with {sum(map(sample_count, pieces)):,} samples,"
            shortfall = (
                "The calibration data was too long to hold. "
                f"Only the first {index:,}{total} batches{samples} were used."
            )
            break
        inputs = batch if opaque else _inputs(batch)
        tensors = list(tensors_in(inputs))
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise ZeroskipError(f"calibration batch {index} holds NaN or infinity. Remove or repair it.")
        if _is_empty(inputs, tensors):
            continue
        size += sum(tensor.nbytes for tensor in tensors)
        # A loader may reuse its buffers.
        inputs = inputs if isinstance(batches, list | tuple | Tensor) else map_tensors(inputs, Tensor.clone)
        sized.append((sum(tensor.numel() for tensor in tensors), inputs))
        pieces += [inputs] if opaque else _cut(inputs)
    if not pieces:
        raise ZeroskipError("the calibration data is empty. Pass some batches, or leave `calibration` out.")
    _, typical = sorted(sized, key=lambda each: each[0])[len(sized) // 2]
    if len(pieces) >= _HELD_OUT or (opaque and len(pieces) > 1):
        held = range(min(_HELD_OUT, len(pieces)) // 2, len(pieces), _HELD_OUT)
        return Calibration(typical, *_parted(pieces, held), shortfall)
    fit, held_out = (pieces, []) if opaque else _split_last(pieces)
    return Calibration(typical, fit, held_out, shortfall)


def split_for_descent(pieces: list[Any], *, opaque: bool) -> tuple[list[Any], list[Any]] | None:
    """Pieces for the steps of a gradient descent, and others to check it on. None if they are too few."""
    while not opaque and len(pieces) < _STEPS and any(sample_count(piece) > 1 for piece in pieces):
        pieces = [half for piece in pieces for half in _halves(piece)]
    if len(pieces) < _STEPS // 2:
        return None
    held = range(_STEPS // 4, max(_STEPS, len(pieces) - _STEPS // 2), _STEPS)
    return _parted(pieces, held)


def joined(pieces: Sequence[Any]) -> list[Any]:
    """Many pieces of plain text as fewer and larger ones, since each costs the host time at every layer."""
    most = min(_MOST_JOINED, len(pieces) // _FEWEST_JOINED)
    if most < 2 or not all(map(_is_text, pieces)):
        return list(pieces)
    alike = defaultdict(list)
    for piece in pieces:
        alike[repr(map_tensors(piece, lambda x: (x.shape[1], x.dtype, x.device)))].append(piece)
    groups = [own[start : start + most] for own in alike.values() for start in range(0, len(own), most)]
    return [tree_map(lambda *x: torch.cat(x) if isinstance(x[0], Tensor) else x[0], *each) for each in groups]


def _is_text(piece: Any) -> bool:
    """Positions of its own may mark several texts in one row, which some kernels take only alone."""
    is_short = all(x.ndim == 2 and x.numel() <= _PIECE_TOKENS for x in tensors_in(piece))
    return is_short and (isinstance(piece, Tensor) or ("input_ids" in piece and "position_ids" not in piece))


def sample_count(batch: Any) -> int:
    """The length that the batch's tensors share. 1 where they share none, or may be one unbatched sample."""
    if isinstance(batch, Mapping) and any(batch.get(name) is not None for name in _TOKEN_MASKS):
        return 1
    tensors = list(tensors_in(_apart_from_shared(batch)[0]))
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    return max(1, lengths.pop()) if len(lengths) == 1 and tensors[0].ndim > 1 else 1


def first_half(batch: Any) -> Any:
    return _halves(batch)[0]


def _halves(batch: Any) -> list[Any]:
    count = sample_count(batch)
    return [batch] if count == 1 else [_samples(batch, 0, count // 2), _samples(batch, count // 2, count)]


def _parted(pieces: list[Any], held: range) -> tuple[list[Any], list[Any]]:
    return [piece for index, piece in enumerate(pieces) if index not in held], [pieces[i] for i in held]


def _inputs(batch: Any) -> Tensor | dict[str, Any]:
    args, kwargs = batch_arguments(batch)
    if kwargs.get("use_cache") is True:  # A cache would hold every block's keys and values.
        kwargs["use_cache"] = False
    return args[0] if args else kwargs


def _is_empty(inputs: Any, tensors: list[Tensor]) -> bool:
    tokens = real_tokens(inputs)
    if tensors and not any(tensor.numel() for tensor in tensors):
        return True
    return (isinstance(inputs, Mapping) and not inputs) or (tokens is not None and not tokens.any())


def _samples(batch: Any, start: int, stop: int) -> Any:
    own, shared = _apart_from_shared(batch)
    piece = map_tensors(own, lambda tensor: tensor[start:stop])
    return piece | shared if shared else piece


def _apart_from_shared(batch: Any) -> tuple[Any, dict[str, Tensor]]:
    """transformers takes one row of positions for all samples."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or positions.shape[:-1] != (1,):
        return batch, {}
    return {key: x for key, x in batch.items() if x is not positions}, {"position_ids": positions}


def _cut(batch: Any) -> list[Any]:
    count = sample_count(batch)
    if count == 1:
        return [batch]
    first = next(tensors_in(batch))
    step = max(1, (_PIECE_VALUES if first.is_floating_point() else _PIECE_TOKENS) // max(1, first[0].numel()))
    return [_samples(batch, start, start + step) for start in range(0, count, step)]


def _split_last(pieces: list[Any]) -> tuple[list[Any], list[Any]]:
    """Holds out the last samples of too few pieces to spare one in eight."""
    *fit, last = pieces
    count = sample_count(last)
    spare = max(1, sum(map(sample_count, pieces)) // _HELD_OUT)
    if count > spare:
        return [*fit, _samples(last, 0, count - spare)], [_samples(last, count - spare, count)]
    return (fit, [last]) if fit else (pieces, [])
