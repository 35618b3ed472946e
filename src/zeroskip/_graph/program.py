"""Runs one captured graph: as it was rewritten, through Inductor, and as a CUDA graph."""

import logging
import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from zeroskip._graph import vocabulary
from zeroskip._graph.replay import Replay
from zeroskip._graph.rewriting import packed_steps, rewrite
from zeroskip._graph.simplification import is_rewritable, simplified, switches_grad_mode
from zeroskip._graph.vocabulary import name_of, spec_of
from zeroskip._progress import track
from zeroskip._runtime.dynamo import compile_with_inductor, is_module_state, memory_of, value_of
from zeroskip._runtime.subclass import tree_leaves

_LIBRARY_CALLS = ("linear", "conv2d", "matmul", "bmm", "addmm", "round_map", "scaled_dot_product_attention")
# For an op between the layers: its fixed microseconds, and the bytes that memory moves in one. Then the
# microseconds of such ops from which Inductor is worth the up to a minute that it takes.
_GLUE = {"cuda": (2.0, 3e6, 20.0), "cpu": (1.0, 1e4, 300.0)}

_log = logging.getLogger(__name__)


class Mode(NamedTuple):
    compiles: bool = False
    replays: bool = False


def gains_by_compiling(graph: Graph, fused: Collection[Node]) -> bool:
    """Whether the ops outside `fused`, which Inductor could merge, are estimated to take long enough."""
    shares = []
    for node in graph.nodes:
        spec, value = spec_of(node), value_of(node)
        if spec is None or value is None or node in fused or not node.op.startswith("call"):
            continue
        sources = [value_of(each) for each in node.all_input_nodes if spec_of(each)]
        is_view = any(each is not None and memory_of(each) == memory_of(value) for each in sources)
        if name_of(node) not in _LIBRARY_CALLS and (vocabulary.is_in_place(node) or not is_view):
            fixed, rate, enough = _GLUE.get(spec.device.type, (0.0, math.inf, 1.0))
            shares.append((fixed + 2 * math.prod(spec.shape) * spec.dtype.itemsize / rate) / enough)
    return len(shares) > 2 and sum(shares) >= 1


class Program:
    """It holds no weight, so it serves every model that passes its guards."""

    def __init__(self, module: GraphModule, notes: list[str]) -> None:
        self._notes, self.module, self._lock = notes, module, threading.Lock()
        self._compiled: Callable[..., Any] | None = None
        self._replays: dict[bool, Replay] = {}
        self._is_worth_compiling = False
        self._written: list[int] = []
        self._why_no_replay: str | None = (
            "gradients flow through it, or it changes streams or shapes in place"
        )
        if is_rewritable(module.graph):
            graph = simplified(module.graph)
            inputs = list(graph.find_nodes(op="placeholder"))
            self._written = [place for place, node in enumerate(inputs) if node.meta.get("is_written")]
            self._state = [place for place, node in enumerate(inputs) if is_module_state(node)]
            self._why_no_replay = _why_no_replay(graph)
            fused = {node for step in packed_steps(graph) for node in step.nodes}
            self._is_worth_compiling = gains_by_compiling(graph, fused)
            rewrite(graph)
            for node in graph.nodes:
                node.meta = {}
            self.module = GraphModule(module, graph)
        self._function = self.module.forward

    def run(self, mode: Mode, args: Sequence[Any]) -> Any:
        if mode == (False, False) or (self._written and self._writes_shared_memory(args)):
            return self._function(*args)
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if mode.compiles and self._compiled is None and self._is_worth_compiling and not is_capturing:
            self._compile(args)
        function = (mode.compiles and self._compiled) or self._function
        if not mode.replays or is_capturing:
            return function(*args)
        if self._why_no_replay:
            self._give_up(self._why_no_replay)
            return function(*args)
        if (replay := self._replays.get(mode.compiles)) is None:
            replay = self._replays[mode.compiles] = Replay(
                function, args, self._state, self._written, self._give_up
            )
        return replay(args)

    @property
    def compiles_well(self) -> bool:
        return self._compiled is not self._function

    @property
    def may_replay(self) -> bool:
        return self._why_no_replay is None

    def forget_graphs(self) -> None:
        self._replays.clear()

    def _writes_shared_memory(self, args: Sequence[Any]) -> bool:
        """Compiled and replayed code take their inputs to be apart."""
        memories = [memory_of(each) if isinstance(each, Tensor) else None for each in args]
        return any(memories.count(memories[place]) > 1 for place in self._written)

    def _compile(self, args: Sequence[Any]) -> None:
        with self._lock:
            for _ in track([None] if self._compiled is None else [], "Compiling the rest of the model"):
                _log.info("Compiling %d ops with Inductor", len(self.module.graph.nodes))
                try:
                    self._compiled = compile_with_inductor(self.module, args)
                except Exception as error:  # It has no one type for a missing compiler or an unknown op.
                    self._compiled = self._function
                    _log.debug("Inductor failed", exc_info=True)
                    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
                    self._note(f"The ops between the layers are not compiled: {cause[:200]}")

    def _give_up(self, cause: str) -> None:
        self._why_no_replay = cause
        self._note(f"Part of it runs without a CUDA graph: {cause}.")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            _log.info("%s", text)
            self._notes.append(text)


def _why_no_replay(graph: Graph) -> str | None:
    values = [
        each for node in graph.nodes for each in tree_leaves(value_of(node)) if isinstance(each, Tensor)
    ]
    if len({each.device for each in values}) != 1 or not values[0].is_cuda:
        return "its tensors are not all on one GPU"
    if not any(map(spec_of, graph.find_nodes(op="placeholder"))):
        return "it reads no tensor"
    if any(each.layout != torch.strided or each.is_nested for each in values):
        return "it has sparse or nested tensors"
    # A custom op may run Python, and `as_strided` may read beyond the copy of an input.
    for node in graph.nodes:
        is_custom = str(getattr(node.target, "__module__", "")).startswith("torch._ops.") and not name_of(
            node
        )
        is_foreign = is_custom and "zeroskip" not in str(node.target)
        if is_foreign or name_of(node) == "as_strided" or switches_grad_mode(node):
            return f"it calls {node.target}"
    return None
