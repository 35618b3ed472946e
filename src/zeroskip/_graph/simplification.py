"""Brings Dynamo's graph to one spelling of each thing, and finds what changes memory in place."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from zeroskip._graph import vocabulary
from zeroskip._graph.attention_masks import simplify_masks
from zeroskip._graph.specs import Spec
from zeroskip._graph.tokenwise import fuse_norms_and_gates
from zeroskip._graph.vocabulary import argument, input_of, name_of, spec_of
from zeroskip._runtime.dynamo import copy_graph, is_module_state, memory_of, value_of

_X, _SLOPE = object(), math.sqrt(2 / math.pi)
_TANH_GELUS = [
    ("mul", ("mul", 0.5, _X), ("add", 1.0, ("tanh", cubic)))
    for cubic in (
        ("mul", _SLOPE, ("add", _X, ("mul", 0.044715, ("pow", _X, 3.0)))),
        ("mul", ("mul", _SLOPE, _X), ("add", 1.0, ("mul", ("mul", 0.044715, _X), _X))),
    )
]
_RESHAPE_IN_PLACE = (
    "squeeze",
    "unsqueeze",
    "transpose",
    "t",
    "swapaxes",
    "swapdims",
    "resize",
    "set",
    "as_strided",
)


def simplified(graph: Graph) -> Graph:
    """A copy that computes the same. Its nodes have `spec`, and `is_changed` where that is so."""
    graph = copy_graph(graph)
    for node in graph.nodes:
        node.meta["spec"] = Spec.traced(value_of(node))
    for node in list(graph.nodes):
        for rule in (
            _drop_idle_dropout,
            _drop_idle_cast,
            _skip_idle_pool,
            _follow_in_place,
            _as_gelu,
            _as_linear,
            _open_attention,
        ):
            if rule(node):
                break
    fuse_norms_and_gates(graph)
    _mark_changed(graph)
    simplify_masks(graph)
    return graph


def drop_idle_grad_modes(module: GraphModule) -> None:
    """A block under `no_grad` does nothing where no gradient flows. In place."""
    switches = [node for node in module.graph.nodes if switches_grad_mode(node)]
    learns = any(getattr(value_of(node), "requires_grad", False) for node in module.graph.nodes)
    if switches and not learns and switches[-1].args == (torch.is_grad_enabled(),):
        for node in switches:
            module.graph.erase_node(node)
        module.recompile()


def switches_grad_mode(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "_set_grad_enabled"


def is_rewritable(graph: Graph) -> bool:
    """Not where gradients flow, where streams change, or where a tensor changes its shape in place."""
    return not any(
        getattr(value_of(node), "grad_fn", None) is not None
        or "stream" in str(node.target).lower()
        or (name_of(node) in _RESHAPE_IN_PLACE and vocabulary.is_in_place(node))
        for node in graph.nodes
        if node.op.startswith("call")
    )


def transposed_input(node: Any) -> Node | None:
    """The matrix among the graph's inputs that this node transposes."""
    name = node.args[1] if name_of(node) == "getattr" else name_of(node)
    if name not in ("t", "T", "mT", "transpose", "permute", "numpy_T"):
        return None
    source = input_of(node)
    before, after = spec_of(source), spec_of(node)
    if before is None or after is None or len(before.shape) != 2 or source.op != "placeholder":
        return None
    is_reversed = (after.shape, after.strides) == (before.shape[::-1], before.strides[::-1])
    return source if is_reversed and after != before else None


def _drop_idle_dropout(node: Node) -> bool:
    is_dropout = name_of(node) in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
    if is_idle := is_dropout and argument(node, 2, "training") is False and spec_of(node) is not None:
        node.replace_all_uses_with(input_of(node))
        node.graph.erase_node(node)
    return is_idle


def _drop_idle_cast(node: Node) -> bool:
    if is_idle := vocabulary.is_cast(node) and spec_of(input_of(node)) == spec_of(node):
        node.replace_all_uses_with(input_of(node))
        node.graph.erase_node(node)
    return is_idle


def _skip_idle_pool(node: Node) -> bool:
    """VGG and AlexNet pool adaptively to the size that they have already, which PyTorch does slowly."""
    if name_of(node) != "adaptive_avg_pool2d" or spec_of(node) is None:
        return False
    x = input_of(node)
    is_static = all(type(size) is int for each in (x, node) for size in value_of(each).shape[-2:])
    if is_idle := is_static and spec_of(x) == spec_of(node):
        _replace([node], _before(node, torch.clone, x))
    return is_idle


def _follow_in_place(node: Node) -> bool:
    """Later readers of its argument read its result instead, which is the same tensor."""
    source = input_of(node)
    if vocabulary.is_in_place(node) and vocabulary.is_elementwise(node) and spec_of(source):
        source.replace_all_uses_with(node, lambda user: user > node)
    return False


def _as_gelu(node: Node) -> bool:
    """GPT-2, T5 and BLOOM write the formula out."""
    for pattern in _TANH_GELUS if name_of(node) == "mul" else ():
        inputs: set[Any] = set()
        inner = _matched(node, pattern, inputs)
        if not inner or len(inputs) != 1 or any(len(each.users) > 1 for each in inner[1:]):
            continue
        if spec_of(x := inputs.pop()) == spec_of(node) and not vocabulary.anything_writes(min(inner), node):
            _replace(sorted(inner), _before(node, F.gelu, x, approximate="tanh"))
            return True
    return False


def _matched(value: Any, pattern: Any, inputs: set[Any]) -> list[Node] | None:
    """The nodes that compute the pattern, or None. Whatever stands for `_X` is added to `inputs`."""
    if pattern is _X:
        inputs.add(value)
        return [] if spec_of(value) else None
    if not isinstance(pattern, tuple):
        return [] if vocabulary.is_number(value) and math.isclose(value, pattern, rel_tol=1e-7) else None
    name, *parts = pattern
    if (
        name_of(value) != name
        or value.kwargs
        or len(value.args) != len(parts)
        or vocabulary.is_in_place(value)
    ):
        return None
    for operands in (value.args, value.args[::-1])[: 1 + (name in ("add", "mul"))]:
        own: set[Any] = set()
        found = [_matched(operand, part, own) for operand, part in zip(operands, parts, strict=True)]
        if None not in found and len(own) <= 1:
            inputs |= own
            return [value, *(node for nodes in found for node in nodes or ())]
    return None


def _as_linear(node: Node) -> bool:
    """Falcon multiplies by the transposed weight, and GPT-2 calls `addmm` between two views."""
    if name_of(node) in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        weight = None if vocabulary.is_in_place(node) else transposed_input(node.args[1])
        if weight is not None:
            _replace([node], _before(node, F.linear, node.args[0], weight))
        return weight is not None
    product: Any = input_of(node) if name_of(node) == "view" else None
    if (
        name_of(product) != "addmm"
        or product.kwargs
        or len(product.users) > 1
        or vocabulary.is_in_place(product)
    ):
        return False
    bias, flat, weight = product.args
    x = input_of(flat) if name_of(flat) == "view" else None
    if (
        not all(map(spec_of, (x, bias, weight, node)))
        or weight.op != "placeholder"
        or value_of(bias).ndim != 1
    ):
        return False
    # As text, since comparing symbolic sizes would tie the graph to them.
    if str(value_of(x).shape[:-1]) != str(value_of(node).shape[:-1]) or vocabulary.anything_writes(
        product, node
    ):
        return False
    if value_of(flat).shape[-1] != value_of(x).shape[-1]:
        return False
    turned = _before(node, torch.t, weight)
    turned.meta = {"spec": weight.meta["spec"].transposed()}
    _replace([product, node], _before(node, F.linear, x, turned, bias))
    return True


def _open_attention(node: Node) -> bool:
    """nn.MultiheadAttention is one node, which hides its output projection and copies q, k and v."""
    if name_of(node) != "multi_head_attention_forward" or len(node.args) != 13:
        return False
    x, key, value, _, heads, in_weight, in_bias, *extras, dropout, weight, bias = node.args
    options = {"need_weights": True, "training": True} | node.kwargs
    options["training"] = options["training"] and dropout
    is_plain = not any(extras) and not any(
        on for name, on in options.items() if name != "average_attn_weights"
    )
    used = [user for user in node.users if user.users]
    if not (is_plain and x is key is value and [user.args[1:] for user in used] == [(0,)]):
        return False
    tokens, batch, *rest = (y := used[0].meta["spec"]).shape
    if not rest:
        return False
    joint = _before(node, F.linear, turned := _before(node, torch.transpose, x, 0, 1), in_weight, in_bias)
    turned.meta = {"spec": (source := node.all_input_nodes[0].meta["spec"]).transposed()}
    joint.meta = {"spec": y.resized((batch, tokens, 3 * source.shape[-1]), "standard", True)}
    mixed = _before(node, self_attention, joint, heads)
    projected = _before(node, F.linear, mixed, weight, bias)
    for each in (mixed, projected):
        each.meta = {"spec": y.resized((batch, tokens, *rest), "standard", True)}
    unused = [user for user in node.users if not user.users]
    _replace([node, *unused, *used], _before(node, _tokens_first, projected))
    return True


def self_attention(projected: Tensor, heads: int) -> Tensor:
    """Between the two projections, with the batch first."""
    query, key, value = projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _tokens_first(y: Tensor) -> Tensor:
    return y.transpose(0, 1).contiguous()


def _before(node: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args, kwargs)


def _replace(nodes: list[Node], result: Node) -> None:
    result.meta = nodes[-1].meta
    replace_nodes(nodes, result)


def replace_nodes(nodes: list[Node], result: Node) -> None:
    """`result` takes the place of the last, and views that only these read go with them."""
    nodes[-1].replace_all_uses_with(result)
    for node in reversed(nodes):
        sources = [each for each in node.all_input_nodes if each not in nodes]
        node.graph.erase_node(node)
        for source in sources:
            if not source.users and (name_of(source) == "view" or transposed_input(source)):
                source.graph.erase_node(source)


def _mark_changed(graph: Graph) -> None:
    """A change in place is harmless if it is made to a new tensor that nothing else reads."""
    memories = {
        node: memory_of(value)
        for node in graph.nodes
        if isinstance(value := value_of(node), Tensor) and spec_of(node)
    }
    seen, changed, fresh = set[int](), set[int](), set[Node]()
    for node in graph.nodes:
        for target in (
            vocabulary.written_by(node) if node.target not in (self_attention, _tokens_first) else ()
        ):
            readers = [user for user in target.users if not vocabulary.reads_only_metadata(user)]
            if target in fresh and readers == [node] and vocabulary.is_in_place(node):
                fresh.add(node)
            elif target in memories:
                changed.add(memories[target])
        if node in memories and memories[node] not in seen and node.op.startswith("call"):
            fresh.add(node)
        seen.add(memories.get(node, 0))
    for node, memory in memories.items():
        node.meta["is_written"] = node.meta["is_changed"] = memory in changed
    # No guard tells whether two inputs share memory.
    inputs = [node for node in memories if node.op == "placeholder" and not is_module_state(node)]
    if any(memories[node] in changed for node in memories if node.op == "placeholder"):
        shared = {memories[node] for node in inputs}
        for node, memory in memories.items():
            node.meta["is_changed"] |= memory in shared
