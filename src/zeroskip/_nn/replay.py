"""Runs a model's forward as CUDA graphs, one for each shape of input that comes again."""

import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from zeroskip._nn.changes import Replacements, Structure
from zeroskip._nn.region import signature_of

CONSTANTS = (type(None), bool, int, float, str)

# Each graph keeps its own inputs, outputs and workspace.
_MOST_GRAPHS = 8
_MOST_SHAPES_REMEMBERED = 64


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any
    finished: torch.cuda.Event


def copied(value: Any) -> Any:
    """A copy of arguments or results that shares no memory with them."""
    return tree_map(
        lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), value
    )


class _State:
    """Enough to tell that the model has been moved, cast, loaded, hooked or given another module."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._structure = Structure(modules, modules[1:])
        self.has_hooks = not self._structure.is_intact()
        self._replacements = Replacements.count
        tables: list[Any] = [table for each in modules for table in (each._parameters, each._buffers)]
        # Holding the memory keeps a graph from ever reading what has been freed.
        self._memory = [
            (table, name, tensor.detach())
            for table in tables
            for name, tensor in table.items()
            if tensor is not None and tensor.numel()
        ]

    def is_current(self) -> bool:
        ends = self._memory[:1] + self._memory[-1:]
        return (
            self._replacements == Replacements.count
            and all(table[name].data_ptr() == memory.data_ptr() for table, name, memory in ends)
            and self._structure.is_intact() != self.has_hooks
        )


class Replay:
    """The model's `forward`. A call that no graph can stand for runs as it would have."""

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.__setstate__({"model": model, "inner": inner})

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "inner": self.inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: nn.Module = state["model"]
        self.inner: Callable[..., Any] | None = state["inner"]
        self._lock = threading.RLock()
        self._forget()

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(self.model, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self.model.training:
            return self._eagerly(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        key = _key(leaves, structure)
        if key is None or torch.cuda.is_current_stream_capturing():
            return self._eagerly(*args, **kwargs)
        with self._lock:
            if self._state is not None and not self._state.is_current():
                self._forget()
            if key in self._seen and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                self._graphs[key] = self._try_capture(leaves, structure)
            if captured := self._graphs.get(key):
                return _replay(captured, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
            if len(self._seen) >= _MOST_SHAPES_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
        return self._eagerly(*args, **kwargs)

    def capture(self, *args: Any, **kwargs: Any) -> str | None:
        """Captures this call now. Returns why it could not, or None."""
        leaves, structure = tree_flatten((args, kwargs))
        if (key := _key(leaves, structure)) is None:
            return "its arguments are not all constants or tensors on one GPU"
        self._graphs[key] = self._try_capture(leaves, structure)
        return None if self._graphs[key] else self._failure

    def _eagerly(self, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _forget(self) -> None:
        self._graphs: dict[Hashable, _Captured | None] = {}
        self._seen: set[Hashable] = set()
        self._state: _State | None = None
        self._failure = ""

    def _try_capture(self, leaves: list[Any], structure: Any) -> _Captured | None:
        self._state = _State(self.model)
        if self._state.has_hooks:
            self._failure = "a graph would not call its modules' hooks"
            return None
        try:
            captured = self._capture(leaves, structure)
        except RuntimeError as error:
            self._failure = str(error).splitlines()[0]
            return None
        self._state = _State(self.model)  # The first run may have recomputed a norm's terms.
        return captured

    def _capture(self, leaves: list[Any], structure: Any) -> _Captured:
        device = next(leaf.device for leaf in leaves if isinstance(leaf, Tensor))
        autocast = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad(), autocast:
            static = copied(leaves)
            args, kwargs = tree_unflatten(static, structure)
            graph, stream, caller = torch.cuda.CUDAGraph(), _side_stream(device), torch.cuda.current_stream()
            stream.wait_stream(caller)
            with _capturing_alone, torch.cuda.stream(stream):
                self._eagerly(*args, **kwargs)
                stream.synchronize()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    with _raising_before_waits():
                        output = self._eagerly(*args, **kwargs)
                finally:
                    graph.capture_end()
            finished = torch.cuda.Event()
            finished.record(caller)
        return _Captured(graph, [leaf for leaf in static if isinstance(leaf, Tensor)], output, finished)


_capturing_alone = threading.Lock()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _raising_before_waits() -> Iterator[None]:
    """A wait for the GPU would break the capture and leave PyTorch's random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    # The mode is the whole process's, and other threads may wait as they like.
    if threading.current_thread() is not threading.main_thread() or _other_workers():
        yield
        return
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _other_workers() -> bool:
    return sum(not thread.daemon for thread in threading.enumerate()) > 1


def _key(leaves: list[Any], structure: Any) -> tuple[Any, ...] | None:
    tensors = [leaf for leaf in leaves if not isinstance(leaf, CONSTANTS)]
    if not tensors or not all(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tensors):
        return None
    if any(
        leaf.device != tensors[0].device or (leaf.requires_grad and torch.is_grad_enabled())
        for leaf in tensors
    ):
        return None
    described = tuple(
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else (type(leaf), leaf)
        for leaf in leaves
    )
    return structure, described, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")


def _replay(captured: _Captured, tensors: list[Tensor]) -> Any:
    with torch.cuda.device(tensors[0].device):
        captured.finished.wait()  # The last caller may have been on another stream.
        for static, tensor in zip(captured.inputs, tensors, strict=True):
            static.copy_(tensor.detach())
        captured.graph.replay()
        output = copied(captured.output)
        captured.finished.record()
    return output
