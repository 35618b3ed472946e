"""Times calls: on a GPU by replaying them as one CUDA graph, on a CPU by the clock."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from zeroskip._runtime.gpu import gpu_of

Call = Callable[[], object]

# A graph's own start-up takes a few microseconds, which this many calls spread thin.
_FEWEST_CALLS_IN_GRAPH = 12
# On a busy CPU another process can hold a core for a few milliseconds.
_FEWEST_SECONDS = 0.005
_MOST_IDLE_BYTES = 2**30


def copies_to_overflow_cache(nbytes: int, device: torch.device, most: int = 64) -> int:
    """How many sets of `nbytes` fill the GPU's L2 cache twice over. One on a CPU."""
    gpu = gpu_of(device)
    return 1 if gpu is None else min(most, max(2, -(-2 * gpu.l2_bytes // max(nbytes, 1))))


def microseconds(calls: Sequence[Call], device: torch.device, repeats: int = 7) -> float:
    """The time of one call: the median on a GPU, and on a CPU, where delays only add, the least.

    `calls` do the same work, each on its own copy of the data.
    """
    if device.type != "cuda":
        return _clock_microseconds(calls, repeats)
    with torch.cuda.device(device):
        _release_old_graphs()
        return _graph_microseconds(calls, repeats)


def _clock_microseconds(calls: Sequence[Call], repeats: int) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _FEWEST_SECONDS
    while len(times) <= repeats or time.perf_counter() < deadline:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return min(times[1:])


def _release_old_graphs() -> None:
    """A finished graph's memory is given back only on request, and not even on demand during a capture."""
    memory = torch.cuda.memory_stats_as_nested_dict()
    if (
        memory["reserved_bytes"]["all"]["current"] - memory["allocated_bytes"]["all"]["current"]
        > _MOST_IDLE_BYTES
    ):
        torch.cuda.empty_cache()


@cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    # One for the process, since cuBLAS keeps a workspace for every stream that it meets.
    return torch.cuda.Stream(index)


def _graph_microseconds(calls: Sequence[Call], repeats: int) -> float:
    rounds = -(-_FEWEST_CALLS_IN_GRAPH // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        # Not `torch.cuda.graph`, whose garbage collection would take most of a tuning run.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in [*calls] * rounds:
                call()
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
        stream.synchronize()
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return statistics.median(spans) * 1e3 / (rounds * len(calls))
