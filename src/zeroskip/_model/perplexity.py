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
from zeroskip._model.outputs import Pair
from zeroskip._model.scores import Score


class Language:
    """What a model's vocabulary is, and which way its predictions look."""

    def __init__(self, model: nn.Module, rerun: Callable[[Any], list[Pair]]):
        config: Any = getattr(model, "config", None)
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        declared = getattr(config, "vocab_size", None)
        self._sizes = {declared} if declared else {table.num_embeddings for table in tables}
        self._pad = getattr(config, "pad_token_id", tables[0].padding_idx if tables else None)
        self._has_decoder = getattr(config, "is_encoder_decoder", False)
        self._rerun = rerun
        self._is_causal: bool | None = None

    def predicts_tokens(self, pair: Pair, batch: Any) -> bool:
        width = pair.wanted.shape[1]
        if pair.kind not in (None, "class scores") or width not in self._sizes:
            return False
        if self._has_decoder:
            return len(pair.grid) == 2
        tokens = self._tokens(pair, batch)
        return tokens is not None and int(tokens.max()) < width

    def targets(self, pair: Pair, batch: Any) -> Tensor | None:
        """The token that each row should predict. None if only labels could say, and there are none."""
        labels = read_classes(batch, pair.grid, pair.wanted.shape[1], len(pair.owners.unique()))
        labels = None if labels is None else labels[pair.places]
        tokens = self._tokens(pair, batch)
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
        """Changes the later half of each sample's tokens, and sees whether the earlier logits move."""
        assert pair.places is not None
        lengths = pair.owners.bincount()
        steps = torch.arange(len(pair.owners)) - (lengths.cumsum(0) - lengths)[pair.owners]
        is_late = steps >= lengths[pair.owners] // 2
        changed, places = tokens.flatten().clone(), pair.places[is_late].to(tokens.device)
        changed[places] = torch.where(changed[places] == tokens.max(), tokens.min(), tokens.max())
        before = pair.wanted.clone()
        pairs = self._rerun(map_tensors(batch, lambda x: changed.view(x.shape) if x is tokens else x))
        after = next(each.wanted for each in pairs if each.name == pair.name)
        moves = (after - before).nan_to_num(0).abs().amax(1).float().cpu()
        # Rounding may differ a little, as when experts get other tokens beside these.
        noise = max(4 * torch.finfo(before.dtype).eps, 1e-4)
        return bool(moves[~is_late].median() <= noise * moves[is_late].median())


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
        rows = torch.cat([_surprises(*chunk) for chunk in chunks(pair, targets.clamp(min=0))])[known]
        samples, owners = pair.owners[known].unique(return_inverse=True)
        self._sums.append(rows.new_zeros(len(samples), rows.shape[1]).index_add_(0, owners, rows))

    def score(self) -> Score:
        totals, before, after, divergence = torch.cat(self._sums).T
        reference, value = (float((x.sum() / totals.sum()).exp()) for x in (before, after))
        logs = [float((after - before).sum() / totals.sum()), *mean_interval(after - before, totals)]
        drop, low, high = (100 * torch.tensor(logs, dtype=torch.float64).expm1()).tolist()
        mean = max(float(divergence.sum() / totals.sum()), 0.0)
        return Score("perplexity", reference, value, drop, (low, high), high, mean, len(totals))


def _surprises(wanted: Tensor, got: Tensor, targets: Tensor) -> Tensor:
    *logs, _ = log_chances(wanted.to(got.device).float(), got.float())
    before, after = (-x.gather(1, targets.to(got.device)[:, None])[:, 0] for x in logs)
    return torch.stack([torch.ones_like(before), before, after, divergences(*logs)], 1).cpu().double()
