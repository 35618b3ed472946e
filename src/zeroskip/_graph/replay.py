"""Runs a graph's function as CUDA graphs, one for each set of weights and shape of input that comes again."""

import threading
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._runtime import streams
from zeroskip._runtime.dynamo import memory_of
from zeroskip._runtime.graphs import capturing
from zeroskip._runtime.timer import capture_stream, capturing_alone

# Each graph keeps its own inputs and outputs. Alike blocks of a model may share one function.
_MOST_SHAPES, _MOST_SHAPES_SEEN, _MOST_WEIGHT_SETS = 8, 64, 128

_ROUND_TO_TF32: Any = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]

_serial_of = attrgetter("stored.serial")


class Replay:
    """The function runs exactly once in every call, so a buffer that it advances advances once."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        state: Sequence[int],
        written: Sequence[int],
        on_failure: Callable[[str], None],
    ) -> None:
        """`state` and `written` are places among the arguments: of those read where they lie, and changed."""
        self._function, self._on_failure = function, on_failure
        self._packed = [place for place, each in enumerate(args) if isinstance(each, PackedWeight)]
        self._plain = [place for place in state if place not in self._packed]
        self._varying = sorted(set(range(len(args))) - {*state, *self._packed})
        self._copied = [place for place in self._varying if isinstance(args[place], Tensor)]
        self._written = [place for place in written if place in self._copied]
        self._device = next(each.device for each in args if isinstance(each, Tensor))
        self._graphs: dict[Hashable, dict[Hashable, _Captured | None]] = {}
        self._lock, self._stream = threading.Lock(), torch.cuda.current_stream(self._device)

    def __call__(self, args: Sequence[Any]) -> Any:
        weights = (
            *[each.fp32_precision for each in _ROUND_TO_TF32],
            *map(Tensor.data_ptr, map(args.__getitem__, self._plain)),
            *map(_serial_of, map(args.__getitem__, self._packed)),
        )
        varying = [args[place] for place in self._varying]
        shapes = tuple(
            [(each.shape, each.stride()) if isinstance(each, Tensor) else each for each in varying]
        )
        with self._lock, torch.cuda.device(self._device.index):
            self._follow_stream()
            if (known := self._graphs.get(weights)) is None:
                if len(self._graphs) >= _MOST_WEIGHT_SETS:
                    del self._graphs[next(iter(self._graphs))]
                known = self._graphs[weights] = {}
            if captured := known.get(shapes):
                return self._replay(captured, args)
            graphs = {key: graph for key, graph in known.items() if graph}
            if shapes in known and len(graphs) < _MOST_SHAPES:
                output, known[shapes] = self._run_and_capture(args)
                return output
            self._graphs[weights] = (known if len(known) < _MOST_SHAPES_SEEN else graphs) | {shapes: None}
        return self._function(*args)

    def _follow_stream(self) -> None:
        """The graphs share memory, so a caller on another stream waits for the last one."""
        if streams.current_stream(self._device.index) != self._stream.cuda_stream:
            before, self._stream = self._stream, torch.cuda.current_stream()
            self._stream.wait_stream(before)

    def _replay(self, captured: "_Captured", args: Sequence[Any]) -> Any:
        _copy(self._copied, args, captured.inputs)
        captured.graph.replay()
        _copy(self._written, captured.inputs, args)
        return captured.outputs(args)

    def _run_and_capture(self, args: Sequence[Any]) -> tuple[Any, "_Captured | None"]:
        """The call itself warms the capture's stream and this thread up. Capturing runs nothing."""
        stream, caller = capture_stream(self._device), torch.cuda.current_stream()
        with torch.inference_mode(False):
            inputs = {place: _blank_like(args[place]) for place in self._copied}
        static = [inputs.get(place, each) for place, each in enumerate(args)]
        # The graphs never run at once and their outputs are copied out, so they can share their workspace.
        pool = next(
            (each.graph.pool() for known in self._graphs.values() for each in known.values() if each), None
        )
        with capturing_alone, torch.no_grad():
            _copy(self._copied, args, inputs)
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                result = self._function(*static)
            stream.synchronize()
            _copy(self._written, inputs, args)
            output = _Outputs(result, static)(args)
            caller.synchronize()
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.stream(stream), capturing(graph, pool):
                    result = self._function(*static)
            except RuntimeError as error:
                self._on_failure(str(error).splitlines()[0])
                return output, None
        return output, _Captured(graph, inputs, _Outputs(result, static))


class _Outputs:
    """Copies a graph's results out, so that they share memory with each other and the inputs as they did."""

    def __init__(self, results: Sequence[Any], args: Sequence[Any]) -> None:
        inputs = {
            memory_of(each): place
            for place, each in enumerate(args)
            if type(each) is not PackedWeight and isinstance(each, Tensor)
        }
        memories = [memory_of(each) if isinstance(each, Tensor) else None for each in results]
        self._results = list(results)
        self._views = {
            index: (inputs[memory], results[index].storage_offset() - args[inputs[memory]].storage_offset())
            for index, memory in enumerate(memories)
            if memory in inputs
        }
        self._alone = {
            index
            for index, memory in enumerate(memories)
            if memory
            and memories.count(memory) == 1
            and 0 not in results[index].stride()
            and results[index].nbytes == results[index].untyped_storage().nbytes()
        }

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        outputs, copies = [], dict[int, Any]()
        for index, result in enumerate(self._results):
            if index in self._views:
                place, offset = self._views[index]
                result = _on(args[place].untyped_storage(), result, args[place].storage_offset() + offset)
            elif index in self._alone:
                result = _blank_like(result).copy_(result)
            elif isinstance(result, Tensor) and not isinstance(result, PackedWeight):
                if (memory := memory_of(result)) not in copies:
                    copies[memory] = result.untyped_storage().clone()
                result = _on(copies[memory], result, result.storage_offset())
            outputs.append(result)
        return outputs


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
    outputs: _Outputs


def _on(memory: Any, like: Tensor, offset: Any) -> Tensor:
    return like.new_empty(0).set_(memory, offset, like.shape, like.stride())


def _blank_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(places: Sequence[int], sources: Any, targets: Any) -> None:
    for place in places:
        _distinct(targets[place]).copy_(_distinct(sources[place]))


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, to which nothing can be copied."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor
