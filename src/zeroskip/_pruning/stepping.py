"""Runs any model one PyTorch operation at a time, so that it can wait at a layer while that layer is fitted.

The model's Python code runs in a helper thread, which hands each operation over and sleeps. The caller's
thread does all the arithmetic: one thread pool and one set of cuBLAS and cuDNN handles serve every run.
On the way, weights can be replaced, and fetched to another device only while they are needed.
"""

import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeroskip._model.batches import (
    Forward,
    batch_arguments,
    map_tensors,
    model_dtype,
    move,
    raise_batch_error,
    tensors_in,
)
from zeroskip._model.layers import Layer, copy_model, find_layers
from zeroskip._pruning.threads import Helper
from zeroskip._runtime.subclass import is_inside_vmap

_METADATA = {"shape", "dtype", "ndim", "size", "dim", "numel", "is_nested"}
_WEIGHT_ARGUMENT = {"linear": (1, "weight"), "conv2d": (1, "weight"), "addmm": (2, "mat2")}


@dataclass(frozen=True, eq=False)
class Norm:
    """A BatchNorm that keeps running statistics."""

    name: str
    module: nn.modules.batchnorm._BatchNorm
    mean: Tensor
    variance: Tensor


Site = Layer | Norm


@dataclass(eq=False)
class Operation:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None = None
    inference: bool = False
    site: Site | None = None
    """The layer or BatchNorm that this operation computes."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def input(self) -> Tensor:
        return self.argument(1, "mat1") if self.name == "addmm" else self.argument(0, "input")

    @property
    def bias(self) -> Tensor | None:
        return self.argument(0, "input") if self.name == "addmm" else self.argument(2, "bias")

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


@dataclass(eq=False)
class Stage:
    """A model, the way that it is fed, and the device that computes it. The model is never changed."""

    model: nn.Module
    forward: Forward | None
    device: torch.device

    def __post_init__(self) -> None:
        self.layers = find_layers(self.model)
        self.dtype = model_dtype(self.model)
        self.tensors = {id(t): t for t in itertools.chain(self.model.parameters(), self.model.buffers())}
        self._sites: dict[int, Site] = {id(x.module.weight): x for x in self.layers if x.is_plain}
        for name, module in self.model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                mean, variance = module.running_mean, module.running_var
                if mean is not None and variance is not None:
                    self._sites[id(mean)] = Norm(name, module, mean, variance)

    def site_of(self, operation: Operation) -> Site | None:
        """By the weight, not by the module: some models call F.linear on a layer's weight themselves."""
        if operation.name == "batch_norm":
            is_eval = operation.function is F.batch_norm and not operation.argument(5, "training")
            return self._sites.get(id(operation.argument(1, "running_mean"))) if is_eval else None
        if operation.name not in _WEIGHT_ARGUMENT:
            return None
        site = self._sites.get(id(operation.argument(*_WEIGHT_ARGUMENT[operation.name])))
        expected = "gpt2_conv1d" if operation.name == "addmm" else operation.name
        return site if isinstance(site, Layer) and site.kind == expected else None

    def call(self, model: nn.Module, batch: Any) -> Any:
        """Feeds copies, since a model may write to its input."""
        if self.forward is not None:
            return self.forward(model, map_tensors(move(batch, self.device), Tensor.clone))
        args, kwargs = map_tensors(move(batch_arguments(batch), self.device, self.dtype), Tensor.clone)
        return model(*args, **kwargs)

    def output(self, batch: Any, changes: Mapping[int, Tensor]) -> Any:
        with Run(self, batch, changes) as run:
            return run.finish()


class Run:
    """One batch on its way through the model. `changes` replaces the model's tensors, by their id."""

    def __init__(self, stage: Stage, batch: Any, changes: Mapping[int, Tensor]):
        self.stage, self.changes = stage, changes
        self.pending: Operation | None = None
        self.output: Any = None
        self._reply: tuple[Any, BaseException | None] | None = None
        self._requests: SimpleQueue[Operation | BaseException | None] = SimpleQueue()
        self._replies: SimpleQueue[tuple[Any, BaseException | None] | None] = SimpleQueue()
        self._batch, self._helper = batch, Helper(self._replies)

    def __enter__(self) -> "Run":
        try:
            work = partial(self._work, _own_modules(self.stage.model), self._batch)
            self._helper.start(work, self._requests.put)
            self._receive()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def operations(self) -> Iterator[Operation]:
        """Yields each operation before it is executed. A later loop resumes with the one that was left."""
        while self.pending is not None:
            yield self.pending
            if self._reply is None:
                # The model's own code gets the error, and may catch it.
                with suppress(Exception):
                    self.execute()
            assert self._reply is not None
            self._replies.put(self._reply)
            self.pending = self._reply = None
            self._receive()

    def finish(self) -> Any:
        """Runs to the end, and returns the model's output."""
        for _ in self.operations():
            pass
        return self.output

    def execute(self) -> Any:
        """The result of the pending operation."""
        if self._reply is None:
            assert self.pending is not None
            try:
                self._reply = self.compute(self.pending), None
            except Exception as error:
                self._reply = None, error
        result, failure = self._reply
        if failure is not None:
            raise_batch_error(failure)
        return result

    def answer(self, result: Any) -> None:
        """Hands the model `result` in place of the pending operation's own."""
        self._reply = result, None

    def compute(self, operation: Operation) -> Any:
        """The operation's result with the weights as they are now. The model does not get it."""
        args, kwargs = map_tensors((operation.args, operation.kwargs), self._current)
        first = operation.args[0] if operation.args else None
        with ExitStack() as modes:
            if operation.autocast is not None:
                modes.enter_context(torch.autocast(self.stage.device.type, operation.autocast))
            if operation.inference:
                modes.enter_context(torch.inference_mode())
            result = operation.function(*args, **kwargs)
        # A cast that changes nothing must give the weight itself back, or its layer would go unnoticed.
        return first if isinstance(first, Tensor) and result is args[0] else result

    def _close(self, error: BaseException | None) -> None:
        self._helper.stop()
        # The frames that passed an error on refer to it, a cycle that would hold the activations.
        self._reply = None
        cleared: set[int] = set()
        while error is not None and id(error) not in cleared:
            cleared.add(id(error))
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__

    def _current(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.stage.tensors:
            return tensor
        return self.changes.get(id(tensor), tensor).detach().to(self.stage.device)

    def _receive(self) -> None:
        message = self._requests.get()
        if isinstance(message, BaseException):
            raise_batch_error(message)
        self.pending = message

    def _work(self, model: nn.Module, batch: Any) -> None:
        try:
            with torch.no_grad(), _Handover(self._ask, self.stage.device.type):
                self.output = self.stage.call(model, batch)
            self._requests.put(None)
        except _Abandoned:
            pass
        except BaseException as error:
            self._requests.put(error)

    def _ask(self, operation: Operation) -> Any:
        operation.site = self.stage.site_of(operation)
        self._requests.put(operation)
        if (reply := self._replies.get()) is None:
            self._replies.put(None)  # For any operation in the model's `finally` blocks.
            raise _Abandoned
        result, error = reply
        if error is not None:
            raise error
        return result


def _own_modules(model: nn.Module) -> nn.Module:
    """Runs that take turns need modules of their own, since a forward may keep state on `self`."""
    try:
        twin = copy_model(model, share_tensors=True)
    except (TypeError, RuntimeError, AttributeError):  # It holds something like a lock or an open file.
        return model
    for module in twin.modules():
        # A transformer's cache of keys and values would hold on to every block's activations.
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            setattr(config, "use_cache", False)  # noqa: B010
    return twin


class _Abandoned(BaseException):
    """Unwinds a model whose output is no longer wanted."""


class _Handover(TorchFunctionMode):
    def __init__(self, ask: Callable[[Operation], Any], device_type: str):
        super().__init__()
        self.ask, self.device_type = ask, device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        asks_metadata = (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA
        if asks_metadata or next(tensors_in((args, kwargs)), None) is None:
            return func(*args, **kwargs)
        # vmap's state belongs to this thread. transformers 4 builds its attention masks with it.
        if is_inside_vmap() and not any(isinstance(x, nn.Parameter) for x in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward and len(args) > 12:
            return self._attention(args, kwargs)
        return self._hand_over(func, args, kwargs)

    def _hand_over(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mixed = torch.is_autocast_enabled(self.device_type)
        autocast = torch.get_autocast_dtype(self.device_type) if mixed else None
        return self.ask(Operation(function, args, kwargs, autocast, torch.is_inference_mode_enabled()))

    def _attention(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """nn.MultiheadAttention hides its `out_proj` inside one operation. This makes it a second one."""
        weight, bias = args[11:13]
        identity = torch.eye(len(weight), dtype=weight.dtype, device=args[0].device)
        args = (*args[:11], identity, None, *args[13:])
        heads, attention = self._hand_over(F.multi_head_attention_forward, args, kwargs)
        return self._hand_over(F.linear, (heads, weight, bias), {}), attention
