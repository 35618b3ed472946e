"""Rewrites a graph so that its packed layers run fused, in the layouts that their weights were tuned for."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from zeroskip._formats import PackedWeight
from zeroskip._formats.stacking import can_stack
from zeroskip._formats.tensor import UNTUNED, Description, Tuning
from zeroskip._graph import vocabulary
from zeroskip._graph.attention import fuse_attention
from zeroskip._graph.gaps import allows_gaps
from zeroskip._graph.groups import LayoutGroup, find_groups, growing_concatenations
from zeroskip._graph.rounded_edges import find_rounded_edges
from zeroskip._graph.rounded_operands import RoundedOperands
from zeroskip._graph.simplification import is_rewritable, replace_nodes, simplified
from zeroskip._graph.steps import Step, find_steps
from zeroskip._graph.tokenwise_results import fuse_results
from zeroskip._kernels import DENSE
from zeroskip._kernels.layout import Layout
from zeroskip._ops import Operation, to_layout
from zeroskip._ops.batch_norm import norm_terms, scale_and_shift
from zeroskip._ops.feature_maps import concatenate, concatenate_growing, new_state, spatial_mean
from zeroskip._ops.fused import eight_bit_layer, fused_layer, stack_of_layers
from zeroskip._ops.layer_norm import layer_norm
from zeroskip._runtime.dynamo import value_of


def rewritten(module: GraphModule) -> GraphModule:
    if is_rewritable(module.graph):
        graph = simplified(module.graph)
        rewrite(graph)
        module.graph = graph
    return module


def packed_steps(graph: Graph) -> list[Step]:
    return [
        step
        for step in find_steps(graph)
        if isinstance(weight := value_of(step.weight[0]), PackedWeight)
        and (weight.is_transposed, weight.reshape_to, weight.rows) == (step.weight[1], None, None)
    ]


def rewrite(graph: Graph) -> None:
    """In place, on a simplified graph."""
    steps = packed_steps(graph)
    rewriter = _Rewriter(graph, steps)
    groups = {group: layout for group in find_groups(graph, steps) if (layout := _layout_of(group))}
    for group, layout in groups.items():
        rewriter.convert_at_borders(group, layout)
    for group, layout in groups.items():
        rewriter.keep_layout(group, layout)
    layouts = {step: layout for group, layout in groups.items() for step in group.steps}
    rewriter.rounded.replace_maps(layouts)
    stacks = rewriter.find_stacks(steps, layouts)
    for step in sorted(steps, key=lambda step: step.runs_at):
        if step not in stacks:
            rewriter.fuse(step, layouts.get(step))
        elif step is stacks[step][0]:
            rewriter.stack(stacks[step], layouts.get(step))
    rewriter.rounded.drop_unused(graph)
    fuse_results(graph)
    rewriter.compute_terms()
    fuse_attention(graph)


def _tuning_of(step: Step) -> Tuning:
    tuning = value_of(step.weight[0]).tuning
    return tuning if tuning.holds_for(step.y.device, step.y.dtype) else UNTUNED


def _layout_of(group: LayoutGroup) -> Any:
    """A layer that is called in several places may not agree with its neighbours here."""
    layouts = {_tuning_of(step).layout for step in group.steps}
    if len(layouts) > 1 or all(_most_tokens(step) <= _tuning_of(step).layout_above for step in group.steps):
        return None
    return layouts.pop()


def _most_tokens(step: Step) -> float:
    """A graph with a symbolic count of tokens also runs any larger one."""
    sizes = getattr(value_of(step.nodes[0]), "shape", step.y.shape)
    return step.x.tokens if all(type(size) is int for size in sizes) else math.inf


def _output_layout(step: Step, layout: Layout | None) -> Layout:
    return layout if layout and step.inner_y else step.y.layout(step.is_linear)


class _Rewriter:
    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self._graph = graph
        self._keys = {
            s: key for s in steps if (key := Description.parse(value_of(s.weight[0]).description).input_key)
        }
        self.rounded = RoundedOperands(self._keys, find_rounded_edges(graph, self._keys), self._call)
        self._norms: list[tuple[list[Any], float, Node, Node]] = []

    def convert_at_borders(self, group: LayoutGroup, layout: Layout) -> None:
        for edges in (group.entries, group.exits):
            for source in dict(edges):
                wanted = layout if edges is group.entries else source.meta["spec"].layout(group.is_linear)
                # A tensor that leaves one group may enter another, through the copy that was made for it.
                readers = [reader for node, reader in edges if node is source]
                current = self._current(source, min(readers))
                converted = self._call(min(readers), to_layout, current, wanted, is_linear=group.is_linear)
                converted.meta = {"spec": source.meta["spec"], "copy_of": source}
                for reader in readers:
                    reader.replace_input_with(self._current(source, reader), converted)

    @staticmethod
    def _current(source: Node, reader: Node) -> Node:
        return next(each for each in reader.all_input_nodes if each.meta.get("copy_of", each) is source)

    def keep_layout(self, group: LayoutGroup, layout: Layout) -> None:
        """Has the ops between the steps keep the group's layout, where PyTorch's own would not."""
        for series in growing_concatenations(group) if layout == "feature_major" else []:
            state = (
                [self._call(series[0], new_state), series[-1].meta["spec"].shape[1]]
                if len(series) > 1
                else []
            )
            for node in series:
                maps = list(vocabulary.input_of(node))
                self._replace([node], concatenate_growing if state else concatenate, maps, *state)
        for node in sorted(set(group.passing) & set(self._graph.nodes)):
            x = vocabulary.input_of(node)
            if not node.users:
                continue
            if vocabulary.norm_vectors(node):
                follower = next(iter(node.users)) if len(node.users) == 1 else None
                activation = vocabulary.activation_of(follower) if follower in group.passing else None
                nodes = [node, follower] if follower and activation else [node]
                self._replace(nodes, scale_and_shift, x, *self._terms(node), activation, layout)
            elif terms := vocabulary.layer_norm_terms(node):
                self._replace([node], layer_norm, x, *terms, "standard" if node in group.closing else layout)
            elif vocabulary.is_spatial_mean(node):
                self._replace([node], spatial_mean, x, len(node.meta["spec"].shape) == 4, layout)
            elif vocabulary.is_pool(node) and layout == "feature_major":
                # With batch and channels swapped, a feature-major map is channels-last.
                swapped = self._call(node, torch.transpose, x, 0, 1)
                pooled = self._call(node, node.target, swapped, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
                self._replace([node], torch.transpose, pooled, 0, 1)

    def find_stacks(self, steps: list[Step], layouts: Mapping[Step, Layout]) -> dict[Step, list[Step]]:
        """For each step that runs in one launch with others that read its input, all of them."""
        readers: dict[Any, list[Step]] = defaultdict(list)
        for step in steps:
            if may_stack(step) and step.x.tokens <= _tuning_of(step).stacks_up_to:
                stored, layout = value_of(step.weight[0]).stored, _output_layout(step, layouts.get(step))
                readers[step.input_node, self._keys.get(step), stored.format, layout].append(step)
        return {
            step: siblings
            for siblings in readers.values()
            if len({step.weight[0] for step in siblings}) == len(siblings) > 1
            and can_stack([value_of(step.weight[0]).stored for step in siblings])
            for step in siblings
        }

    def stack(self, siblings: list[Step], layout: Layout | None) -> None:
        first, biases = siblings[0], [step.bias_node for step in siblings]
        operation = Operation(layout=_output_layout(first, layout), casts_weight=True)
        x, sample = first.input_node, None
        if first in self._keys:
            operation = operation._replace(casts_weight=False, float_dtype=first.y.dtype)
            x, sample, *_ = self.rounded.of(first)
        function = stack_of_layers(operation, first.y.dtype, [step.y.shape[-1] for step in siblings])
        weights = [step.weight[0] for step in siblings]
        outputs = self._call(first.nodes[0], function, x, weights, biases if any(biases) else [], sample)
        for place, step in enumerate(siblings):
            node = step.nodes[0]
            has_gaps = operation.layout == "standard" and _most_tokens(step) > 1
            if has_gaps and not allows_gaps(node):
                share = self._call(node, operator.getitem, outputs, place)
                self._replace([node], _copied, share)
            else:
                self._replace([node], operator.getitem, outputs, place)

    def fuse(self, step: Step, layout: Layout | None) -> None:
        weight = value_of(step.weight[0])
        wanted = _output_layout(step, layout)
        operation = Operation(step.convolution, step.activation, step.pool, wanted, casts_weight=True)
        terms = (None, step.bias_node) if step.norm is None else self._terms(step.norm, step.bias_node)
        if step in self._keys:
            function = eight_bit_layer(operation._replace(casts_weight=False, float_dtype=step.y.dtype))
            x, *scales = self.rounded.of(step)
        else:
            kernels = {choice.kernel for choice in _tuning_of(step).choices}
            is_plain = not weight.stored.is_sparse and weight.precision is None
            is_library = kernels <= {DENSE} and is_plain and layout != "feature_major"
            function, x, scales = fused_layer(operation, step.y.dtype, is_library), step.input_node, []
        operands = x, step.weight[0], *terms, step.residual_node, *scales
        self._replace(step.nodes, function, *operands, at=step.addition)

    def compute_terms(self) -> None:
        """Of all the norms on a device at once, as the graph starts."""
        by_device = defaultdict(list)
        for norm in self._norms:
            by_device[norm[0][0].meta["spec"].device].append(norm)
        for norms in by_device.values():
            vectors, epsilons = [each for norm in norms for each in norm[0]], [norm[1] for norm in norms]
            terms = self._call(min(norm[2] for norm in norms), norm_terms, vectors, epsilons)
            for place, (*_, scale, shift) in enumerate(norms):
                scale.args, shift.args = (terms, place), (terms, len(norms) + place)

    def _terms(self, norm: Node, layer_bias: Node | None = None) -> tuple[Node, Node]:
        """Its scale and shift, which `compute_terms` fills in."""
        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        scale, shift = (self._call(first, operator.getitem) for _ in range(2))
        vectors = [*(vocabulary.norm_vectors(norm) or ()), layer_bias]
        self._norms.append((vectors, float(vocabulary.epsilon_of(norm)), scale, shift))
        return scale, shift

    def _call(self, before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._graph.inserting_before(before):
            return self._graph.call_function(function, args, kwargs)

    def _replace(self, nodes: list[Node], function: Any, *args: Any, at: Node | None = None) -> None:
        result = self._call(at or nodes[0], function, *args)
        result.meta = {"spec": nodes[-1].meta["spec"]}
        replace_nodes(nodes, result)


def may_stack(step: Step) -> bool:
    if not step.is_linear or step.norm or step.residual or step.output_scales:
        return False
    has_early_bias = vocabulary.is_fixed_vector(step.bias_node, step.y.shape[-1])
    return has_early_bias and not vocabulary.is_changed(step.input_node)


def _copied(share: Tensor) -> Tensor:
    return share.contiguous()
