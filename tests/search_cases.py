"""A small trained classifier, and a clock under which zeros and eight bits pay."""

import copy
from functools import cache

import torch
from model_cases import dictate_times
from pruning_models import mlp
from torch import nn

import zeroskip as zs
from zeroskip._graph import acceleration, estimates
from zeroskip._graph.record import record_of
from zeroskip._model.layers import find_layers
from zeroskip._optimize import contest

CENTRES = torch.randn(36, 16, generator=torch.Generator().manual_seed(0))


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    picks = torch.randint(len(CENTRES), (count,), generator=generator)
    return CENTRES[picks] + 0.7 * torch.randn(count, 16, generator=generator), picks % 6


def labelled(count, seed=1, size=200):
    return list(zip(*(each.split(size) for each in samples(count, seed)), strict=True))


@cache
def _trained():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = mlp(16, 64, 64, 64, 6)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, labels in labelled(30_000, seed=0):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def classifier():
    return copy.deepcopy(_trained())


@torch.no_grad()
def accuracy(model):
    x, labels = samples(20_000, seed=99)
    return 100 * float((model(x).argmax(1) == labels).float().mean())


def dictate_gains(monkeypatch, eight_bits=0.5, zeros=True):
    """A layer's time is its count of weights, less its zeros, and scaled by `eight_bits` if it is rounded."""

    def time_of(size, sparsity, precision):
        return size * (1 - sparsity * zeros) * (eight_bits if precision else 1)

    def of_kernel(operation, x, weight, epilogue):
        rounding = getattr(weight, "quantization", None)
        return time_of(
            weight.shape.numel(),
            weight.sparsity * (weight.is_sparse and operation.kernel != "dense"),
            rounding,
        )

    def of_model(model):
        sizes = {layer.name: layer.parameter.numel() for layer in find_layers(model)}
        if record_of(model) is None:
            return 1.25 * sum(sizes.values())
        return sum(
            time_of(sizes[x.name], x.sparsity * x.packed, x.precision) for x in zs.explain(model).layers
        )

    dictate_times(monkeypatch, of_kernel)
    monkeypatch.setattr(contest, "race", lambda calls, *_: [of_model(call.args[0]) for call in calls])
    for module in (acceleration, estimates):
        monkeypatch.setattr(module, "observe_graphs", lambda *_: [])
