"""One pass of a model over a fixed number of tokens: recorded, fused, and on a GPU captured."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from zeroskip._graph.rewriting import rewrite
from zeroskip._graph.simplification import is_rewritable, simplified
from zeroskip._graph.vocabulary import is_own, name_of, written_by
from zeroskip._llm.attention import Twin, cached_attention
from zeroskip._llm.errors import Unsupported
from zeroskip._llm.rotary import fuse_rotary
from zeroskip._llm.sketching import Sketching
from zeroskip._ops.cached_attention import KeyValueCache
from zeroskip._ops.plain_linear import plain_linear
from zeroskip._runtime.dynamo import value_of
from zeroskip._runtime.graphs import as_graph
from zeroskip._runtime.recording import record

_INDEXING = ("getitem", "index_select", "index_add", "gather", "scatter", "scatter_add")


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class Pass:
    """It holds no weight. A step gives logits and advances its positions; a prompt pass fills the cache."""

    def __init__(
        self, twin: Twin, cache: KeyValueCache, inputs: Tensor, pool: Any, *, is_step: bool, checks_ops: bool
    ) -> None:
        """Each run reads its tokens from `inputs[0]`, and their positions from `inputs[1]`."""
        self.inputs = inputs
        self._rows = inputs[:1], inputs[1:]
        state = _state_of(twin.model)

        def forward(ids: Tensor, positions: Tensor) -> Tensor:
            attention = cached_attention(cache, positions if is_step else None)
            return twin.logits(ids, positions, attention, of_last=not is_step)

        with Sketching():
            graph, used = record(forward, self._rows, state.values(), checks_ops=checks_ops)
        names = {id(tensor): name for name, tensor in state.items()}
        self._names = [names[id(tensor)] for tensor in used]
        self._function = _fused(graph, is_step, inputs.is_cpu)
        self._replay: Callable[[], Any] | None = None
        run = self.bound(twin.model)
        if inputs.is_cuda:
            self._replay = as_graph(run, inputs.device, pool)
        else:
            run()  # Has the layers plan this size.

    def bound(self, model: nn.Module) -> Callable[[], Any]:
        """Runs it on the model's tensors."""
        if self._replay is not None:
            return self._replay
        return partial(self._function, *self._rows, *map(_state_of(model).__getitem__, self._names))


def _check_places(graph: Graph) -> None:
    """A token's place in a pass may pick rows. It is not its position, so nothing is computed from it."""
    tokens = value_of(next(iter(graph.nodes))).numel()
    places = [node for node in graph.nodes if name_of(node) == "arange" and value_of(node).numel() == tokens]
    for node in places:
        if not (isinstance(value := value_of(node), Tensor) and value.is_floating_point()):
            places += [user for user in node.users if user not in places]
        elif name_of(node) not in _INDEXING:
            raise Unsupported("it counts its tokens itself, and does not read position_ids")


def _fused(graph: Graph, is_step: bool, is_on_cpu: bool) -> Callable[..., Any]:
    if not is_rewritable(graph):
        raise Unsupported("it changes streams, or shapes in place")
    (output,) = graph.find_nodes(op="output")
    output.args = output.args if is_step else (None,)
    graph = simplified(graph)
    for node in graph.nodes:
        if is_own(node) and "at" in node.kwargs:
            fuse_rotary(node)
    for node in reversed(graph.nodes):
        if node.op.startswith("call") and not (node.users or "at" in node.kwargs or written_by(node)):
            graph.erase_node(node)
    if not is_step:
        _check_places(graph)
    rewrite(graph)
    if is_step and is_on_cpu:
        for node in graph.find_nodes(op="call_function", target=nn.functional.linear):
            node.target = plain_linear
    if is_step:
        with graph.inserting_before(graph.output_node()):
            graph.call_method("add_", (graph.find_nodes(op="placeholder")[1], 1))
    for node in graph.nodes:
        node.meta = {}
    return GraphModule(nn.Module(), graph).forward
