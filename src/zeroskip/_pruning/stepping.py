"""Runs any model one PyTorch operation at a time, so that it can wait at a layer while that layer is fitted.

The model's Python code runs in a helper thread, which hands each operation over and sleeps. The caller's
thread does all the arithmetic: one thread pool and one set of cuBLAS and cuDNN handles serve every run.
On the way, weights can be replaced, and fetched to another device only while they are needed.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import (
    map_tensors,
    raise_batch_error,
    tensors_in,
)
from zeroskip._model.copies import copy_model
from zeroskip._pruning.lowering import LOWERINGS
from zeroskip._pruning.products import Weights
from zeroskip._pruning.stage import Block, Operation, Stage
from zeroskip._pruning.threads import Helper
from zeroskip._runtime.subclass import is_inside_vmap

_METADATA = {"shape", "dtype", "ndim", "size", "dim", "numel", "is_nested"}

_Reply = tuple[Any, Any]
"""An operation's result, and what it raises."""


def changed(stage: Stage, tensor: Tensor, changes: Mapping[int, Tensor]) -> Tensor:
    """One of the model's tensors with the changes to it, or to its parts."""
    slices = stage.slices.get(id(tensor), ())
    if id(tensor) not in changes and any(id(each) in changes for each in slices):
        parts = [changes.get(id(each), each).to(tensor.device) for each in slices]
        return torch.stack(parts).view(tensor.shape)
    return changes.get(id(tensor), tensor)


def output_of(stage: Stage, batch: Any, changes: Mapping[int, Tensor]) -> Any:
    with Run(stage, batch, changes) as run:
        return run.finish()


def enter_block(*_args: Any, **_kwargs: Any) -> None:
    """The function of an operation that only shows a block's arguments."""


def leave_block(_output: Tensor | None) -> None:
    """The same for the first tensor that it returns."""


class Run:
    """One batch on its way through the model. `changes` replaces the model's tensors, by their id.

    `with_blocks` adds an operation where each block starts and ends, and lets the run be rewound.
    """

    def __init__(self, stage: Stage, batch: Any, changes: Mapping[int, Tensor], with_blocks: bool = False):
        self.stage, self.changes = stage, changes
        self.activations = WeakTensorKeyDictionary()
        """What its operations have made, `with_blocks`. One that is offloaded has its device as the value."""
        self._blocks = stage.blocks if with_blocks else []
        self.pending: Operation | None = None
        self.output: Any = None
        self._reply: _Reply | None = None
        self._requests: SimpleQueue[Operation | BaseException | None] = SimpleQueue()
        self._replies: SimpleQueue[_Reply | None] = SimpleQueue()
        self._state: dict[int, Tensor] = {}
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
            self._resume(self._reply)

    def rewind(self) -> None:
        """Unwinds the block that it is in, and waits at its start."""
        self._resume((None, _Rewound))
        next(operation for operation in self.operations() if operation.function is enter_block)

    def offload(self, but: Sequence[Tensor]) -> None:
        """Moves the activations that the model still refers to to the host, until they are next used."""
        for tensor in list(self.activations):
            if not (tensor.is_cpu or tensor.is_inference() or any(tensor is each for each in but)):
                self.activations[tensor], tensor.data = tensor.device, tensor.cpu()

    @property
    def has_state(self) -> bool:
        """Whether it has read a buffer that the model changes as it runs."""
        return bool(self._state)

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
        for tensor in tensors_in(result) if self._blocks else ():
            if not any(tensor is each for each in tensors_in(args)):
                self.activations[tensor] = None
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
        if id(tensor) not in self._state and self.stage.is_state(tensor):
            self._state[id(tensor)] = tensor.detach().to(self.stage.device, copy=True)
        if id(tensor) in self._state:
            return self._state[id(tensor)].detach()
        return self.stage.fetch(changed(self.stage, tensor, self.changes))

    def _resume(self, reply: _Reply) -> None:
        self._replies.put(reply)
        self.pending = self._reply = None
        self._receive()

    def _receive(self) -> None:
        message = self._requests.get()
        if isinstance(message, BaseException):
            raise_batch_error(message)
        self.pending = message
        for tensor in tensors_in((message.args, message.kwargs)) if message and self._blocks else ():
            if (device := self.activations.get(tensor)) is not None:
                self.activations[tensor], tensor.data = None, tensor.to(device)

    def _work(self, model: nn.Module, batch: Any) -> None:
        try:
            with torch.no_grad(), _Handover(self._ask, self.stage) as handover, ExitStack() as wrappers:
                for block in self._blocks if model is not self.stage.model else ():
                    module = model.get_submodule(block.name)
                    vars(module)["forward"] = partial(handover.through, block, module.forward)
                    wrappers.callback(vars(module).pop, "forward")
                self.output = self.stage.call(model, batch)
            self._requests.put(None)
        except _Abandoned:
            pass
        except BaseException as error:
            self._requests.put(error)

    def _ask(self, operation: Operation) -> Any:
        operation.site = operation.site or self.stage.site_of(operation)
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
    except (ZeroskipError, AttributeError):  # It holds something like a lock or an open file.
        return model
    for module in twin.modules():
        # A transformer's cache of keys and values would hold on to every block's activations.
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            setattr(config, "use_cache", False)  # noqa: B010
        # The others run all experts in one operation.
        if getattr(config, "_experts_implementation", None):
            setattr(config, "_experts_implementation", "eager")  # noqa: B010
    return twin


class _Abandoned(BaseException):
    """Unwinds a model whose output is no longer wanted."""


class _Rewound(BaseException):
    """Unwinds a block, which then starts again."""


class _Handover(TorchFunctionMode):
    def __init__(self, ask: Callable[[Operation], Any], stage: Stage):
        super().__init__()
        self.ask, self.device_type, self.stage = ask, stage.device.type, stage
        self.views = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        asks_metadata = (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA
        if asks_metadata or next(tensors_in((args, kwargs)), None) is None:
            return func(*args, **kwargs)
        # vmap's state belongs to this thread. transformers 4 builds its attention masks with it.
        if is_inside_vmap() and not any(isinstance(x, nn.Parameter) for x in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if func not in LOWERINGS:
            return self._hand_over(func, *args, **kwargs)
        with self:
            return LOWERINGS[func](Weights(self.stage, self._hand_over, *self.views), func, *args, **kwargs)

    def through(self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        while True:
            with suppress(_Rewound):
                self._hand_over(enter_block, *args, **kwargs)
                return self._leaving(block, forward(*args, **kwargs))

    def _leaving(self, block: Block, output: Any) -> Any:
        self.ask(Operation(leave_block, (next(tensors_in(output), None),), {}, site=block))
        return output

    def _hand_over(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        mixed = torch.is_autocast_enabled(self.device_type)
        autocast = torch.get_autocast_dtype(self.device_type) if mixed else None
        return self.ask(Operation(function, args, kwargs, autocast, torch.is_inference_mode_enabled()))
