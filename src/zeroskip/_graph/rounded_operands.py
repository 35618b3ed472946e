"""Gives a graph's quantized steps their inputs in eight bits, and the scales that go with them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from zeroskip._formats import VectorWeight
from zeroskip._graph import vocabulary
from zeroskip._graph.steps import Step
from zeroskip._kernels.layout import Layout
from zeroskip._kernels.tokenwise.rows import Rounding
from zeroskip._model.rounding import is_static_key, key_dtype
from zeroskip._ops import to_layout
from zeroskip._ops.dispatch import choice_for
from zeroskip._ops.fused import input_rounding, nan_flags
from zeroskip._ops.lowering import layout_for_rounding
from zeroskip._runtime.dynamo import value_of

Flags = frozenset[Node]
"""Vectors that hold NaN for a sample which met one on its way, and 1 for the others."""


class RoundedOperands:
    """Make it before the graph changes, and ask about steps in the order in which they run."""

    def __init__(self, keys: Mapping[Step, str], maps: Sequence[Node], call: Callable[..., Node]) -> None:
        self._keys, self._maps, self._call = keys, maps, call
        self._sources = {node: vocabulary.input_of(node) for node in maps}
        self._operands = {step: (step.input_node, step.residual_node) for step in keys}
        self._rounded_outputs = {step.nodes[-1] for step in keys if step.output_scales}
        self._flags: dict[Node, Flags] = {}
        self._made: dict[Any, Any] = {}

    def replace_maps(self, layouts: Mapping[Step, Layout]) -> None:
        """Each `round_map` gives its values in eight bits, unless the step before it does."""
        for node in self._maps:
            x, source = vocabulary.input_of(node), self._sources[node]
            if source not in self._rounded_outputs and source not in self._sources:
                readers = (step for step, own in self._operands.items() if node in own and step.inner_x)
                layout = next(filter(None, map(layouts.get, readers)), node.meta["spec"].layout(False))
                x, flags = self._round(node, x, node.args[1], str(node.args[2]), layout, False)
                self._flags[node] = frozenset([flags])
            node.replace_all_uses_with(x)
            node.graph.erase_node(node)

    def of(self, step: Step) -> tuple[Node, Node | None, Node | None, Node | None]:
        """x, and the scales of its samples, of the residual and of the output."""
        (source, residual), key, at = self._operands[step], self._keys[step], step.runs_at
        x, own, added = step.input_node, None, self._flags_of(residual)
        if step.rounded_x:
            flags = self._flags_of(source)
        else:
            x, own = self._round(at, x, step.weight[0], key, _layout_for(step), step.is_linear, source)
            flags = frozenset([own if is_static_key(key) else self._once(at, nan_flags, own)])
        self._flags[step.nodes[-1]] = flags | added
        if step.output_scales is None:  # Here the flags become NaN again.
            factors = {*(flags if own is None else [own]), *(added if step.residual_scales else ())}
            own = reduce(lambda a, b: self._once(at, torch.mul, a, b), sorted(factors))
        return x, own, step.residual_scales, step.output_scales

    def drop_unused(self, graph: Graph) -> None:
        """Flags that no step asked for, and copies that a rounding made needless."""
        for node in reversed(graph.nodes):
            if node.target in (to_layout, nan_flags) and not node.users:
                graph.erase_node(node)

    def _flags_of(self, node: Node | None) -> Flags:
        while node not in self._flags and node in self._sources:
            node = self._sources[node]
        return self._flags.get(node, frozenset())  # type: ignore[arg-type]

    def _round(
        self,
        at: Node,
        x: Node,
        scales: Any,
        key: str,
        layout: Layout,
        is_linear: bool,
        source: Node | None = None,
    ) -> tuple[Node, Node]:
        while x.target is to_layout:  # Rounding changes the layout by itself.
            x = vocabulary.input_of(x)
        shared = at if source is None or vocabulary.is_changed(source) else source
        if (name := (shared, key, layout, is_linear)) not in self._made:
            function = input_rounding(key_dtype(key), is_static_key(key), layout, is_linear, _is_compiled(x))
            both = self._call(at, function, x, scales)
            if is_linear:
                both.meta["rounding"] = Rounding(key_dtype(key), is_static_key(key), layout)
            self._made[name] = tuple(self._call(at, operator.getitem, both, place) for place in range(2))
        return self._made[name]

    def _once(self, at: Node, function: Callable[..., Any], *args: Node) -> Node:
        if (function, args) not in self._made:
            self._made[function, args] = self._call(at, function, *args)
        return self._made[function, args]


def _is_compiled(node: Node) -> bool:
    """Whether Inductor writes the kernel that makes it."""
    while vocabulary.name_of(node) in (
        "transpose",
        "permute",
        "view",
        "reshape",
        "contiguous",
        "to",
        "type_as",
    ):
        node = vocabulary.input_of(node)
    return vocabulary.is_elementwise(node) or vocabulary.name_of(node) in ("layer_norm", "rms_norm", "norm")


def _layout_for(step: Step) -> Layout:
    """As the step's own call would round, which is what was tuned."""
    weight, elements = value_of(step.weight[0]), torch.Size(step.x.shape).numel()
    form = choice_for(weight.description, step.y.device, step.y.dtype, elements).form
    has_vectors = form == "widened" or (form is None and weight.stored.kind is VectorWeight)
    own = (weight.tuning.layout if step.inner_x else None) or step.x.layout(step.is_linear)
    return layout_for_rounding(step.x.device, own, has_vectors, step.is_linear)
