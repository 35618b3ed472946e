"""Traces one call of a module with torch.fx, and accepts the graph only if it does what the module does."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from zeroskip._graph import vocabulary
from zeroskip._graph.agreement import relative_error, repeatable
from zeroskip._graph.specs import Spec
from zeroskip._model.layers import layer_kind
from zeroskip._nn.affine import normalize
from zeroskip._nn.packed import PackedLayer
from zeroskip._nn.region import TensorSlot
from zeroskip._nn.replay import CONSTANTS, copied

Arguments = Mapping[int | str, Any]
"""A call's arguments, by position or keyword."""

# fx patches nn.Module for the whole process while it traces.
_tracing_alone = threading.Lock()


@dataclass(eq=False)
class Trace:
    name: str
    """Of the module in the model. The graph's targets are relative to it."""
    method: str
    slots: dict[int | str, Any]
    graph: fx.Graph
    inlined: list[str]
    """The modules whose code is in the graph."""
    reached: list[str]
    """Those, and the modules without hooks that it called when it was traced."""

    def qualified(self, target: Any) -> str:
        return f"{self.name}.{target}" if self.name else str(target)


def holds_layers(module: nn.Module) -> bool:
    return any(layer_kind(each) for each in module.modules())


def is_traceable_call(arguments: Arguments) -> bool:
    """Other objects, such as a cache of keys and values, could change or steer the code unseen."""
    tensors = [value for value in arguments.values() if not isinstance(value, CONSTANTS)]
    return bool(tensors) and all(type(value) is Tensor and not value.is_nested for value in tensors)


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*(value for key, value in arguments.items() if isinstance(key, int)), **keywords)


def trace(
    name: str, module: nn.Module, method: str, arguments: Arguments, is_hooked: Callable[[nn.Module], bool]
) -> Trace | None:
    """The graph of this call, with no values on its nodes yet. None where fx cannot follow the code."""
    opaque: set[type] = set()
    while True:
        tracer = _Tracer(method, arguments, is_hooked, opaque)
        try:
            with _tracing_alone, _weights_as_parameters(module), _state_kept(module):
                graph = tracer.trace(module)
            break
        except Exception:  # The model's own code can raise anything when it meets a proxy.
            culprit = next((each for each in tracer.inside if not holds_layers(each)), None)
            if culprit is None or type(culprit) in opaque:
                return None
            opaque.add(type(culprit))
    for node in graph.nodes:
        node.type = None
        if node.op == "call_module":
            callee = module.get_submodule(node.target)
            node.meta["module"] = None if is_hooked(callee) else callee
            node.meta["in_place"] = getattr(callee, "inplace", False) is True
    constants = tree_leaves([(list(node.args), dict(node.kwargs)) for node in graph.nodes])
    is_tied_down = any(isinstance(constant, torch.dtype | torch.device) for constant in constants)
    slots = {
        key: TensorSlot(value.ndim, (value.dtype, value.device) if is_tied_down else None)
        if isinstance(value, Tensor)
        else value
        for key, value in arguments.items()
    }
    called = [node.target for node in graph.nodes if vocabulary.module_of(node) is not None]
    return Trace(name, method, slots, graph, list(tracer.inlined), [*tracer.inlined, *called])


def confirm(found: Trace, module: nn.Module, arguments: Arguments) -> bool:
    """Runs the graph, notes each node's tensor, and compares the results with the module's own."""
    ours, theirs = copied(dict(arguments)), copied(dict(arguments))
    if not _simplify(found.graph):
        return False
    try:
        with repeatable():
            tensors = [value for value in ours.values() if isinstance(value, Tensor)]
            result = _Observer(module, graph=found.graph).run(*tensors)
        with repeatable():
            expected = call_with(getattr(type(module), found.method).__get__(module), theirs)
    except Exception:
        return False
    changes_a_view = any(
        vocabulary.is_in_place(node) and node.args[0].meta.get("is_view") for node in found.graph.nodes
    )
    # The arguments are compared too, since fx turns `x += y` into `x = x + y`.
    return (
        not changes_a_view
        and _is_plain(expected)
        and relative_error((result, ours), (expected, theirs)) < 2e-3
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Tensor, *CONSTANTS))


def _simplify(graph: fx.Graph) -> bool:
    """Drops what does nothing, and has later nodes read an in-place op's result. False if state changes."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        source = vocabulary.input_of(node)
        if vocabulary.is_identity(node) and isinstance(source, fx.Node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif "out" in node.kwargs:
            return False
        elif vocabulary.is_in_place(node):
            if not isinstance(source, fx.Node) or source.op == "get_attr":
                return False
            for user in list(source.users):
                if order[user] > order[node]:
                    user.replace_input_with(source, node)
    return True


class _Observer(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            node.meta["spec"] = Spec.of(value)
            inputs = [self.env[each] for each in node.all_input_nodes]
            node.meta["is_view"] = not vocabulary.is_in_place(node) and any(
                type(each) is Tensor and _memory(each) == _memory(value) for each in inputs
            )
        return value


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self, method: str, arguments: Arguments, is_hooked: Callable[[nn.Module], bool], opaque: set[type]
    ) -> None:
        super().__init__()
        self.traced_func_name = method
        self._thread, self._autocast_depth = threading.get_ident(), _autocast_depth()
        self._arguments, self._is_hooked, self._opaque = arguments, is_hooked, opaque
        self.inside: list[nn.Module] = []
        """The modules being traced through. After a failure, those that it happened in."""
        self.inlined: dict[str, None] = {}

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        arguments = {
            key: self.create_proxy("placeholder", f"tensor_{key}", (), {})
            if isinstance(value, Tensor)
            else value
            for key, value in self._arguments.items()
        }
        return lambda: call_with(root_fn.__get__(self.root), arguments), []

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _autocast_depth() != self._autocast_depth:
            raise fx.proxy.TraceError("a graph would lose the autocast block")
        return super().create_node(*args, **kwargs)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return (
            super().is_leaf_module(module, name)
            or layer_kind(module) is not None
            or isinstance(module, nn.modules.batchnorm._BatchNorm)
            or vocabulary.is_known_activation(module)
            or self._is_hooked(module)
            or type(module) in self._opaque
        )

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        name = self.path_of_module(module)
        if self._is_norm_with_activation(module) and len(args) == 1:
            self.inlined[name] = None
            parts: Any = module
            return parts.act(parts.drop(self.create_proxy("call_function", normalize, (module, args[0]), {})))
        if self.is_leaf_module(module, name):
            return super().call_module(module, forward, args, kwargs)
        self.inlined[name] = None
        self.inside.append(module)
        result = super().call_module(module, forward, args, kwargs)
        self.inside.pop()
        return result

    def getattr(self, name: str, value: Any, cache: dict[str, Any]) -> Any:
        return super().getattr(name, value, cache) if threading.get_ident() == self._thread else value

    def _is_norm_with_activation(self, module: nn.Module) -> bool:
        is_known = vocabulary.library_name(module) == "timm.BatchNormAct2d"
        return is_known and vocabulary.has_statistics(module) and not self._is_hooked(module)


@contextmanager
def _weights_as_parameters(root: nn.Module) -> Iterator[None]:
    """So that code which reads a packed layer's weight is traced as it would be for a dense layer."""
    layers = [module for module in root.modules() if isinstance(module, PackedLayer)]
    for layer in layers:
        layer._parameters["weight"] = nn.Parameter(torch.empty(layer.weight.shape, device="meta"))
    try:
        yield
    finally:
        for layer in layers:
            del layer._parameters["weight"]


@contextmanager
def _state_kept(root: nn.Module) -> Iterator[None]:
    """Undoes whatever the code stores on its modules, and raises then: a graph would not store it."""
    tables: list[Any] = [vars(module) for module in root.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in (list, dict)]
    before = [copy.copy(table) for table in tables]
    changed = False
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            if _identities(table) != _identities(old):
                changed = True
                table.clear()
                table.update(old) if isinstance(table, dict) else table.extend(old)
    if changed:
        raise fx.proxy.TraceError("the code stores values on its modules")


def _identities(table: Any) -> list[int]:
    return list(map(id, table.values() if isinstance(table, dict) else table))
