"""Tells a language model, finds the token that each prediction is for, and scores its perplexity."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroskip._model.batches import inputs_of, map_tensors, real_tokens, tensors_in
from zeroskip._model.differences import chunks, divergences, log_chances
from zeroskip._model.intervals import mean_interval
from zeroskip._model.labels import IGNORED, read_classes
from zeroskip._model.outputs import Pair, Pairing
from zeroskip._model.scores import Score


class Language:
    """What a model's vocabulary is, and which way its predictions look."""

    def __init__(self, model: nn.Module, pairing: Pairing, run: Callable[[Any], Any]):
        config: Any = getattr(model, "config", None)
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        declared = getattr(config, "vocab_size", None)
        self._sizes = {declared} if declared else {table.num_embeddings for table in tables}
        self._pad = getattr(config, "pad_token_id", tables[0].padding_idx if tables else None)
        self._has_decoder = getattr(config, "is_encoder_decoder", False)
        self._pairing, self._run = pairing, run
        self._is_causal: bool | None = None

    def targets(self, pair: Pair, batch: Any) -> Tensor | None:
        """The token that each row should predict. None for any other output, or if only labels could say."""
        width, tokens = pair.wanted.shape[1], self._tokens(pair, batch)
        if pair.kind not in (None, "class scores") or width not in self._sizes:
            return None
        if not (len(pair.grid) == 2 if self._has_decoder else tokens is not None and tokens.max() < width):
            return None
        labels = read_classes(batch, pair.grid, width, len(pair.owners.unique()))
        labels = None if labels is None else labels[pair.places]
        if tokens is None or (self._has_decoder and labels is not None):
            return labels
        if self._is_causal is None and (pair.owners.diff() == 0).any():
            self._is_causal = self._has_decoder or self._looks_only_back(pair, batch, tokens)
        if self._is_causal is False:
            return labels
        own = tokens.cpu().long().flatten()[pair.places]
        targets = _next(own, pair.owners)
        if labels is not None:
            # transformers' labels lie beside their own tokens. Others are shifted already.
            given = labels != IGNORED
            is_beside = (labels == own)[given].sum() > (labels == targets)[given].sum()
            targets = _next(labels, pair.owners) if is_beside else labels
        if real_tokens(batch) is None and isinstance(self._pad, int):
            targets = targets.masked_fill((own == self._pad) | (targets == self._pad), IGNORED)
        return targets

    def _tokens(self, pair: Pair, batch: Any) -> Tensor | None:
        inputs, key = inputs_of(batch), "decoder_input_ids" if self._has_decoder else "input_ids"
        if isinstance(inputs, Mapping) and (key in inputs or self._has_decoder):
            inputs = inputs.get(key)
        tokens = next(tensors_in(inputs), None)
        if tokens is None or tokens.is_floating_point() or tokens.ndim != 2:
            return None
        return tokens if pair.grid in (tokens.shape, (tokens.numel(),)) else None

    def _looks_only_back(self, pair: Pair, batch: Any, tokens: Tensor) -> bool:
        """Changes the last token of the longest sample, and sees whether the logits before it move."""
        assert pair.places is not None
        lengths = pair.owners.bincount()
        ends, longest = lengths.cumsum(0) - 1, int(lengths.argmax())
        last, changed = int(ends[longest]), tokens.flatten().clone()
        changed[pair.places[last]] = changed[pair.places[last]] == 0
        other = map_tensors(batch, lambda x: changed.view(x.shape) if x is tokens else x)
        before = self._logits(batch, pair.name).clone()
        moves = (self._logits(other, pair.name) - before).nan_to_num(0).abs().amax(1).float().cpu()
        # Rounding may differ a little, as when experts get other tokens beside these.
        noise = max(4 * torch.finfo(before.dtype).eps, 1e-5) * moves[last]
        # If the next samples move, they are in truth the next steps.
        watched = moves[:last][pair.owners[:last] == longest][-3:], moves[ends[longest + 1 :][:3]]
        return not any(len(each) and each.median() > noise for each in watched)

    def _logits(self, batch: Any, name: str) -> Tensor:
        output = self._run(batch)
        return next(pair.wanted for pair in self._pairing.pairs(batch, output, output) if pair.name == name)


def _next(tokens: Tensor, owners: Tensor) -> Tensor:
    return F.pad(tokens[1:].masked_fill(owners.diff() != 0, IGNORED), (0, 1), value=IGNORED)


class Perplexities:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    @property
    def samples(self) -> int:
        return sum(map(len, self._sums))

    def add(self, pair: Pair, targets: Tensor) -> None:
        known = targets != IGNORED
        rows = torch.cat([_figures(*chunk) for chunk in chunks(pair, targets.clamp(min=0))])[known]
        samples, owners = pair.owners[known].unique(return_inverse=True)
        self._sums.append(rows.new_zeros(len(samples), rows.shape[1]).index_add_(0, owners, rows))

    def accuracies(self) -> tuple[float, float]:
        """The shares of tokens that the reference and the model get right."""
        totals = torch.cat(self._sums).sum(0)
        return float(totals[-2] / totals[0]), float(totals[-1] / totals[0])

    def score(self) -> Score:
        totals, before, after, divergence, *_ = torch.cat(self._sums).T
        reference, value = (float((x.sum() / totals.sum()).exp()) for x in (before, after))
        logs = [float((after - before).sum() / totals.sum()), *mean_interval(after - before, totals)]
        drop, low, high = (100 * torch.tensor(logs, dtype=torch.float64).expm1()).tolist()
        mean = max(float(divergence.sum() / totals.sum()), 0.0)
        return Score("perplexity", reference, value, drop, (low, high), high, mean, len(totals))


def _figures(wanted: Tensor, got: Tensor, targets: Tensor) -> Tensor:
    *logs, _ = log_chances(wanted.to(got.device).float(), got.float())
    targets = targets.to(got.device)
    surprises = [F.nll_loss(x, targets, reduction="none") for x in logs]
    hits = [x.argmax(1) == targets for x in logs]
    return torch.stack([torch.ones_like(targets), *surprises, divergences(*logs), *hits], 1).cpu().double()
