"""A zone is a set of steps that pass tensors among themselves, and so agree on one layout.

Its inner tensors are seen only by its steps and by ops that work in any layout. Wherever other code reads
one, it is first converted to the layout that it has in the dense model.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from zeroskip._graph import vocabulary
from zeroskip._graph.capture import LayerCall
from zeroskip._graph.specs import Spec
from zeroskip._graph.steps import Step
from zeroskip._graph.tracing import Trace

Edge = tuple[Node, Node]
"""A tensor and a node that reads it."""


@dataclass(eq=False)
class Zone:
    is_linear: bool
    steps: list[Step]
    trace: Trace | None = None
    passing: list[Node] = field(default_factory=list)
    """The ops between the steps, which work on inner tensors."""
    closing: list[Node] = field(default_factory=list)
    """Those of them that write the dense model's layout."""
    entries: list[Edge] = field(default_factory=list)
    exits: list[Edge] = field(default_factory=list)

    @property
    def is_free(self) -> bool:
        """Whether there is any layout to choose."""
        return any(step.inner_x or step.inner_y for step in self.steps)

    @property
    def entering(self) -> list[Spec]:
        if self.trace is None:
            return [self.steps[0].x] if self.is_free else []
        return [node.meta["spec"] for node in dict(self.entries)]

    @property
    def leaving(self) -> list[Spec]:
        return [node.meta["spec"] for node in dict(self.exits)]


def zones_outside_traces(calls: Mapping[str, LayerCall], linears: Iterable[str]) -> list[Zone]:
    """A zone for each layer, or for each run of layers that read the same tensor."""
    linears = set(linears)
    zones = []
    for (_, is_linear), names in itertools.groupby(calls, lambda name: (calls[name].source, name in linears)):
        steps = [Step(name, is_linear, calls[name].x, calls[name].y) for name in names]
        for step in steps:
            step.inner_x = len(steps) > 1
        zones.append(Zone(is_linear, steps))
    return zones


def zones_in(trace: Trace, steps: list[Step]) -> list[Zone]:
    claimed = {node for step in steps for node in step.nodes}
    zones = []
    for is_linear in (False, True):
        found = _Search(
            trace, [step for step in steps if step.is_linear == is_linear], is_linear, claimed
        ).zones()
        claimed |= {node for zone in found for node in zone.passing}
        zones += found
    return zones


def growing_concatenations(zone: Zone) -> list[list[Node]]:
    """The zone's concatenations, in series where each one's list starts with the list of the one before."""
    series: list[list[Node]] = []
    open_series: list[list[Node]] = []
    leaving = dict(zone.exits)
    for node in sorted(filter(vocabulary.is_channel_concatenation, zone.passing)):
        # The results of a series share memory, so nothing may change one.
        if node in leaving or any(map(vocabulary.is_in_place, node.users)):
            series.append([node])
            continue
        maps = list(vocabulary.input_of(node))
        for candidate in open_series:
            earlier = list(vocabulary.input_of(candidate[-1]))
            if maps[: len(earlier)] == earlier:
                candidate.append(node)
                break
        else:
            open_series.append([node])
    return series + open_series


class _Search:
    """Finds the zones of one kind of layer."""

    def __init__(self, trace: Trace, steps: list[Step], is_linear: bool, claimed: set[Node]) -> None:
        self._trace, self._steps, self._is_linear, self._claimed = trace, steps, is_linear, claimed
        self._step_of = {node: step for step in steps for node in step.nodes}
        self._wanted: set[Node] = set()
        for node in reversed(trace.graph.nodes):
            readers = [self._accepts(user) for user in node.users if not vocabulary.reads_only_metadata(user)]
            # Between linear layers, a copy in another layout for only some of its readers never pays.
            if readers and (all(readers) if is_linear else any(readers)):
                self._wanted.add(node)
        self._inner: set[Node] = set()
        for node in trace.graph.nodes:
            ends_a_step = node in self._step_of and node is self._step_of[node].nodes[-1]
            carries_on = self._passes(node) and any(each in self._inner for each in self._operands(node))
            if node in self._wanted and (ends_a_step or carries_on):
                self._inner.add(node)

    def zones(self) -> list[Zone]:
        zone_of = {step.nodes[-1]: Zone(self._is_linear, [step], self._trace) for step in self._steps}
        zone_of |= {
            node: Zone(self._is_linear, [], self._trace, [node])
            for node in self._trace.graph.nodes
            if node in self._inner and node not in zone_of
        }

        def join(first: Node, second: Node) -> None:
            kept, gone = zone_of[first], zone_of[second]
            if kept is not gone:
                for name in ("steps", "passing", "closing", "entries", "exits"):
                    getattr(kept, name).extend(getattr(gone, name))
                zone_of.update({node: kept for node, zone in zone_of.items() if zone is gone})

        for node in self._trace.graph.nodes:
            if node in self._inner:
                for user in node.users:
                    if (reader := self._member(user)) is not None:
                        join(node, reader)
                    elif self._ends_zone(user):
                        zone_of[node].passing.append(user)
                        zone_of[node].closing.append(user)
                    elif not vocabulary.reads_only_metadata(user):
                        zone_of[node].exits.append((node, user))
            else:
                readers = self._converting_readers(node)
                for user, reader in readers.items():
                    join(next(iter(readers.values())), reader)
                    zone_of[reader].entries.append((node, user))
        for step in self._steps:
            entries = zone_of[step.nodes[-1]].entries
            step.inner_x = step.input_node in self._inner or (step.input_node, step.nodes[0]) in entries
            residual = step.residual_node
            step.inner_residual = residual in self._inner or (residual, step.addition) in entries
            step.inner_y = step.nodes[-1] in self._inner
        return list(dict.fromkeys(zone_of.values()))

    def _member(self, node: Node) -> Node | None:
        """The last node of the step or passing op that this node belongs to."""
        if node in self._step_of:
            return self._step_of[node].nodes[-1]
        return node if node in self._inner else None

    def _converting_readers(self, node: Node) -> dict[Node, Node]:
        """The readers of an outer tensor that want it converted first. A lone step converts by itself."""
        starts = [
            user for user in node.users if user in self._step_of and user is self._step_of[user].nodes[0]
        ]
        passing = [
            user
            for user in node.users
            if user in self._inner and user not in self._step_of and node in self._operands(user)
        ]
        adding = [
            user
            for user in node.users
            if (step := self._step_of.get(user)) and user is step.addition and step.nodes[-1] in self._inner
        ]
        readers = [*starts, *passing, *adding] if passing or (starts and len(starts + adding) > 1) else []
        return {user: self._member(user) or user for user in readers}

    def _accepts(self, user: Node) -> bool:
        if step := self._step_of.get(user):
            return user is step.nodes[0] or step.nodes[-1] in self._wanted
        return self._ends_zone(user) or (self._passes(user) and user in self._wanted)

    def _ends_zone(self, node: Node) -> bool:
        """Whether it reads any layout and can write the standard one."""
        if self._is_linear:
            return vocabulary.is_layer_norm(node)
        return vocabulary.is_global_pool(node) or vocabulary.is_spatial_mean(node)

    def _passes(self, node: Node) -> bool:
        spec = vocabulary.spec_of(node)
        if node in self._claimed or spec is None or not (self._is_linear or len(spec.shape) == 4):
            return False
        if vocabulary.is_elementwise(node):
            return True
        if self._is_linear:
            return vocabulary.is_layer_norm(node)
        return bool(
            vocabulary.norm_of(node) or vocabulary.is_pool(node) or vocabulary.is_channel_concatenation(node)
        )

    def _operands(self, node: Node) -> list[Node]:
        """The inputs whose layout matters, which leaves out those that broadcast."""
        tensors = [each for each in node.all_input_nodes if vocabulary.spec_of(each) is not None]
        if vocabulary.is_elementwise(node):
            return [each for each in tensors if each.meta["spec"].shape == node.meta["spec"].shape]
        return tensors[:1] if vocabulary.is_layer_norm(node) else tensors
