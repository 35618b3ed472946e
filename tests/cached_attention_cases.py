"""Random passes through a key-value cache, checked against float64."""

import random

import torch

from zeroskip._ops.cached_attention import Heads, KeyValueCache, Segment


def random_heads(seed):
    pick = random.Random(seed).choice
    keys, size = pick([1, 2, 3]), pick([8, 10, 16, 64, 80, 96, 128, 256])
    window, softcap = pick([None, None, 1, 5, 70]), pick([None, None, 2.0])
    return Heads(keys * pick([1, 3, 4, 7, 20]), keys, size, size**-0.5, window, softcap)


def laid_out(x, layout):
    """[1, tokens, features] with the same values."""
    if layout == "feature_major":
        return x.mT.contiguous().mT
    return torch.cat([x[..., :1], x], -1)[..., 1:] if layout == "unaligned" else x


def operands(heads, tokens, rotated, dtype, device, layout="token_major", angle_dtype=None):
    """q, k and v as views of one projection's output, then any cos and sin."""
    counts = [heads.queries, heads.keys, heads.keys]
    stacked = laid_out(torch.randn(1, tokens, sum(counts) * heads.size).to(device, dtype), layout)
    given = stacked.unflatten(2, (-1, heads.size)).transpose(1, 2).split(counts, 1)
    angles = 6 * torch.rand(1, tokens, rotated)
    waves = [laid_out(each.to(device, angle_dtype or dtype), layout) for each in (angles.cos(), angles.sin())]
    return [*given, *(waves if rotated else [])]


class Reference:
    """Each sequence's keys and values as a list, and the softmax written out."""

    def __init__(self, heads, dtype):
        self.heads, self.dtype, self.entries = heads, dtype, {}

    def attend(self, runs, q, k, v, cos=None, sin=None):
        """`runs` gives the segment that starts at each token."""
        heads, (q, k, v) = self.heads, (each[0].to(self.dtype) for each in (q, k, v))
        if cos is not None:
            q, k = (self._rotated(each, cos.to(self.dtype), sin.to(self.dtype)) for each in (q, k))
        out = q.new_zeros(1, q.shape[1], heads.queries, heads.size)
        for token, (sequence, start, count) in runs.items():
            own = slice(token, token + count)
            new = torch.stack([k[:, own], v[:, own]])
            self.entries[sequence] = torch.cat([self.entries.get(sequence, new)[:, :, :start], new], 2)
            keys, values = self.entries[sequence].repeat_interleave(heads.queries // heads.keys, 1)
            scores = q[:, own] @ keys.mT * heads.scale
            if heads.softcap:
                scores = heads.softcap * (scores / heads.softcap).tanh()
            position = torch.arange(start + count, device=q.device)
            back = position[start:, None] - position
            hidden = (back < 0) | (back >= (heads.window or start + count))
            out[0, own] = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).transpose(0, 1)
        return out

    @staticmethod
    def _rotated(x, cos, sin):
        count = cos.shape[-1]
        low, high = x[..., :count].chunk(2, -1)
        return torch.cat([x[..., :count] * cos + torch.cat([-high, low], -1) * sin, x[..., count:]], -1)


class Checker:
    """The error may be a few times that of the reference in the cache's own dtype."""

    def __init__(self, heads, dtype):
        self.exact, self.rounded = Reference(heads, torch.float64), Reference(heads, dtype)

    def check(self, out, runs, given):
        exact, rounded = self.exact.attend(runs, *given), self.rounded.attend(runs, *given)
        assert (out.shape, out.dtype, out.is_contiguous()) == (rounded.shape, rounded.dtype, True)
        rounding = max(torch.finfo(out.dtype).eps, 1e-14) * exact.abs().max()
        allowed = 3 * (rounded - exact).abs().max() + 2 * rounding
        assert (out - exact).abs().max() <= allowed
        assert not out[:, idle_tokens(runs, out.shape[1])].any()


def idle_tokens(runs, tokens):
    live = {token + each for token, segment in runs.items() for each in range(segment.count)}
    return [token for token in range(tokens) if token not in live]


def poisoned(given, runs):
    for each in given[:3]:
        each[:, :, idle_tokens(runs, each.shape[2])] = torch.nan
    return given


def reserve_poisoned(cache, lengths):
    cache.reserve(lengths)
    cache._storage.memory.fill_(torch.nan)


def prompt_passes(prompts, tokens):
    """The runs of each pass of at most so many tokens."""
    runs, token = {}, 0
    for sequence, length in enumerate(prompts):
        start = 0
        while start < length:
            count = min(length - start, tokens - token)
            runs[token] = Segment(sequence, start, count)
            start, token = start + count, token + count
            if token == tokens:
                yield runs
                runs, token = {}, 0
    yield runs


def step_runs(positions, lengths):
    pairs = enumerate(zip(positions, lengths, strict=False))
    return {token: Segment(token, at, 1) for token, (at, length) in pairs if 0 <= at < length}


def check_generation(heads, dtype, device, seed, longest=150):
    """Some prompts, then steps until a sequence has run out of room. The layer lies between two others."""
    rng = random.Random(seed)
    prompts = [rng.randint(longest // 2, longest), *rng.choices([0, 1, 2, 17, 64], k=rng.randint(0, 2))]
    rng.shuffle(prompts)
    lengths = [each + rng.choice([1, 2, 9]) for each in prompts]
    rotated = rng.choice([0, heads.size, heads.size, heads.size // 4 * 2])
    layout = rng.choice(["token_major", "token_major", "feature_major", "unaligned"])
    kinds = rotated, dtype, device, layout, rng.choice([None, torch.float32, torch.float16])
    other = Heads(1, 1, 8, 1.0)
    cache, checker = KeyValueCache([other, heads, other], dtype, device), Checker(heads, dtype)
    reserve_poisoned(cache, lengths)
    tokens = rng.choice([longest // 2, longest + 7])
    for runs in prompt_passes(prompts, tokens):
        cache.schedule(list(runs.values()))
        given = poisoned(operands(heads, tokens, *kinds), runs)
        checker.check(cache.attend_prompt(1, *given), runs, given)
    spare = rng.choice([[], [0], [-1, 5]])
    for step in range(2):
        positions = [each + step for each in prompts] + spare
        runs = step_runs(positions, lengths)
        given = poisoned(operands(heads, len(positions), *kinds), runs)
        checker.check(cache.attend_step(1, torch.tensor([positions], device=device), *given), runs, given)
    for layer in (0, 2):
        assert all(cache._storage.part(layer, each).isnan().all() for each in range(len(lengths)))
