from unittest.mock import Mock

import pytest
import torch

import zeroskip as zs
from zeroskip._kernels import problem
from zeroskip._kernels.dense import LibraryConvolution
from zeroskip._kernels.problem import Convolution
from zeroskip._kernels.two_four import choice as two_four
from zeroskip._ops import Operation, refusals, tune, tuning
from zeroskip._ops.operation import describe
from zeroskip._runtime.gpu import Gpu

OPERATION = Operation(Convolution(), kernel="dense")


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Each timing reports less than the one before, so the last configuration wins."""
    taken = []

    def microseconds(calls, device, repeats):
        calls[0]()
        taken.append(100.0 - len(taken))
        return taken[-1]

    monkeypatch.setenv("ZEROSKIP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_measurements", {})
    monkeypatch.setattr(tuning, "microseconds", microseconds)
    return taken


def chosen(x, weight):
    return tuning.choose(describe(OPERATION, x, weight), weight, "dense")[1]


def test_the_fastest_configuration_is_used_and_survives_the_process(timings):
    x, weight = torch.randn(2, 4, 6, 6), zs.pack(torch.randn(8, 4, 3, 3))
    assert chosen(x, weight) == LibraryConvolution("standard")
    assert tune(OPERATION, x, weight) == 99
    tuning._measurements.clear()
    assert chosen(x, weight) == LibraryConvolution("channels_last")
    assert tune(OPERATION, x, weight) == 99
    assert len(timings) == 2


def test_another_size_is_not_timed_until_asked(timings):
    weight = zs.pack(torch.randn(8, 4, 3, 3))
    tune(OPERATION, torch.randn(2, 4, 6, 6), weight)
    assert chosen(torch.randn(3, 4, 6, 6), weight) == LibraryConvolution("standard")
    assert len(timings) == 2


def test_every_kernel_says_why_it_cannot_serve():
    reasons = refusals(Operation(), torch.randn(2, 32), zs.pack(torch.randn(32, 32), "vector:16"))
    assert reasons["dense"] is None
    assert "NVIDIA GPU" in reasons["vector"]


@pytest.mark.gpu
def test_timing_does_not_pile_up_the_memory_of_its_graphs():
    device, before = torch.device("cuda", 0), torch.cuda.memory_reserved()
    for _ in range(12):
        tuning.microseconds([lambda: torch.zeros(2**29, dtype=torch.uint8, device=device)], device, repeats=1)
    assert torch.cuda.memory_reserved() - before < 3 * 2**30


def test_alike_layers_share_the_work_of_choosing_for_a_new_size(monkeypatch):
    monkeypatch.setattr(problem, "gpu_of", lambda _: Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20))
    estimate, read = Mock(wraps=two_four.microseconds), Mock(return_value=None)
    monkeypatch.setattr(two_four, "microseconds", estimate)
    monkeypatch.setattr(tuning.disk_cache, "read", read)
    x = torch.empty(333, 256).half()

    def choose(pattern):
        dense = torch.randn(128, 256).half()
        weight = zs.pack(dense * zs.mask(dense, pattern), pattern)
        return tuning.choose(describe(Operation(), x, weight), weight, "two_four")[1]

    first, calls = choose("2:4"), (estimate.call_count, read.call_count)
    assert min(calls) > 0
    assert (choose("2:4"), (estimate.call_count, read.call_count)) == (first, calls)
    assert choose("128:2:8") != first
