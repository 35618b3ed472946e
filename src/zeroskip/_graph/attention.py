"""Finds attention that a model writes out as two products and a softmax, and makes it one launch."""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from zeroskip._graph.simplification import replace_nodes
from zeroskip._graph.specs import Spec
from zeroskip._graph.vocabulary import argument, input_of, is_changed, is_number, name_of, spec_of
from zeroskip._kernels.attention import MOST_ADDENDS, MOST_AXES, can_attend
from zeroskip._ops.attention import attention
from zeroskip._runtime.dynamo import value_of


class _Scores(NamedTuple):
    nodes: list[Node]
    """From the product of queries and keys on."""
    scale: float = 1.0
    addends: tuple[tuple[Node, tuple[int, ...]], ...] = ()
    """Each with the shape that the scores have when it is added."""


def fuse_attention(graph: Graph) -> None:
    """In place, on a simplified graph. Sizes that vary are left to PyTorch."""
    for node in list(graph.nodes):
        if (
            _is_product(node)
            and _is_softmax(softmax := node.args[0])
            and (scores := _scores(input_of(softmax)))
        ):
            _fuse(scores, node)


def _fuse(scores: _Scores, last: Any) -> None:
    (query, key), (softmax, value) = scores.nodes[0].args, last.args
    addends, shapes = [each for each, _ in scores.addends], [shape for _, shape in scores.addends]
    operands: list[Any] = [query, key, value, *addends]
    nodes, y = [*scores.nodes, softmax, last], last.meta["spec"]
    specs = [_fixed_spec(each) for each in (*operands, *nodes)]
    if len(addends) > MOST_ADDENDS or any(
        not each or (each.dtype, each.device) != (y.dtype, y.device) for each in specs
    ):
        return
    queries, keys, values = (each.meta["spec"].shape for each in operands[:3])
    has_same_heads = len(queries) > 2 and queries[:-2] == keys[:-2] == values[:-2] == y.shape[:-2]
    if not has_same_heads or softmax.meta["spec"].shape != scores.nodes[0].meta["spec"].shape:
        return
    if can_attend(keys[-1], max(keys[-2], values[-1]), y.dtype, y.device):
        with last.graph.inserting_before(last):
            arguments = query, key, value, addends, shapes, scores.scale, _is_read_heads_inner(last)
            result = last.graph.call_function(attention, arguments)
        result.meta = last.meta
        replace_nodes(nodes, result)


def _scores(node: Any) -> _Scores | None:
    """How the node comes from a product, if nothing else reads a step on the way."""
    spec, name = spec_of(node), name_of(node)
    if spec is None or len(node.users) > 1 or node.kwargs:
        return None
    if _is_product(node):
        return _Scores([node])
    if name in ("mul", "truediv", "div") and len(node.args) == 2:
        source, number = node.args
        if is_number(number) and number and _is_product(source) and _scores(source):
            return _Scores([source, node], float(number if name == "mul" else 1 / number))
    if name in ("view", "reshape") and (before := _scores(node.args[0])):
        keeps_matrices = spec.shape[-2:] == before.nodes[-1].meta["spec"].shape[-2:]
        return before._replace(nodes=[*before.nodes, node]) if keeps_matrices else None
    if name == "add" and len(node.args) == 2 and node.args[0] is not node.args[1]:
        source, addend = node.args
        if (before := _scores(source)) and source.meta["spec"].shape == spec.shape:
            return _Scores([*before.nodes, node], before.scale, (*before.addends, (addend, spec.shape)))
    return None


def _is_product(node: Any) -> bool:
    return (
        name_of(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs and bool(spec_of(node))
    )


def _is_softmax(node: Any) -> bool:
    spec = spec_of(node)
    if name_of(node) != "softmax" or spec is None or len(node.users) > 1 or "out" in node.kwargs:
        return False
    return argument(node, 1, "dim") in (-1, len(spec.shape) - 1)


def _fixed_spec(node: Any) -> Spec | None:
    """Of a plain tensor whose sizes are fixed and suit the kernel, and which nothing changes in place."""
    spec, value = spec_of(node), value_of(node)
    if spec is None or value is None or is_changed(node) or hasattr(value, "__tensor_flatten__"):
        return None
    is_static = all(type(size) is int and size > 0 for size in value.shape)
    span = sum(size * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return spec if is_static and len(spec.shape) <= MOST_AXES and span < 2**31 else None


def _is_read_heads_inner(node: Node) -> bool:
    """Whether its one use is a contiguous copy with heads and tokens swapped, which can then be spared."""
    swap = next(iter(node.users), None)
    if len(node.users) != 1 or swap is None or name_of(swap) != "transpose" or len(swap.users) != 1:
        return False
    copy, axes = next(iter(swap.users)), len(node.meta["spec"].shape)
    swapped = {each % axes for each in swap.args[1:] if isinstance(each, int)}
    is_copy = name_of(copy) in ("reshape", "contiguous") and not copy.kwargs and (spec := spec_of(copy))
    return bool(swapped == {axes - 3, axes - 2} and is_copy and spec and spec.has_layout(is_linear=True))
