"""Chooses each step's tokens on the device, as transformers would."""

import math

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from zeroskip._llm.job import Job
from zeroskip._runtime.timer import capturing_alone

NO_TOKEN = -1
"""Reported for a row that has no distribution to draw from."""

# Top-k also keeps the tokens that tie with the last, which in 16 bits may be a few dozen.
_MOST_TIES = 256
_RUN = 64


class Sampler:
    """It runs transformers' own processors, and draws the numbers that `torch.multinomial` would."""

    def __init__(self, job: Job) -> None:
        self._ids, self._length, self._shortest = job.ids, job.ids.shape[1], job.shortest
        self._warpers, self._draws, self._end_tokens = job.warpers, job.config.do_sample, job.end_tokens
        self._reads_ids = transformers.RepetitionPenaltyLogitsProcessor in map(type, self._warpers)

    def choose(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Writes `tokens`, which are always in the vocabulary. Returns them as they are to be reported."""
        scores, candidates = logits.float() if self._warpers or self._draws else logits, None
        if self._length < self._shortest:
            for token in self._end_tokens:
                scores[:, token : token + 1] = -math.inf
        for warper in self._warpers:
            if type(warper) is transformers.TopKLogitsWarper:  # Spares the rest a sort of all tokens.
                scores, candidates = scores.topk(
                    min(warper.top_k + _MOST_TIES, scores.shape[1]), sorted=False
                )
            scores = warper(self._ids, scores)
        if self._draws:
            with capturing_alone:  # PyTorch refuses to draw while another thread captures.
                noise = torch.empty(logits.shape, dtype=torch.float32, device=logits.device).exponential_()
            scores = scores.softmax(1) / (noise if candidates is None else noise.gather(1, candidates))
        best = _argmax(scores, candidates, tokens[:, None])
        self._length += 1
        if self._reads_ids:
            self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        return tokens.masked_fill(best.isnan(), NO_TOKEN) if self._draws else tokens


def _argmax(scores: Tensor, candidates: Tensor | None, out: Tensor) -> Tensor:
    """Returns each row's highest score."""
    if candidates is None:  # A GPU would give a whole row to one block.
        scores, candidates = F.max_pool1d(scores, _RUN, ceil_mode=True, return_indices=True)
    best, places = scores.max(1, keepdim=True)
    torch.gather(candidates, 1, places, out=out)
    return best[:, 0]
