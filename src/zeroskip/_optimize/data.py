"""The user's data: read once within a bound, and split into a part that fits and a part that judges."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import (
    Forward,
    batch_arguments,
    iterate_batches,
    map_tensors,
    model_device,
    raise_batch_error,
    real_tokens,
    run_batch,
    tensors_in,
)
from zeroskip._model.labels import without_labels
from zeroskip._optimize.samples import count_of, fingerprints, size_of, take, without_padding
from zeroskip._progress import length_of, track
from zeroskip._runtime.timer import clock

MOST_BYTES = 2**30
_MOST_SAMPLES = 50_000
_ONE_IN = 3
"""Of the samples, one in this many fits."""
_FEWEST_BATCHES = 9
"""Fewer are each cut up, so that both parts draw on all of them."""
# What a CPU fits on: 128 images of 224 x 224, or so many tokens. A GPU takes four times as much.
_FIT_VALUES, _FIT_TOKENS, _FIT_SAMPLES = 128 * 3 * 224 * 224, 2**14, 2048
# Of `minutes`: for reading, and for one pass of the given model over each part. A fit takes about 30 passes.
_READING_SHARE, _JUDGING_SHARE, _FITTING_SHARE = 1 / 5, 1 / 10, 1 / 150


@dataclass
class Data:
    fit: list[Any]
    """As `prune` takes them. Empty if there are too few samples to spare any."""
    judging: list[Any]
    judged: set[bytes]
    """Their fingerprints."""
    notes: list[str]


def read(batches: Any, name: str, opaque: bool, seconds: float = math.inf) -> tuple[list[Any], list[str]]:
    """Checked batches, and a note if they are not all. Of too many, every n-th is kept."""
    kept: list[Any] = []
    length, stride, share, end = length_of(batches), 1, 0.0, time.monotonic() + _READING_SHARE * seconds
    is_held = isinstance(batches, list | tuple | Tensor)
    for index, batch in enumerate(track(iterate_batches(batches, name), f"Reading {name}", length)):
        if share >= 1 or (kept and time.monotonic() > end):
            return kept, [
                f"Only the first {index:,} batches of `{name}` were read. Shuffle it if it is sorted."
            ]
        if index % stride or not _holds_samples(batch, f"batch {index} of `{name}`", opaque):
            continue
        own = max(sum(x.nbytes for x in tensors_in(batch)) / MOST_BYTES, size_of(batch) / _MOST_SAMPLES)
        if not kept and length and not isinstance(batches, Tensor | Mapping):
            stride = math.ceil(length * own) or 1
        kept.append(batch if is_held else map_tensors(batch, Tensor.clone))  # A loader may reuse its buffers.
        share += own
    if not kept:
        raise ZeroskipError(f"`{name}` is empty. Pass some batches of typical inputs.")
    return kept, [f"Of `{name}`, one batch in {stride} was used, to bound the memory."] * (stride > 1)


def _holds_samples(batch: Any, name: str, opaque: bool) -> bool:
    inputs = list(tensors_in(batch if opaque else batch_arguments(batch)))
    # A mask may hold minus infinity.
    if any(x.isnan().any() or x.isposinf().any() or (len(inputs) == 1 and x.isinf().any()) for x in inputs):
        raise ZeroskipError(f"{name} holds NaN or infinity. Remove or repair it.")
    return not inputs or any(x.numel() for x in inputs)


def seconds_of(model: nn.Module, batch: Any, forward: Forward | None) -> float:
    """Of one pass over the batch, after another to warm up."""
    try:
        with torch.no_grad():
            run_batch(model, batch, forward)
            return clock(lambda: run_batch(model, batch, forward), model_device(model)) / 1e6
    except Exception as error:
        raise_batch_error(error)


def split(
    model: nn.Module, batches: Sequence[Any], forward: Forward | None, seconds: float, *, judges: bool
) -> Data:
    """The parts are interleaved, and share no sample. Where a metric does the judging, all may fit."""
    opaque, room = forward is not None, 1 if model_device(model).type == "cpu" else 4
    distinct = list(_distinct(batches, opaque))
    repeats = sum(map(size_of, batches)) - sum(map(size_of, distinct))
    notes = [f"{repeats:,} samples of `data` repeat earlier ones, and were left out."] * bool(repeats)
    # Fitting is several times faster without padding, and transformers' text models take any length.
    trims = not opaque and getattr(model, "main_input_name", None) == "input_ids"

    def inputs(batch: Any) -> Any:
        own = batch if opaque else without_labels(model, batch)
        return without_padding(own) if trims else own

    per_sample = 0.0
    if seconds < math.inf:
        per_sample = seconds_of(model, inputs(batches[0]), forward) / size_of(batches[0])

    def fit_share(batch: Any) -> float:
        return max(_share(batch) / room, size_of(batch) * per_sample / (_FITTING_SHARE * seconds))

    least = _ONE_IN if len(distinct) < _FEWEST_BATCHES else 1
    pieces = [x for batch in distinct for x in _cut(batch, max(least, math.ceil(fit_share(batch))), opaque)]
    most = max(1, round(len(pieces) / _ONE_IN)) if judges else len(pieces)
    count = min(most, max(1, int(len(pieces) / sum(map(fit_share, pieces)))), len(pieces) - judges)
    fitting = set(_spread(len(pieces), count))
    judging = [piece for index, piece in enumerate(pieces) if index not in fitting] if judges else []
    if judging and seconds < math.inf:
        needed = seconds_of(model, judging[0], forward) * len(judging)
        if (count := max(1, int(len(judging) * _JUDGING_SHARE * seconds / needed))) < len(judging):
            judging = [judging[index] for index in _spread(len(judging), count)]
            notes.append("To keep within `minutes`, only a part of `data` was used.")
    judged = {each for batch in judging for each in fingerprints(batch, opaque)}
    return Data([inputs(pieces[index]) for index in sorted(fitting)], judging, judged, notes)


def _distinct(batches: Sequence[Any], opaque: bool) -> Iterator[Any]:
    """A repeated sample could be on both sides, and would count as further evidence."""
    seen: set[bytes] = set()
    for batch in batches:
        prints = fingerprints(batch, opaque)
        new = {each: index for index, each in enumerate(prints) if each not in seen}
        seen.update(new)
        if new:
            yield batch if len(new) == len(prints) else take(batch, sorted(new.values()))


def _share(batch: Any) -> float:
    """Of what a CPU fits on."""
    first, tokens = next(tensors_in(batch), torch.empty(0)), real_tokens(batch)
    if first.is_floating_point():
        return max(first.numel() / _FIT_VALUES, size_of(batch) / _FIT_SAMPLES)
    count = first.numel() if tokens is None else int(tokens.sum())
    return max(count / _FIT_TOKENS, size_of(batch) / _FIT_SAMPLES)


def _cut(batch: Any, parts: int, opaque: bool) -> list[Any]:
    count = count_of(batch, opaque)
    parts = min(parts, count)
    return [batch] if parts == 1 else [take(batch, range(start, count, parts)) for start in range(parts)]


def _spread(length: int, count: int) -> list[int]:
    return [(2 * index + 1) * length // (2 * count) for index in range(count)]
