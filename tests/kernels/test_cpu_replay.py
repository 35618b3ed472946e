"""A replay gives what the function would, without running its Python."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import zeroskip as zs
from zeroskip._kernels.cpu import library, replay
from zeroskip._kernels.cpu.replay import replaying

pytestmark = pytest.mark.usefixtures("_needs_a_compiler")


@pytest.fixture
def _needs_a_compiler():
    if reason := library.why_unavailable():
        pytest.skip(reason)


def python_runs(function, x):
    """In six calls, each of which must give the function's result for new values of x."""
    runs = []
    replayed = replaying(lambda: runs.append(1) or function(x))
    for _ in range(6):
        result = replayed().clone()
        assert torch.equal(result, function(x))
        x.normal_()
    return len(runs)


def network(dtype=torch.float32):
    weights = [torch.randn(32, 32, dtype=dtype) for _ in range(3)]
    precisions = None, "int8", "int8-weights"
    packed = [zs.pack(w * zs.mask(w, "2:4"), precision=p) for w, p in zip(weights, precisions, strict=True)]

    def run(x):
        for weight in packed:
            x = zs.linear(x, weight, residual=x)
        total = torch.tensor([1.0, 2.0], dtype=dtype).add_(x.mT.reshape(-1)[:2])
        factors, _ = torch.broadcast_tensors(total[:, None], x)
        return zs.linear(x.sort().values * factors, packed[1]).mul_(2)

    return run


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_and_pytorchs_ops_are_replayed(dtype, mode):
    with mode():
        assert python_runs(network(dtype), torch.randn(2, 32, dtype=dtype)) == 2


def test_threads_record_only_their_own_calls():
    run = network()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda x: python_runs(run, x), [torch.randn(2, 32) for _ in range(6)])) == {2}


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: (x + 1).t_() + 1]
)
def test_what_a_replay_could_get_wrong_runs_in_python(function):
    assert python_runs(function, torch.randn(2, 32)) == 6


def test_a_run_that_needs_much_memory_is_not_kept(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_BYTES", 1000)
    assert python_runs(lambda x: x.repeat(9, 1).sum(0), torch.randn(2, 32)) == 6
