import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import zeroskip as zs
from zeroskip._formats import store
from zeroskip._kernels import problem
from zeroskip._kernels.dense import LibraryConvolution
from zeroskip._kernels.mma import choice as two_four
from zeroskip._kernels.problem import Convolution
from zeroskip._ops import Operation, refusals, tune, tuning
from zeroskip._ops.operation import describe
from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.timer import Timing

OPERATION = Operation(Convolution(), kernel="dense")


class Timer(list):
    """Each timing reports less than the one before, so the last configuration wins."""

    disturbed = ()

    def __call__(self, calls, device, repeats):
        calls[0]()
        self.append(100.0 - len(self))
        return Timing(self[-1], self[-1] in self.disturbed)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    monkeypatch.setenv("ZEROSKIP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_measurements", {})
    monkeypatch.setattr(tuning, "_unmeasured", set())
    monkeypatch.setattr(tuning, "timed", Timer())
    return tuning.timed


def chosen(x, weight):
    return tuning.choose(describe(OPERATION, x, weight), weight, "dense")[1]


def test_the_fastest_configuration_is_used_and_survives_the_process(timings):
    x, weight = torch.randn(2, 4, 6, 6), store(torch.randn(8, 4, 3, 3))
    assert chosen(x, weight) == LibraryConvolution("standard")
    assert tune(OPERATION, x, weight) == 99
    tuning._measurements.clear()
    assert chosen(x, weight) == LibraryConvolution("channels_last")
    assert tune(OPERATION, x, weight) == 99
    assert len(timings) == 2


@pytest.mark.parametrize("disturbed", [100, 99], ids=["a loser", "the winner"])
@pytest.mark.parametrize("later", ["a new plan", "a minute"])
def test_a_disturbed_timing_serves_for_the_moment_only(timings, tmp_path, monkeypatch, disturbed, later):
    x, weight = torch.randn(2, 4, 6, 6), store(torch.randn(8, 4, 3, 3))
    clock, timings.disturbed = SimpleNamespace(monotonic=lambda: 0.0), [disturbed]
    monkeypatch.setattr(tuning, "time", clock)
    assert tune(OPERATION, x, weight) == tune(OPERATION, x, store(torch.randn(8, 4, 3, 3))) == 99
    assert not (tmp_path / "tuning").exists()
    if later == "a new plan":
        tuning.expire_disturbed()
    else:
        clock.monotonic = lambda: 60.0
    assert chosen(x, weight) == LibraryConvolution("channels_last")
    assert tune(OPERATION, x, weight) == 97
    tuning.expire_disturbed()
    assert tune(OPERATION, x, weight) == 97
    tuning._measurements.clear()
    assert tune(OPERATION, x, weight) == 97


@pytest.mark.parametrize("name", ["cpu_model", "instruction_set", "_kernel_version"])
def test_another_cpu_or_kernel_is_timed_anew(timings, monkeypatch, name):
    x, weight = torch.randn(2, 4, 6, 6), store(torch.randn(8, 4, 3, 3))
    assert tune(OPERATION, x, weight) == 99
    monkeypatch.setattr(tuning, name, lambda: SimpleNamespace(name="other"))
    assert tune(OPERATION, x, weight) == 97


@pytest.mark.parametrize("package", ["_kernels", "_runtime"])
def test_the_key_covers_every_header(tmp_path, monkeypatch, package):
    folder = shutil.copytree(getattr(tuning, package).__path__[0], tmp_path / package)
    version = tuning._kernel_version.__wrapped__
    versions = [version()]
    monkeypatch.setattr(tuning, package, SimpleNamespace(__path__=[folder]))
    assert version() == versions[0]
    for header in [*folder.rglob("*.*h"), folder / "no_suffix"]:
        with header.open("a") as file:
            file.write("\n")
        versions.append(version())
    assert len(set(versions)) == len(versions)


def test_another_size_is_not_timed_until_asked(timings):
    weight = store(torch.randn(8, 4, 3, 3))
    tune(OPERATION, torch.randn(2, 4, 6, 6), weight)
    assert chosen(torch.randn(3, 4, 6, 6), weight) == LibraryConvolution("standard")
    assert len(timings) == 2


def test_every_kernel_says_why_it_cannot_serve():
    reasons = refusals(Operation(), torch.randn(2, 32), store(torch.randn(32, 32), "vector:16"))
    assert reasons["dense"] is None
    assert "NVIDIA GPU" in reasons["vector"]


def test_alike_layers_share_the_work_of_choosing_for_a_new_size(monkeypatch):
    monkeypatch.setattr(problem, "gpu_of", lambda _: Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20))
    estimate, read = Mock(wraps=two_four.microseconds), Mock(return_value=None)
    monkeypatch.setattr(two_four, "microseconds", estimate)
    monkeypatch.setattr(tuning.disk_cache, "read", read)
    x = torch.empty(333, 256).half()

    def choose(pattern):
        dense = torch.randn(128, 256).half()
        weight = store(dense * zs.mask(dense, pattern), pattern)
        return tuning.choose(describe(Operation(), x, weight), weight, "two_four")[1]

    first, calls = choose("2:4"), (estimate.call_count, read.call_count)
    assert min(calls) > 0
    assert (choose("2:4"), (estimate.call_count, read.call_count)) == (first, calls)
    assert choose("128:2:8") != first
