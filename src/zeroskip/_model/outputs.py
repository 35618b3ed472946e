"""Pairs up all that two models return for a batch: by name, as rows of predictions, without padding."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import inputs_of, real_tokens, tensors_in
from zeroskip._model.detections import are_detections, match
from zeroskip._model.labels import IGNORED, labels_of

Kind = Literal["class scores", "labels", "detections", "values"]

_VALUES = re.compile(r"box|hidden|emb|feat|pool|attention|latent|reg|coord|point|depth|loss|value|forecast")
_STATE = re.compile(r"past_key_values|cache(_params)?")
"""What a model keeps for its next call, padding included. It is no answer."""
_REMEDY = "Compare two forms of the same model, or pass forward=lambda model, batch: ... with a fixed shape."


class Pair(NamedTuple):
    name: str
    kind: Kind | None
    """None where only the numbers can tell."""
    wanted: Tensor
    """[predictions, width], from the reference."""
    got: Tensor
    owners: Tensor
    """The sample of the batch that each prediction belongs to."""
    is_scalar: bool = False
    """Whether it is one figure for the whole batch, repeated for each sample."""
    grid: tuple[int, ...] = ()
    """How the model lays out its predictions, padding included."""
    places: Tensor | None = None
    """Where each prediction lies in the flattened grid."""


class Pairing:
    """Reads what an output is from its name, its dtype, the batch's labels and what the model declares."""

    def __init__(self, model: nn.Module):
        config, modules = getattr(model, "config", None), list(model.modules())
        counts = [getattr(config, "vocab_size", None), *(getattr(x, "num_classes", None) for x in modules)]
        self._classes = {count for count in counts if isinstance(count, int)}
        self._widths = [module.out_features for module in modules if isinstance(module, nn.Linear)]
        self._has_decoder = getattr(config, "is_encoder_decoder", False)
        problem = getattr(config, "problem_type", None)
        self._has_no_top = problem in ("regression", "multi_label_classification")
        self._sequence_first = [
            x for x in modules if isinstance(x, nn.MultiheadAttention | nn.RNNBase) and not x.batch_first
        ]
        self._sequences: set[tuple[int, ...]] = set()
        self._is_tokens_first = False

    def is_head(self, width: int) -> bool:
        """Whether an output so wide may come straight from a classifier's last layer."""
        return width in self._classes or width in self._widths[-1:]

    def may_classify(self, pair: Pair) -> bool:
        """Whether class labels could be meant for this output. A single score may tell two classes apart."""
        if pair.places is None or pair.kind == "labels" or (pair.is_scalar and len(pair.owners) > 1):
            return False
        return not self._names_values(pair.name)

    def _names_values(self, name: str) -> bool:
        name = name.lower()
        return self._has_no_top or bool(_VALUES.search(name) and "logit" not in name.rpartition(".")[2])

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the model's run. Only what its layers get tells whether a batch is [tokens, samples]."""

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._sequences.update(x.shape[:2] for x in list(tensors_in((args, kwargs)))[:1] if x.ndim == 3)

        with ExitStack() as hooks:
            for module in self._sequence_first:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    def pairs(self, batch: Any, reference: Any, output: Any) -> list[Pair]:
        wanted, got = dict(named_outputs(reference)), dict(named_outputs(output))
        if not wanted:
            raise ZeroskipError(
                f"the model returned a {type(reference).__name__} that holds no tensor. Pass "
                "forward=lambda model, batch: ... that returns its logits or features."
            )
        if wanted.keys() != got.keys():
            raise ZeroskipError(f"the outputs are {list(wanted)} and {list(got)}. {_REMEDY}")
        # A loss follows from the other outputs, and where it is near zero any change looks large.
        if len(wanted) > 1 and "loss" in got and got["loss"].isfinite().all():
            del wanted["loss"]
        tensors = [value for value in wanted.values() if isinstance(value, Tensor)]
        sizes = next((tensor.shape[:2] for tensor in tensors_in(batch) if tensor.ndim), torch.Size())
        if self._sequences and len(set(sizes)) == 2:  # A square batch does not tell.
            self._is_tokens_first = sizes in self._sequences
        self._sequences.clear()
        is_turned = self._is_tokens_first and len(sizes) == 2
        count = max(1, sizes[1]) if is_turned else _sample_count(batch, tensors)
        return [pair for name in wanted for pair in self._paired(name, wanted[name], got[name], batch, count)]

    def _paired(self, name: str, wanted: Any, got: Any, batch: Any, count: int) -> Iterator[Pair]:
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else len(each) for each in (wanted, got)]
        if shapes[0] != shapes[1]:
            raise ZeroskipError(f"{name} has shapes {shapes[0]} and {shapes[1]}. {_REMEDY}")
        if not isinstance(wanted, Tensor):
            for key, rows, others, owners in match(wanted, got):
                yield Pair(
                    f"{name}.{key}", "detections" if key == "boxes" else "values", rows, others, owners
                )
        elif wanted.numel():
            rows, owners, grid, places = self._rows(name, wanted, batch, count)
            others, *_ = self._rows(name, got, batch, count)
            kind = self._kind(name, rows, batch)
            yield Pair(name, kind, rows, others, owners, wanted.ndim == 0, grid, places)

    def _rows(
        self, name: str, values: Tensor, batch: Any, count: int
    ) -> tuple[Tensor, Tensor, tuple[int, ...], Tensor]:
        tokens = real_tokens(batch)
        if self._has_decoder and not name.startswith("encoder"):
            tokens = _decoder_tokens(batch)
        if self._is_tokens_first and values.ndim == 2 and len(values) > count and len(values) % count == 0:
            values = values.unflatten(0, (-1, count))
        is_turned = values.ndim > 2 and count == values.shape[1]
        is_turned &= self._is_tokens_first or values.shape[:1] != (count,)
        if is_turned:
            values = values.transpose(0, 1)  # Tokens come first, or the layers of an RNN's state.
        elif values.ndim == 0:
            values = values.expand(count, 1)
        elif values.ndim == 1 and len(values) % count == 0:
            values = values.unsqueeze(1)
        if tokens is not None and values.ndim == 4 and values.shape[::2] == tokens.shape:
            values = values.transpose(1, 2).flatten(2)  # Attention maps.
        if tokens is not None and values.ndim == 2 and values.shape == tokens.shape:
            if name.endswith(("start_logits", "end_logits")):
                values = values.masked_fill(~tokens.to(values.device), -torch.inf)
            elif values.shape[1] not in self._widths or not values.is_floating_point():
                values = values.unsqueeze(2)
        is_sequence = values.ndim <= 3
        if not values.is_floating_point():
            values = values.unsqueeze(-1)
        elif not is_sequence or (not is_turned and _has_classes_first(values, batch)):
            values = values.movedim(1, -1)
        values = torch.atleast_2d(values)
        rows, grid = values.flatten(0, -2), tuple(values.shape[:-1])
        places = torch.arange(len(rows))
        owners = places * count // len(rows)
        if is_turned and len(grid) == 2:
            grid = grid[::-1]
            places = places.view(grid).T.flatten()
        if tokens is None or len(rows) != tokens.numel() or not is_sequence:
            return rows, owners, grid, places
        real = tokens.cpu().flatten()
        return rows[real.to(rows.device)], owners[real], grid, places[real]

    def _kind(self, name: str, rows: Tensor, batch: Any) -> Kind | None:
        if not rows.is_floating_point():
            return "labels"
        last, width = name.rpartition(".")[2].lower(), rows.shape[1]
        if width == 1 or self._names_values(name):
            return "values"
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
        # Labels say nothing of which among several outputs they are for.
        if name == "output" and isinstance(labels, Tensor):
            is_alike = labels.is_floating_point() and labels.numel() == rows.numel()
            if is_alike and not labels.count_nonzero() == (labels == 1).sum() == len(rows):  # Not one-hot.
                return "values"
            # An embedding is trained with class labels too, but is wider than they reach.
            is_whole = not labels.is_floating_point() and labels.numel() == len(rows) > 0
            if is_whole and width / 2 <= labels.long().max() + 1 <= width:
                return "class scores"
        # A regression's head is sized by `num_classes` too, and boxes and amounts are never negative.
        is_declared = width in self._classes and bool((rows < 0).any())
        return "class scores" if "logit" in last or is_declared else None


def named_outputs(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor, and each list of detections, with the way to it."""
    are_numbers = isinstance(value, list) and value and all(isinstance(x, float | int) for x in value)
    if are_numbers or isinstance(value, Tensor | np.ndarray | np.number | float | int):
        tensor = torch.as_tensor(value).detach()
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        yield name or "output", torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor
    elif are_detections(value):
        yield name or "output", value
    elif isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        for index, item in enumerate(value):
            yield from named_outputs(item, f"{name or 'output'}[{index}]")
    else:
        for key, item in _members(value).items():
            if not _STATE.fullmatch(str(key)):
                yield from named_outputs(item, f"{name}.{key}" if name else str(key))


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {}).items()
    return {key: item for key, item in attributes if not key.startswith("_") and list(tensors_in(item))}


def _sample_count(batch: Any, outputs: list[Tensor]) -> int:
    """The first axis of the input, if an output has it too. Otherwise the least that the two allow."""
    given = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)
    lengths = [len(tensor) for tensor in outputs if tensor.ndim]
    if given is None or not lengths:
        return max(1, given or min(lengths, default=1))
    if given and any(length % given == 0 for length in lengths):
        return given
    return max(1, min(given, lengths[0])) if outputs[0].ndim > 1 else 1


def _has_classes_first(values: Tensor, batch: Any) -> bool:
    """Only the labels tell [samples, classes, steps], as `cross_entropy` takes it, from tokens."""
    shapes = [labels.shape for labels in labels_of(batch) if not labels.is_floating_point()]
    return values.ndim == 3 and values.shape[::2] in shapes and values.shape[:2] not in shapes


def _decoder_tokens(batch: Any) -> Tensor | None:
    inputs = inputs_of(batch)
    if not isinstance(inputs, Mapping):
        return None
    mask, labels = (
        inputs.get("decoder_attention_mask"),
        next((x for x in labels_of(batch) if x.ndim == 2), None),
    )
    return mask != 0 if mask is not None else labels != IGNORED if labels is not None else None
