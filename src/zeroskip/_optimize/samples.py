"""The samples inside a batch: picking them out, and knowing them again."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroskip._model.batches import map_tensors, real_tokens, tensors_in
from zeroskip._pruning.calibration import sample_count

_LABELS = ("labels", "label")
_ABOUT_TOKENS = ("attention_mask", "token_type_ids", "position_ids")
_BY_TOKEN = ("input_ids", "inputs_embeds", *_ABOUT_TOKENS)


def count_of(batch: Any, opaque: bool) -> int:
    """How many parts the batch can be cut into. An `opaque` one, for the user's `forward`, stays whole."""
    labels = _parted(batch)[1]
    return (
        1
        if opaque or not all(each is None or isinstance(each, Tensor) for each in labels)
        else sample_count(batch)
    )


def size_of(batch: Any) -> int:
    """How many samples it holds, whether or not they can be parted."""
    first = next(tensors_in(batch), None)
    return len(first) if first is not None and first.ndim > 1 else 1


def take(batch: Any, indices: Sequence[int]) -> Any:
    return map_tensors(batch, lambda tensor: tensor[list(indices)])


def fingerprints(batch: Any, opaque: bool) -> list[bytes]:
    """One for each of the `count_of` parts. Neither labels nor padding change it."""
    inputs, count = batch if opaque else _parted(batch)[0], count_of(batch, opaque)
    tokens = real_tokens(inputs)
    if isinstance(inputs, Mapping):
        inputs = {key: value for key, value in inputs.items() if key not in _ABOUT_TOKENS}
    tensors = [tensor.detach().cpu() for tensor in tensors_in(inputs)]
    if count == 1:
        return [_digest(tensors, repr(map_tensors(inputs, lambda _: None)) if opaque else "")]
    if tokens is None:
        return [_digest([each[index] for each in tensors]) for index in range(count)]
    return [
        _digest([each[index][real] if each.shape[:2] == tokens.shape else each[index] for each in tensors])
        for index, real in enumerate(tokens.cpu())
    ]


def without_padding(inputs: Any) -> Any:
    """Without the positions at the end that no sample uses."""
    tokens = real_tokens(inputs)
    if tokens is None or not tokens.any():
        return inputs
    used = int(tokens.any(0).nonzero().max()) + 1
    return {
        key: value[:, :used] if key in _BY_TOKEN and isinstance(value, Tensor) else value
        for key, value in inputs.items()
    }


def _parted(batch: Any) -> tuple[Any, list[Any]]:
    """Its input, and what may be its labels."""
    if isinstance(batch, Mapping):
        return {key: batch[key] for key in batch if key not in _LABELS}, [batch.get(key) for key in _LABELS]
    return (batch[0], list(batch[1:2])) if isinstance(batch, tuple | list) and batch else (batch, [])


def _digest(tensors: Sequence[Tensor], text: str = "") -> bytes:
    digest = hashlib.sha256(text.encode(errors="replace"))
    for tensor in tensors:
        digest.update(
            tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64).numpy().tobytes()
        )
    return digest.digest()[:12]
