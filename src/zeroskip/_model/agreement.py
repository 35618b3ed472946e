"""Tells whether two runs of a model gave the same results."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zeroskip._model.batches import tensors_in

# A prompt's logits can take gigabytes in float32.
_AT_ONCE = 2**24


@contextmanager
def repeatable(seed: int | None = None) -> Iterator[None]:
    """Random numbers drawn inside do not advance the caller's generators."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        if seed is not None:
            for generator in (torch.default_generator, *(torch.cuda.default_generators[x] for x in devices)):
                generator.manual_seed(seed)
        yield


def relative_error(result: Any, expected: Any) -> float:
    """The largest over the floating-point tensors. Infinite if the results are of another make."""
    ours, theirs = list(tensors_in(result)), list(tensors_in(expected))
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return math.inf
    errors = [_error(*pair) for pair in zip(ours, theirs, strict=True) if pair[1].is_floating_point()]
    return max(errors, default=0.0)


def _error(result: Tensor, expected: Tensor) -> float:
    if result.device == expected.device and result.equal(expected):
        return 0.0
    norms = torch.stack(list(map(_norms, *(each.flatten().split(_AT_ONCE) for each in (result, expected)))))
    difference, size = norms.norm(dim=0)
    error = float(difference / size.clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


def _norms(result: Tensor, expected: Tensor) -> Tensor:
    # Where the model overflows by itself there is nothing to compare with.
    known = (expected := expected.to(result.device)).isfinite()
    result, expected = (torch.where(known, tensor, 0).float() for tensor in (result, expected))
    return torch.stack([(result - expected).norm(), expected.norm()])
