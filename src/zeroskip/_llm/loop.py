"""The decode loop. Tokens are chosen on the device, and the host reads each while the next step runs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._llm.decoder import Decoder
from zeroskip._llm.job import Job
from zeroskip._llm.sampling import NO_TOKEN, Sampler

# A reply often ends long before its limit. So the cache first has room for 2,048 steps, or in a large batch
# for fewer, and then for as many as there have been.
_FIRST_STEPS, _FIRST_TOKENS = 2048, 2**15


def decode(model: Any, decoder: Decoder, job: Job, streamer: Any, most_positions: int | None) -> Tensor:
    """The prompts with their replies, as transformers returns them."""
    ends, replies = set(job.end_tokens), [list[int]() for _ in job.rows]
    has_ended, pad = [False] * len(replies), job.pad_token if ends else 0
    wanted = job.config.max_length - job.ids.shape[1]
    possible = wanted if most_positions is None else min(wanted, most_positions + 1 - max(job.lengths))
    # With no end token, a reply that cannot fit is sure to fail.
    for tokens in _tokens(model, decoder, job, possible if ends or possible == wanted else 0, streamer):
        tokens = [pad if ended else token for token, ended in zip(tokens, has_ended, strict=True)]
        if NO_TOKEN in tokens:
            raise ZeroskipError(
                "the model's logits are not finite, so no token can be drawn. In float16, try bfloat16."
            )
        for row, token in enumerate(tokens):
            replies[row].append(token)
            has_ended[row] |= token in ends
        if streamer is not None:
            streamer.put(torch.tensor(tokens, device="cpu"))
        if all(has_ended):
            break
    if possible < wanted and not all(has_ended):
        raise ZeroskipError(
            f"the text would grow too long: the model has {most_positions:,} positions, and the prompt takes "
            f"{max(job.lengths):,}. Pass max_new_tokens={possible} or less, or shorten the prompt."
        )
    if streamer is not None:
        streamer.end()
    return torch.cat([job.ids, torch.tensor(replies, device=job.ids.device)], 1)


def _tokens(model: Any, decoder: Decoder, job: Job, steps: int, streamer: Any) -> Iterator[list[int]]:
    """Of each step. A row goes on after its end token."""
    texts = [row[-length:] for row, length in zip(job.rows, job.lengths, strict=True)]
    sampler, done = Sampler(job), 0
    first = min(_FIRST_STEPS, _FIRST_TOKENS // len(texts)) if job.end_tokens else steps
    while done < steps:
        count = min(steps - done, max(first, done))
        tokens, step = decoder.start(model, texts, count)
        if streamer is not None and not done:
            streamer.put(torch.tensor(job.rows, dtype=job.ids.dtype, device="cpu"))
        for chosen in _run(step, sampler, tokens, count):
            for text, token in zip(texts, chosen, strict=True):
                text.append(token)
            yield chosen
        done += count


def _run(step: Callable[[], Tensor], sampler: Sampler, tokens: Tensor, count: int) -> Iterator[list[int]]:
    if not tokens.is_cuda:
        for _ in range(count):
            yield sampler.choose(step(), tokens).tolist()
        return
    # A copy on the steps' own stream would hold the next step up.
    own, copying = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    on_host, logits = torch.empty_like(tokens, device="cpu", pin_memory=True), step()
    for left in reversed(range(count)):
        chosen = sampler.choose(logits, tokens)
        copying.wait_stream(own)
        if left:
            logits = step()
        with torch.cuda.stream(copying):
            on_host.copy_(chosen)
        yield on_host.tolist()
