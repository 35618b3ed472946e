"""The timer, on a clock that moves only when a call says so."""

import math
import subprocess
import sys
from functools import partial

import pytest
import torch

from zeroskip._runtime import timer

CPU = torch.device("cpu")


class Machine:
    """Stands in for the `time` module."""

    def __init__(self):
        self.now = self.ran = self.queued = 0.0
        self.calls = []

    def work(self, seconds, *, stopped=0.0, queued=0.0, name=None):
        """This thread is off its core while `stopped`, and spins while a thread of the pool is `queued`."""
        self.calls.append(name)
        self.now += seconds + stopped + queued
        self.ran += seconds + queued
        self.queued += queued

    def perf_counter(self):
        return self.now

    monotonic = perf_counter

    def thread_time(self):
        return self.ran


@pytest.fixture
def machine(monkeypatch):
    fake = Machine()
    monkeypatch.setattr(timer, "time", fake)
    monkeypatch.setattr(timer, "_busy_until", -math.inf)
    monkeypatch.setattr(timer, "_cpu_clock_step", lambda: 0.0)
    monkeypatch.setattr(timer, "_queued_seconds", lambda: {"worker": fake.queued})
    return fake


@pytest.mark.parametrize(("device", "module"), [("mps", torch.mps), ("xpu", torch.accelerator)])
def test_any_accelerator_is_waited_for(machine, monkeypatch, device, module):
    queue, device = [], torch.device(device)

    def synchronize(*_):
        machine.work(0, stopped=sum(queue))
        queue.clear()

    monkeypatch.setattr(module, "synchronize", synchronize)
    call = partial(queue.append, 0.002)
    assert timer.timed([call, call], device) == (pytest.approx(2000), False)
    assert timer.race([call], device) == pytest.approx([2000])


@pytest.mark.parametrize("delay", ["stopped", "queued"])
def test_steady_load_is_noticed_and_retried_only_at_first(machine, delay):
    call = partial(machine.work, 0.002, **{delay: 0.02})
    assert timer.timed([call], CPU, repeats=3) == (pytest.approx(22_000), True)
    assert len(machine.calls) == 1 + 3 * 3
    assert timer.timed([call], CPU, repeats=3).is_disturbed
    assert len(machine.calls) == 10 + 1 + 3


@pytest.mark.parametrize(("delayed", "calls"), [(3, 4), (4, 7)], ids=["some repeats", "the first attempt"])
def test_a_passing_delay_leaves_no_trace(machine, delayed, calls):
    def call():
        machine.work(0.002, stopped=0.02 * (len(machine.calls) < delayed))

    assert timer.timed([call], CPU, repeats=3) == (pytest.approx(2000), False)
    assert len(machine.calls) == calls


def test_a_cpu_clock_that_ticks_coarsely_is_no_sign_of_load(machine, monkeypatch):
    monkeypatch.setattr(timer, "_cpu_clock_step", lambda: 0.01)
    machine.thread_time = lambda: machine.ran // 0.01 * 0.01
    assert not any(timer.timed([partial(machine.work, 1e-4)], CPU).is_disturbed for _ in range(20))
    assert len(machine.calls) < 20 * 55


def test_a_call_that_waits_is_disturbed_by_the_real_clocks():
    assert timer.timed([partial(timer.time.sleep, 0.02)], CPU, repeats=3).is_disturbed


def test_a_race_warms_up_takes_turns_and_keeps_the_grad_mode(machine):
    def call(name, seconds):
        assert torch.is_grad_enabled()
        machine.work(5.0 if machine.calls.count(name) < 2 and name == "a" else seconds, name=name)

    times = timer.race([partial(call, "a", 0.001), partial(call, "b", 0.002)], CPU, rounds=2, count=2)
    assert times == pytest.approx([1000, 2000])
    assert "".join(machine.calls) == "aabbb" + "aabb" * 2


def test_a_close_race_runs_longer_but_ends(machine):
    def duration(other):
        start = machine.now
        timer.race([partial(machine.work, 0.001), partial(machine.work, other)], CPU, 0.1)
        return machine.now - start

    assert 2 * duration(0.002) < duration(0.00102) < 0.7
    assert duration(10.0) < 41


@pytest.mark.gpu
def test_timing_does_not_pile_up_the_memory_of_its_graphs():
    device, before = torch.device("cuda", 0), torch.cuda.memory_reserved()
    for _ in range(12):
        timer.microseconds([lambda: torch.zeros(2**29, dtype=torch.uint8, device=device)], device, repeats=1)
    assert torch.cuda.memory_reserved() - before < 3 * 2**30


BUSY_GPU = """
import torch
x = torch.randn(8192, 8192, device="cuda")
print((x @ x).sum().item(), flush=True)
while True:
    x @ x
"""


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_noticed():
    x = torch.randn(4096, 4096, device="cuda")
    with subprocess.Popen([sys.executable, "-c", BUSY_GPU], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert timer.timed([lambda: x @ x], x.device, repeats=3).is_disturbed
        finally:
            other.kill()
