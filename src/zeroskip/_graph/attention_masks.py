"""Takes constant masks out of the attention in Dynamo's graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from zeroskip._graph.vocabulary import argument, is_changed, is_in_place, name_of, spec_of
from zeroskip._runtime.dynamo import value_of

_INDEX_ARITHMETIC = {
    *("arange", "ones", "new_ones", "zeros", "new_zeros", "full", "tril", "triu", "cumsum", "diff", "where"),
    *("add", "sub", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert", "bool", "to"),
    *("getitem", "unsqueeze", "expand", "view", "reshape", "contiguous"),
}


def simplify_masks(graph: Graph) -> None:
    """While it is traced, transformers spells out masks that it otherwise omits.

    Any mask rules FlashAttention out, and one that is expanded along the keys every fused kernel.
    """
    kinds: dict[Node, str | None] = {}
    for node in [each for each in graph.nodes if name_of(each) == "scaled_dot_product_attention"]:
        mask = argument(node, 3, "attn_mask")
        if (spec := spec_of(mask)) is None or argument(node, 5, "is_causal"):
            continue
        if mask not in kinds:
            kinds[mask] = _constant_kind(mask)
        lengths = [getattr(spec_of(each), "shape", ())[-2:-1] for each in node.args[:2]]
        if kinds[mask] == "causal" and lengths == [spec.shape[-1:]] * 2:
            _set_argument(node, 5, "is_causal", True)
            _set_argument(node, 3, "attn_mask", None)
        elif kinds[mask] == "full":
            _set_argument(node, 3, "attn_mask", None)
        elif spec.strides[-1:] == (0,):
            with graph.inserting_before(node):
                _set_argument(node, 3, "attn_mask", graph.call_method("contiguous", (mask,)))
    for node in sorted({each for mask in kinds if kinds[mask] for each in _sources(mask)}, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _constant_kind(mask: Node) -> str | None:
    nodes = sorted(_sources(mask))
    is_constant = all(
        name_of(x) in _INDEX_ARITHMETIC and not (is_changed(x) or is_in_place(x)) for x in nodes
    )
    if not is_constant or value_of(mask).dtype != torch.bool or value_of(mask).ndim < 2:
        return None
    values: dict[Node, Any] = {}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        values[node] = function(*args, **kwargs)
    if (value := values[mask]).all():
        return "full"
    is_square = value.shape[-1] == value.shape[-2]
    return "causal" if is_square and (value == value.new_ones(value.shape[-2:]).tril()).all() else None


def _sources(node: Node) -> Iterator[Node]:
    """It, and all that it is computed from."""
    waiting, seen = [node], {node}
    for each in waiting:
        yield each
        waiting += (new := set(each.all_input_nodes) - seen)
        seen |= new


def _set_argument(node: Node, place: int, name: str, value: Any) -> None:
    if place < len(node.args):
        node.update_arg(place, value)
    else:
        node.update_kwarg(name, value)
