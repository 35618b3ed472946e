"""Runs a model on its example, notes each layer's calls, and traces the largest parts that fx can."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._graph.agreement import repeatable
from zeroskip._graph.specs import Spec
from zeroskip._graph.tracing import Trace, confirm, holds_layers, is_traceable_call, trace
from zeroskip._model.batches import Arguments
from zeroskip._model.layers import layer_kind
from zeroskip._nn.replay import copied

# BERT's MLP and nn.TransformerEncoderLayer's are methods of a block whose attention fx cannot follow.
_METHODS = ("forward", "feed_forward_chunk", "_ff_block")

MANY_ZEROS = 0.25
"""Of an input's values, the share of zeros from which a kernel that skips them is worth timing."""
_MOST_KEPT_VALUES = 2**22


@dataclass
class LayerCall:
    """A layer's first call on the example."""

    x: Spec
    y: Spec
    zeros: float
    """The share of its input that is zero."""
    source: int
    """Equal for layers that read the very same tensor one after another."""
    values: Tensor | None = None
    """The input itself, on the CPU, where a kernel that skips its zeros may be timed on it."""
    count: int = 1


@dataclass
class Capture:
    calls: dict[str, LayerCall] = field(default_factory=dict)
    traces: list[Trace] = field(default_factory=list)
    output: Any = None


Feed = Callable[[nn.Module], Any]
"""Runs a model on an example, and leaves the example as it was."""


def feeding(example: Arguments) -> Feed:
    def feed(model: nn.Module) -> Any:
        args, kwargs = copied(example)
        return model(*args, **kwargs)

    return feed


def run_example(model: nn.Module, feed: Feed) -> Any:
    with torch.no_grad(), repeatable(), _layers_called():
        return feed(model)


def capture(model: nn.Module, feed: Feed, *, with_traces: bool = True) -> Capture:
    found = Capture()
    with _wrapped(model, _LayerWatcher(found.calls).wrap):
        try:
            found.output = run_example(model, feed)
        except Exception as error:
            raise ZeroskipError(
                f"{type(model).__name__} failed on the example: {error}. The example must be what the model "
                "is called with, on its device and in its dtype."
            ) from error
    if with_traces:
        with _wrapped(model, _RegionFinder(model, found.traces).wrap):
            run_example(model, feed)
    return found


@contextmanager
def _layers_called() -> Iterator[None]:
    """PyTorch's fused transformer reads its layers' weights and never calls them."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


Wrap = Callable[[str, nn.Module, str], Callable[..., Any] | None]


@contextmanager
def _wrapped(model: nn.Module, wrap: Wrap) -> Iterator[None]:
    """Wraps methods on the instances. Hooks would do for `forward`, but code can tell that they are there."""
    done = []
    for name, module in model.named_modules():
        for method in _METHODS:
            is_original = hasattr(type(module), method) and method not in vars(module)
            if is_original and (wrapper := wrap(name, module, method)):
                vars(module)[method] = functools.wraps(getattr(module, method))(wrapper)
                done.append((module, method))
    try:
        yield
    finally:
        for module, method in done:
            del vars(module)[method]


class _LayerWatcher:
    def __init__(self, calls: dict[str, LayerCall]) -> None:
        self._calls = calls
        self._last_input: tuple[Callable[[], Tensor | None], int] = (lambda: None), 0
        self._source = 0

    def wrap(self, name: str, module: nn.Module, method: str) -> Callable[..., Any] | None:
        if layer_kind(module) is None:
            return None
        forward = module.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            y, x = forward(*args, **kwargs), next(iter((*args, *kwargs.values())))
            if name in self._calls:
                self._calls[name].count += 1
            elif isinstance(y, Tensor) and isinstance(x, Tensor) and not x.is_nested and y.numel():
                zeros = 1 - int(x.count_nonzero()) / x.numel()
                is_kept = x.is_cuda and zeros >= MANY_ZEROS and x.numel() <= _MOST_KEPT_VALUES
                values = x.cpu() if is_kept else None
                self._calls[name] = LayerCall(Spec.of(x), Spec.of(y), zeros, self._source_of(x), values)
            return y

        return watched

    def _source_of(self, x: Tensor) -> int:
        last, version = self._last_input
        now = 0 if x.is_inference() else x._version
        self._source += last() is not x or version != now
        self._last_input = weakref.ref(x), now
        return self._source


class _RegionFinder:
    """Tries each method when it is first called, so the outermost that traces wins."""

    def __init__(self, model: nn.Module, traces: list[Trace]) -> None:
        self._traces = traces
        self._hooked = {
            module
            for module in model.modules()
            if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        }
        self._tried: set[tuple[nn.Module, str]] = set()
        self._covered: set[nn.Module] = set()
        self._is_tracing = False

    def wrap(self, name: str, module: nn.Module, method: str) -> Callable[..., Any] | None:
        if layer_kind(module) or not holds_layers(module):
            return None
        original = getattr(module, method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if not (self._is_tracing or module in self._covered or (module, method) in self._tried):
                self._tried.add((module, method))
                self._try(name, module, method, {**dict(enumerate(args)), **kwargs})
            return original(*args, **kwargs)

        return watched

    def _try(self, name: str, module: nn.Module, method: str, arguments: dict[Any, Any]) -> None:
        if not is_traceable_call(arguments):
            return
        self._is_tracing = True
        try:
            found = trace(name, module, method, arguments, self._hooked.__contains__)
        finally:
            self._is_tracing = False
        if found is None:
            return
        covered = {module, *map(module.get_submodule, found.inlined)} - self._covered
        self._covered |= covered
        if confirm(found, module, arguments):
            self._traces.append(found)
        else:
            self._covered -= covered
