"""Applies a plan to a model: packs its layers and replaces its traced methods."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx, nn

from zeroskip._graph import vocabulary
from zeroskip._graph.planning import Settings, StepPlan, ZonePlan
from zeroskip._graph.reasons import decision_for_planned, decision_for_unplanned
from zeroskip._graph.tracing import Trace
from zeroskip._graph.weights import LayerWeight
from zeroskip._graph.zones import Zone, growing_concatenations
from zeroskip._kernels.layout import Layout
from zeroskip._nn.affine import Affine
from zeroskip._nn.feature_maps import concatenate, concatenate_growing, global_mean
from zeroskip._nn.layer_norm import call_layer_norm, layer_norm
from zeroskip._nn.packed import PackedLayer, pack_layer, unpack_layer
from zeroskip._nn.record import DECISION
from zeroskip._nn.region import Program, Region
from zeroskip._nn.route import Route
from zeroskip._nn.siblings import SharedInput, SharedProduct
from zeroskip._ops import to_layout


def apply_plan(
    model: nn.Module, plans: Sequence[ZonePlan], weights: Mapping[str, LayerWeight], settings: Settings
) -> None:
    """In place. A plan names its modules, so it fits any copy of the model that it was made for."""
    by_layer: dict[str, list[StepPlan]] = defaultdict(list)
    for plan in plans:
        for step in plan.steps:
            by_layer[step.step.name].append(step)
    for name, weight in weights.items():
        _swap(model.get_submodule(name), weight, by_layer[name], settings)

    by_trace: dict[Trace, list[ZonePlan]] = defaultdict(list)
    for plan in plans:
        for names, kernel in plan.stacks:
            product = SharedProduct([weights[name].for_running("sparse") for name in names], kernel)
            for place, name in enumerate(names):
                vars(model.get_submodule(name))["_shared_product"] = product, place
        if plan.zone.trace is not None:
            by_trace[plan.zone.trace].append(plan)
        elif plan.layout is not None:
            layers: list[Any] = [model.get_submodule(step.step.name) for step in plan.steps]
            shared = SharedInput(len(layers), plan.layout, plan.zone.is_linear)
            for place, layer in enumerate(layers):
                layer._shared_input = shared, place
    for trace, own in by_trace.items():
        if any(
            plan.layout or any(step.step.fused and not step.is_plain for step in plan.steps) for plan in own
        ):
            _Rewriter(model, trace).install(own)

    for module in model.modules():
        # It would hand the layers a nested tensor.
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(m, PackedLayer) for m in module.modules()
        ):
            module.use_nested_tensor = False


def _swap(module: nn.Module, weight: LayerWeight, plans: list[StepPlan], settings: Settings) -> None:
    if any(not plan.is_plain for plan in plans):
        forms = {choice.form: weight.for_running(choice.form) for plan in plans for choice in plan.choices}
        step = plans[0].step
        pack_layer(module, forms, Route(module, plans[0].choices, step.y.layout(step.is_linear)))
    elif not plans and settings.goal == "memory" and weight.obstacle is None and weight.sparse is not None:
        pack_layer(module, {"sparse": weight.for_running("sparse")})
    elif isinstance(module, PackedLayer):
        unpack_layer(module)
    if plans:
        vars(module)[DECISION] = decision_for_planned(weight, plans[0], settings)
    else:
        vars(module)[DECISION] = decision_for_unplanned(weight, isinstance(module, PackedLayer))


class _Rewriter:
    """Edits a copy of one traced graph."""

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self._model, self._trace, self._module = model, trace, model.get_submodule(trace.name)
        self._graph = fx.Graph()
        self._parts_node = self._graph.placeholder("parts")
        self._twins: dict[fx.Node, fx.Node] = {}
        self._graph.output(self._graph.graph_copy(trace.graph, self._twins))
        output = next(iter(reversed(trace.graph.nodes)))
        self._twins[output] = next(iter(reversed(self._graph.nodes)))
        self.parts: list[Any] = []

    def install(self, plans: Sequence[ZonePlan]) -> None:
        for plan in plans:
            if plan.layout is not None:
                self._convert_at_borders(plan, plan.layout)
        for plan in plans:
            for node in plan.zone.passing if plan.layout is not None else []:
                self._adapt(node, plan)
            if plan.layout == "feature_major":
                self._concatenate(plan.zone)
            for step in plan.steps:
                if not step.is_plain:
                    self._fuse(step)
        code = self._graph.python_code("self")
        affines = [
            affine for part in self.parts if isinstance(affine := getattr(part, "affine", part), Affine)
        ]
        for affine in affines:
            affine.watch()
        trace, module = self._trace, self._module
        program = Program(code.src, code.globals)
        reached = list(dict.fromkeys(map(module.get_submodule, trace.reached)))
        vars(module)[trace.method] = Region(
            module, trace.method, trace.slots, program, self.parts, reached, affines
        )

    def _convert_at_borders(self, plan: ZonePlan, layout: Layout) -> None:
        is_linear = plan.zone.is_linear
        for edges in (plan.zone.entries, plan.zone.exits):
            for source in dict(edges):
                wanted = layout if edges is plan.zone.entries else source.meta["spec"].layout(is_linear)
                readers = [self._twins[reader] for node, reader in edges if node is source]
                current = self._twins[source]
                with self._graph.inserting_before(min(readers)):
                    converted = self._graph.call_function(
                        to_layout, (current, wanted), {"is_linear": is_linear}
                    )
                for reader in readers:
                    reader.replace_input_with(current, converted)

    def _adapt(self, node: fx.Node, plan: ZonePlan) -> None:
        """Has an op between the steps keep the zone's layout, where PyTorch's own would not."""
        twin, graph = self._twins[node], self._graph
        source = vocabulary.input_of(twin)
        if norm := vocabulary.norm_of(node):
            follower = next(iter(node.users)) if len(node.users) == 1 else None
            activation = vocabulary.activation_of(follower) if follower in plan.zone.passing else None
            replaced = [twin, self._twins[follower]] if follower and activation else [twin]
            with graph.inserting_before(twin):
                part = self._part(Affine(self._module.get_submodule(norm)))
                self._replace(replaced, graph.call_method("run", (part, source, activation, plan.layout)))
        elif vocabulary.is_layer_norm(node):
            options = {**twin.kwargs, "layout": "standard" if node in plan.zone.closing else plan.layout}
            with graph.inserting_before(twin):
                if node.op == "call_module":
                    module = self._part(self._module.get_submodule(str(node.target)))
                    result = graph.call_function(call_layer_norm, (module, source), options)
                else:
                    result = graph.call_function(layer_norm, twin.args, options)
                self._replace([twin], result)
        elif vocabulary.is_global_pool(node) and plan.layout == "feature_major":
            with graph.inserting_before(twin):
                self._replace([twin], graph.call_function(global_mean, (source,)))
        elif vocabulary.is_global_pool(node):
            with graph.inserting_before(twin):
                self._replace([twin], graph.call_method("mean", (source, (2, 3), True)))
        elif vocabulary.is_pool(node) and plan.layout == "feature_major":
            # With batch and channels swapped, a feature-major map is channels-last.
            with graph.inserting_before(twin):
                pooled = graph.node_copy(twin)
            with graph.inserting_before(pooled):
                pooled.update_arg(0, graph.call_method("transpose", (source, 0, 1)))
            with graph.inserting_before(twin):
                self._replace([twin], graph.call_method("transpose", (pooled, 0, 1)))

    def _concatenate(self, zone: Zone) -> None:
        for series in growing_concatenations(zone):
            twins, graph = [self._twins[node] for node in series], self._graph
            with graph.inserting_before(twins[0]):
                state = (
                    [graph.call_function(dict), series[-1].meta["spec"].shape[1]] if len(series) > 1 else []
                )
            for twin in twins:
                with graph.inserting_before(twin):
                    function = concatenate_growing if state else concatenate
                    self._replace(
                        [twin], graph.call_function(function, (list(vocabulary.input_of(twin)), *state))
                    )

    def _fuse(self, plan: StepPlan) -> None:
        step = plan.step
        nodes = [self._twins[node] for node in step.nodes]
        layer = self._model.get_submodule(step.name)
        affine = None if step.norm is None else Affine(self._model.get_submodule(step.norm), layer)
        route = Route(layer, plan.choices, plan.layout, affine, step.activation, step.pool)
        inputs, place = [nodes[0].all_input_nodes[0]], nodes[0]
        if step.addition is not None:
            place = self._twins[step.addition]
            inputs += [node for node in place.all_input_nodes if node not in nodes]
        with self._graph.inserting_before(place):
            self._replace(
                nodes, self._graph.call_method("run", (self._part(route), self._part(layer), *inputs))
            )

    def _part(self, part: Any) -> fx.Node:
        self.parts.append(part)
        return self._graph.call_function(operator.getitem, (self._parts_node, len(self.parts) - 1))

    def _replace(self, nodes: Sequence[fx.Node], result: fx.Node) -> None:
        nodes[-1].replace_all_uses_with(result)
        for node in reversed(nodes):
            sources = node.all_input_nodes
            self._graph.erase_node(node)
            for source in sources:
                if source.op == "get_attr" and not source.users:
                    self._graph.erase_node(source)
