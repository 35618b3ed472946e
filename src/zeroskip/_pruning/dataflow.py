"""What feeds and what follows each layer, learnt by watching one batch run."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from zeroskip._errors import ZeroskipError
from zeroskip._model.batches import tensors_in
from zeroskip._model.layers import Layer
from zeroskip._model.operations import ELEMENTWISE
from zeroskip._pruning.stage import Norm, Operation, Site, Stage
from zeroskip._pruning.stepping import Run

_COPIES = {"dropout", "dropout2d", "contiguous", "clone", "to", "float", "type_as"}
_RESHAPES = {"view", "reshape"}
SUMS = {"add", "iadd", "radd"}
_PICKS = {"getitem", "index_select", "masked_select"}
_PLACEMENTS = {"index_add", "index_put", "scatter", "scatter_add"}
_POOLS = {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"}
_REORDERED = ("linear", "gpt2_conv1d", "conv2d")
_ELEMENTWISE = {*ELEMENTWISE, "imul", "rmul", *SUMS, *_COPIES}
_MOST_REPEATED = 16
"""Sampling all the calls of a layer takes a pass over the data for that layer alone."""

Mark = tuple[Site | None, int, str]
"""Finds an operation again in another run: the last site before it, the operations since, and its name."""


class Marker:
    """Gives the marks of one run's operations, which it must see in order. It may see one twice."""

    def __init__(self, mark: Mark = (None, 0, "")) -> None:
        self.mark = mark
        self._last: Operation | None = None

    def see(self, operation: Operation) -> Mark:
        if operation is not self._last:
            site, since = (operation.site, 0) if operation.site else (self.mark[0], self.mark[1] + 1)
            self.mark, self._last = (site, since, operation.name), operation
        return self.mark


@dataclass(eq=False)
class Node:
    """One operation. An input that no operation made, such as a constant, is None."""

    index: int
    name: str
    mark: Mark
    site: Site | None
    inputs: list["Node | None"]
    weights: list[Tensor]
    has_options: bool
    shape: tuple[int, ...] = ()
    users: list["Node | None"] = field(default_factory=list)
    """None stands for the model's output."""
    reads: Any = None
    """For a layer: the node that made its input. One of the model's own inputs gets a node for this."""

    def __post_init__(self) -> None:
        sources = [node for node in self.inputs if node is not None]
        self.follows_layer: bool = self.site is not None or any(node.follows_layer for node in sources)
        self.depth: int = isinstance(self.site, Layer) + max((node.depth for node in sources), default=0)
        """The most layers on a path that ends here."""
        picks = self.name in _PICKS and len(sources) > 1 and sources[0].follows_layer
        inherits = self.name not in _PLACEMENTS and any(node.is_routed for node in sources)
        self.is_routed: bool = picks or inherits
        """Whether its rows were picked by the data, as the tokens of an expert are."""

    @property
    def original(self) -> "Node":
        """The node that it is a copy or a cast of, or else itself."""
        source = self.inputs[0] if self.name in _COPIES and self.inputs else None
        return self if source is None else source.original


@dataclass
class ModuleCall:
    """The one call of a module, with the nodes of its first argument and of its result."""

    path: str
    input: Node | None
    start: int
    stop: int = 0
    output: Node | None = None

    def holds(self, node: Node) -> bool:
        return self.start <= node.index < self.stop


@dataclass(frozen=True)
class Tail:
    """What a layer's output goes through, in this order, before anything else sees it."""

    end: Mark | None = None
    """The last of these operations."""
    norm: Norm | None = None
    residual: Mark | None = None
    """The operation whose result is added, where that result exists before the layer runs."""
    is_routed: bool = False
    calls: int = 1
    """More than one if all its calls are sampled, as for a recurrent cell."""


@dataclass(frozen=True)
class Feeders:
    """All that must be reordered along with a layer's input channels."""

    layers: list[Layer]
    vectors: list[Tensor]
    """Their biases, and the tensors of the BatchNorms on the way."""


class Dataflow:
    def __init__(self, stage: Stage, batch: Any, with_modules: bool = False):
        self.calls: dict[Site, list[Node]] = {}
        """In the order of first use."""
        self._uses: Counter[int] = Counter()
        makers, marker = WeakTensorKeyDictionary(), Marker()
        watch = _ModuleWatch(makers)
        with watch.hooks(stage.model) if with_modules else ExitStack(), Run(stage, batch, {}) as run:
            for index, operation in enumerate(run.operations()):
                tensors = list(tensors_in((operation.args, operation.kwargs)))
                weights = [tensor for tensor in tensors if id(tensor) in stage.tensors]
                inputs = [makers.get(tensor) for tensor in tensors if id(tensor) not in stage.tensors]
                name, mark = operation.name.strip("_"), marker.see(operation)
                node = Node(index, name, mark, operation.site, inputs, weights, bool(operation.kwargs))
                watch.see(node, operation, tensors)
                results = _results(run)
                self._record(node, is_use=bool(results) or name != "get")  # Not reading the device, say.
                for result in results:
                    makers[result], node.shape = node, () if result.is_nested else tuple(result.shape)
        self.module_calls = watch.single_calls()
        """Inner ones first."""
        for tensor in tensors_in(run.output):
            if tensor in makers:
                makers[tensor].users.append(None)
        idle = [layer for layer in stage.layers if layer not in self.calls]
        unused = [x for x in idle if not x.is_plain or not self._uses[id(x.parameter)]]
        self._idle_widths = {layer.weight.shape[1] for layer in unused}

    def _record(self, node: Node, is_use: bool) -> None:
        if is_use:
            self._uses.update(map(id, node.weights))
        for source in dict.fromkeys(node.inputs):
            if source is not None:
                source.users.append(node)
        if node.site is not None:
            self.calls.setdefault(node.site, []).append(node)

    def order(self) -> list[str]:
        """The names of the layers that ran, by first use."""
        if not (names := [site.name for site in self.calls if isinstance(site, Layer)]):
            raise ZeroskipError(
                "the calibration data reaches none of the model's layers. A `forward` must call the model "
                "that it is given."
            )
        return names

    def runs_once(self, site: Site) -> bool:
        return len(self.calls.get(site, ())) == 1

    def outputs(self, layer: Layer) -> int:
        """How many values the layer computed for the batch that was watched."""
        return sum(math.prod(call.shape) for call in self.calls.get(layer, ()))

    def multiplies(self, layer: Layer) -> int:
        return self.outputs(layer) * layer.weight[0].numel()

    def tail(self, layer: Layer) -> Tail:
        if not self.runs_once(layer) or self.calls[layer][0].is_routed:
            repeated = sum(isinstance(site, Layer) and len(calls) > 1 for site, calls in self.calls.items())
            is_affordable = repeated <= _MOST_REPEATED or layer.kind == "recurrent"
            return Tail(is_routed=True, calls=len(self.calls.get(layer, [None])) if is_affordable else 1)
        start = end = self.calls[layer][0]
        norm = None
        source, user = _next_step(start)
        if user and isinstance(user.site, Norm) and self._is_channel_norm(user, layer):
            norm, end, (source, user) = user.site, user, _next_step(user)
        if user and user.name in SUMS and len(user.inputs) == 2 and not user.has_options:
            other = user.inputs[user.inputs[0] is source]
            if other and other.index < start.index and other.shape == source.shape:
                site = other.mark[0]
                if site is None or self.runs_once(site):
                    return Tail(user.mark, norm, other.mark)
        return Tail(end.mark, norm)

    def feeders(self, layer: Layer) -> Feeders | None:
        """None unless the layer's input is made channel by channel from other layers, for it alone."""
        width = layer.weight.shape[1]
        # A layer that did not run, such as a head for training, may read the same channels.
        if not self._is_private(layer) or width in self._idle_widths:
            return None
        consumer = self.calls[layer][0]
        inside: dict[Node, None] = {}
        waiting = list(consumer.inputs)
        while waiting:
            node = waiting.pop()
            if node is None or not self._keeps_channels(node, layer, width):
                return None
            if node not in inside and not isinstance(node.site, Layer):
                waiting += node.inputs
            inside[node] = None
        passages = {node for node in inside if not isinstance(node.site, Layer)} | {consumer}
        if any(user not in passages for node in inside for user in node.users):
            return None
        layers = [node.site for node in inside if isinstance(node.site, Layer)]
        return Feeders(layers, [tensor for node in inside for tensor in node.weights if tensor.ndim == 1])

    def _is_private(self, layer: Layer) -> bool:
        """Whether the layer is ungrouped, runs once, and is the only user of its weight and bias."""
        calls = self.calls.get(layer, [])
        if layer.kind not in _REORDERED or len(calls) != 1 or layer.groups != 1 or len(calls[0].inputs) != 1:
            return False
        return all(self._uses[id(tensor)] == 1 for tensor in calls[0].weights)

    def _is_channel_norm(self, node: Node, layer: Layer) -> bool:
        on_channels = len(node.shape) == layer.parameter.ndim and node.shape[1] == layer.reshape.shape[0]
        return on_channels and len(node.inputs) == 1 and all(self._uses[id(t)] == 1 for t in node.weights)

    def _keeps_channels(self, node: Node, consumer: Layer, width: int) -> bool:
        is_conv = consumer.kind == "conv2d"
        if len(node.shape) < (4 if is_conv else 1) or node.shape[1 if is_conv else -1] != width:
            return False
        if isinstance(node.site, Layer):
            return self._is_private(node.site) and (node.site.kind == "conv2d") == is_conv
        if node.site is not None:
            return self._is_channel_norm(node, consumer)
        return not node.weights and node.name in _ELEMENTWISE | (_POOLS if is_conv else _RESHAPES)


class _ModuleWatch:
    """Notes which nodes enter and leave each module. Its hooks run in the model's thread, between nodes."""

    def __init__(self, makers: WeakTensorKeyDictionary) -> None:
        self._makers, self._given = makers, WeakTensorKeyDictionary()
        self._count = 0
        self._entered: dict[str, list[ModuleCall]] = {}
        self._left: list[ModuleCall] = []

    def hooks(self, model: nn.Module) -> ExitStack:
        hooks = ExitStack()
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                # Plain functions, which the copies of a model share.
                hooks.enter_context(module.register_forward_pre_hook(self._hook(self._enter, path)))
                hooks.enter_context(module.register_forward_hook(self._hook(self._leave, path)))
        return hooks

    def see(self, node: Node, operation: Operation, tensors: list[Tensor]) -> None:
        self._count = node.index + 1
        for tensor in tensors:
            if tensor in self._given and tensor not in self._makers:
                self._given[tensor].users.append(node)
        if isinstance(node.site, Layer):
            node.reads = self._source(operation.input)

    def single_calls(self) -> list[ModuleCall]:
        return [call for call in self._left if len(self._entered[call.path]) == 1]

    @staticmethod
    def _hook(method: Any, path: str) -> Any:
        return lambda _, *values: method(path, *values)

    def _enter(self, path: str, args: tuple[Any, ...]) -> None:
        call = ModuleCall(path, self._source(args[0]) if args else None, self._count)
        self._entered.setdefault(path, []).append(call)

    def _leave(self, path: str, _: Any, output: Any) -> None:
        call = self._entered[path][-1]
        call.stop, call.output = self._count, self._source(output)
        self._left.append(call)

    def _source(self, tensor: Any) -> Node | None:
        if not isinstance(tensor, Tensor):
            return None
        if tensor not in self._makers and tensor not in self._given:
            shape = () if tensor.is_nested else tuple(tensor.shape)
            self._given[tensor] = Node(-1, "input", (None, 0, ""), None, [], [], False, shape)
        return self._makers.get(tensor) or self._given[tensor]


def _results(run: Run) -> list[Tensor]:
    try:
        return list(tensors_in(run.execute()))
    except Exception:  # The model gets the error when it resumes.
        return []


def _next_step(node: Node) -> tuple[Node, Node | None]:
    """The only operation that computes on this node's result, and the copy or view through which it does."""
    while len(node.users) == 1 and (user := node.users[0]) is not None:
        reshapes = user.name in _RESHAPES and len(node.shape) < 4 and user.shape[-1:] == node.shape[-1:]
        if user.name not in _COPIES and not reshapes:
            return node, user
        node = user
    return node, None
