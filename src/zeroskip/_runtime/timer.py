"""The one timer: `microseconds` for the device's time of a call, and `race` to compare calls."""

import itertools
import logging
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from zeroskip._runtime.gpu import gpu_of

Call = Callable[[], object]

_logger = logging.getLogger(__name__)

# A graph's own start-up takes a few microseconds, which this many calls spread thin.
_FEWEST_CALLS_IN_GRAPH = 12
# On a busy CPU another process can hold a core for a few milliseconds.
_FEWEST_SECONDS = 0.005
_MOST_IDLE_BYTES = 2**30
# The share of a figure that may be other work's doing.
_MOST_DISTURBANCE = 0.25
# Processes take turns on a GPU in slices of a millisecond or more. An idle one answers in about 20 us.
_HALF_SLICE_MICROSECONDS = 500
_MOST_ATTEMPTS = 3
# While timings stay disturbed and come less than this far apart, trying again would only cost time.
_BUSY_SECONDS = 2.0
_ROUNDS = 5
_MOST_CALLS_IN_TURN = 100
# A race whose two fastest are within this ratio may run this many times as long.
_CLOSE, _OVERTIME = 1.1, 3

_busy_until = -math.inf

capturing_alone = threading.RLock()
"""Held by whoever uses a `capture_stream`."""


class Timing(NamedTuple):
    microseconds: float
    is_disturbed: bool
    """Whether other work on the machine inflated it."""


def copies_to_overflow_cache(nbytes: int, device: torch.device, most: int = 64) -> int:
    """How many sets of `nbytes` fill the GPU's L2 cache twice over. One on a CPU."""
    gpu = gpu_of(device)
    return 1 if gpu is None else min(most, max(2, -(-2 * gpu.l2_bytes // max(nbytes, 1))))


def microseconds(calls: Sequence[Call], device: torch.device, repeats: int = 7) -> float:
    """The time of one call: with CUDA the median of graph replays, and elsewhere the least by the clock.

    `calls` do the same work, each on its own copy of the data.
    """
    return timed(calls, device, repeats).microseconds


def timed(calls: Sequence[Call], device: torch.device, repeats: int = 7) -> Timing:
    """`microseconds`, for a caller that keeps the figure and so must know whether it was disturbed."""

    def each_call() -> None:
        for call in calls:
            call()

    if device.type == "cpu":
        each_call()
        return _least_disturbed(partial(_by_clock, each_call, repeats), len(calls))
    if device.type != "cuda":  # The thread waits for the device, which is no sign of other work.
        each_call()
        return Timing(min(clock(each_call, device) for _ in range(repeats)) / len(calls), False)
    rounds = -(-_FEWEST_CALLS_IN_GRAPH // len(calls))
    with capturing_alone, torch.cuda.device(device):
        _release_old_graphs()
        graph = _captured(each_call, device, rounds)
        with torch.cuda.stream(capture_stream(device)):
            return _least_disturbed(partial(_by_replay, graph, device, repeats), rounds * len(calls))


def race(
    calls: Sequence[Call],
    device: torch.device,
    seconds: float = 0.1,
    *,
    rounds: int | None = None,
    count: int | None = None,
    before_turn: Callable[[Call], object] = lambda call: None,
    device_time: bool = False,
) -> list[float]:
    """The microseconds of each call in a loop, by the clock and so with the host's time.

    The calls take turns, so that a busy spell harms them alike, and each keeps its best turn. Each gets
    about `seconds`, or more in a close race, unless `rounds` and the `count` of calls in a turn are given.
    With `device_time` a turn is timed by `microseconds`.
    """
    slowest = max(_warm_up(call, device) for call in calls)
    best, start = [math.inf] * len(calls), time.perf_counter()
    for done in itertools.count(1):
        length = count or max(1, min(_MOST_CALLS_IN_TURN, int(1e6 * seconds / _ROUNDS / max(slowest, 1))))
        for index, call in enumerate(calls):
            before_turn(call)
            turn = microseconds([call], device) if device_time else clock(call, device, length)
            best[index] = min(best[index], turn)
        slowest, (first, second, *_) = max(best), (*sorted(best), math.inf)
        stretch = _OVERTIME if second < _CLOSE * first else 1
        is_late = done > 1 and time.perf_counter() - start > stretch * seconds * len(calls)
        if done >= (rounds or stretch * _ROUNDS) or (is_late and not rounds):
            break
    return best


def clock(call: Call, device: torch.device, count: int = 1) -> float:
    """The mean microseconds of `count` calls in a row, until the device has finished them. No warm-up."""
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    _wait_for(device)
    return 1e6 * (time.perf_counter() - start) / count


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The one side stream for captures, since cuBLAS keeps a workspace for every stream that it meets."""
    return _stream(torch.cuda.current_device() if device.index is None else device.index)


def _captured(call: Call, device: torch.device, count: int) -> torch.cuda.CUDAGraph:
    """A graph of `count` calls, after one to warm up."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
            stream.synchronize()
            # Not `torch.cuda.graph`, whose garbage collection would take most of a tuning run.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(count):
                    call()
            finally:
                graph.capture_end()
    return graph


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
    elif device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


@cache
def _stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def _warm_up(call: Call, device: torch.device) -> float:
    """A model may compile on its first call, capture a CUDA graph on its second, and replay from then on."""
    took = min(clock(call, device), clock(call, device))
    return min(took, clock(call, device)) if device.type == "cuda" or took < 1e5 else took


def _least_disturbed(attempt: Callable[[], Timing], calls: int) -> Timing:
    global _busy_until
    least = math.inf
    for _ in range(1 if time.monotonic() < _busy_until else _MOST_ATTEMPTS):
        took, is_disturbed = attempt()
        least = min(least, took / calls)
        if not is_disturbed:
            return Timing(least, False)
    _busy_until = time.monotonic() + _BUSY_SECONDS
    _logger.debug("A timing of %.1f us was disturbed by other work.", least)
    return Timing(least, True)


def _by_clock(call: Call, repeats: int) -> Timing:
    """Delays only add, so the fastest repeat counts. Steady load delays even that one."""
    times: list[float] = []
    step, queued = _cpu_clock_step(), _queued_seconds()
    ran, start = time.thread_time(), time.perf_counter()
    now = start
    while len(times) < repeats or now < start + _FEWEST_SECONDS:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    stopped = now - start - (time.thread_time() - ran) - step
    # This thread spins while it waits for one of PyTorch's pool that has no core, so it may not have stopped.
    lost = max(stopped, sum(after - queued.get(thread, after) for thread, after in _queued_seconds().items()))
    # The slower repeats explain some of the loss. The rest was in every repeat.
    at_best = min(times) * len(times)
    return Timing(1e6 * min(times), lost - (sum(times) - at_best) > _MOST_DISTURBANCE * at_best)


def _queued_seconds() -> dict[str, float]:
    """How long each thread of the process has waited for a core. Only Linux tells."""
    waits = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            with suppress(OSError, ValueError, IndexError):
                waits[thread] = int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    return waits


@cache
def _cpu_clock_step() -> float:
    """gVisor and Windows count a thread's time in ticks of 10 ms or more, whatever resolution they claim."""
    start, deadline = time.thread_time(), time.perf_counter() + 0.1
    while (now := time.thread_time()) == start and time.perf_counter() < deadline:
        pass
    return now - start or math.inf


def _by_replay(graph: torch.cuda.CUDAGraph, device: torch.device, repeats: int) -> Timing:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    spans = [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    median = statistics.median(spans)
    # Another process's slices fall into a few short replays, but into every long one alike.
    is_uneven = median > (1 + _MOST_DISTURBANCE) * min(spans)
    return Timing(median, is_uneven or (median > _HALF_SLICE_MICROSECONDS and _is_shared(device)))


def _is_shared(device: torch.device) -> bool:
    """Whether even the smallest kernel has to wait for another process's slice."""
    stream = torch.cuda.current_stream(device)

    def round_trip() -> None:
        torch.zeros(1, device=device)
        stream.synchronize()  # Not the whole device, which would break another thread's capture.

    trips = [clock(round_trip, torch.device("cpu")) for _ in range(5)]
    return statistics.median(trips) > _HALF_SLICE_MICROSECONDS


def _release_old_graphs() -> None:
    """A finished graph's memory is given back only on request, and not even on demand during a capture."""
    memory = torch.cuda.memory_stats_as_nested_dict()
    reserved, allocated = (memory[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated"))
    if reserved - allocated > _MOST_IDLE_BYTES:
        torch.cuda.empty_cache()
