"""Has a norm or a gate write what the layers after it read: eight bits, or feature-major tokens."""

import operator
from typing import Any

from torch.fx import Graph, Node

from zeroskip._graph.tokenwise import layer_norm_at, replace
from zeroskip._graph.vocabulary import input_of, is_changed, name_of, spec_of
from zeroskip._kernels.tokenwise.rows import Formula
from zeroskip._ops import to_layout
from zeroskip._ops.tokenwise import rounded_tokenwise, tokenwise


def fuse_results(graph: Graph) -> None:
    """In place, once the layers have their conversions and roundings."""
    for node in [each for each in graph.nodes if name_of(each) == "layer_norm"]:
        if (match := layer_norm_at(node)) and _gains(match.nodes[-1]):
            replace(match)
    for node in [each for each in graph.nodes if "rounding" in each.meta]:
        _fuse_rounding(node)
    for node in graph.find_nodes(op="call_function", target=to_layout):
        source, layout = node.args
        formula = _formula_of(source)
        is_wanted = layout == "feature_major" and node.kwargs["is_linear"] and len(source.users) == 1
        if formula and formula.kind != "gate" and is_wanted:
            source.target = tokenwise(formula._replace(layout=layout))
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _gains(layer_norm: Node) -> bool:
    """PyTorch's own kernel is one launch too, but on a GPU it overlaps with neither of its neighbours."""
    is_rounded = any("rounding" in user.meta for user in layer_norm.users)
    return is_rounded or layer_norm.meta["spec"].device.type == "cuda"


def _formula_of(node: Node) -> Formula | None:
    return None if is_changed(node) else node.meta.get("formula")


def _fuse_rounding(node: Any) -> None:
    """A second rounding of the same tensor, and one that follows anything else, is a launch by itself."""
    graph, source, weight = node.graph, input_of(node), node.args[1]
    rounding, formula, keeps_floats = node.meta["rounding"], _formula_of(source), len(source.users) > 1
    if formula is None or weight > source:
        if spec := spec_of(source):
            node.target = rounded_tokenwise(Formula("copy", spec.dtype), rounding, node.target, False)
            node.args = weight, source
        return
    with graph.inserting_before(source):
        function = rounded_tokenwise(formula, rounding, node.target, keeps_floats)
        results = graph.call_function(function, (weight, *source.args))
        node.replace_all_uses_with(results)
        graph.erase_node(node)
        if keeps_floats:
            floats = graph.call_function(operator.getitem, (results, 2))
            floats.meta = {"spec": spec_of(source)}
            source.replace_all_uses_with(floats)
    graph.erase_node(source)
