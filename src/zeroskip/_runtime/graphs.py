"""Captures CUDA graphs that are kept, and so must stay valid whatever else the process does."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zeroskip._runtime.timer import capture_stream, capturing_alone


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """A wait for the GPU raises first. It would break the capture, and leave random numbers unusable."""
    before = torch.cuda.get_sync_debug_mode()
    # The mode is the whole process's, and other threads may wait as they like.
    is_alone = [each for each in threading.enumerate() if not each.daemon] == [threading.current_thread()]
    # torch.compile, or the end of another graph, frees the stream's cuBLAS workspace. So the graph takes
    # one from its own pool, and leaves it to no other.
    torch._C._cuda_clearCublasWorkspaces()
    collects = gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        gc.disable()  # To free another graph would break the capture.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error" if is_alone else before)
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
        if collects:
            gc.enable()
        graph.capture_end()
        torch._C._cuda_clearCublasWorkspaces()


def as_graph(call: Callable[[], Any], device: torch.device, pool: Any = None) -> Callable[[], Any]:
    """Runs the call twice. The result replays it, and returns the same output each time."""
    graph, stream = torch.cuda.CUDAGraph(), capture_stream(device)
    with capturing_alone, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
            stream.synchronize()
            with capturing(graph, pool):
                output = call()
            graph.replay()  # The first replay also uploads the graph.
            stream.synchronize()

    def replay() -> Any:
        graph.replay()
        return output

    return replay
