"""A layout group is a set of steps that pass tensors among themselves, and so agree on one layout.

Its inner tensors are seen only by its steps and by ops that work in any layout. Wherever other code reads
one, it is first converted to the layout that it has in the dense model.
"""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from zeroskip._graph import vocabulary
from zeroskip._graph.steps import Step
from zeroskip._runtime.dynamo import value_of

Edge = tuple[Node, Node]
"""A tensor and a node that reads it."""


@dataclass(eq=False)
class LayoutGroup:
    is_linear: bool
    steps: list[Step]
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


def find_groups(graph: Graph, steps: list[Step]) -> list[LayoutGroup]:
    claimed = {node for step in steps for node in step.nodes}
    groups = []
    for is_linear in (False, True):
        found = _Search(
            graph, [step for step in steps if step.is_linear == is_linear], is_linear, claimed
        ).groups()
        claimed |= {node for group in found for node in group.passing}
        groups += found
    return groups


def growing_concatenations(group: LayoutGroup) -> list[list[Node]]:
    """The group's concatenations, in series where each one's list starts with the list of the one before."""
    series: list[list[Node]] = []
    open_series: list[list[Node]] = []
    leaving = dict(group.exits)
    for node in sorted(filter(vocabulary.is_channel_concatenation, group.passing)):
        # A series copies each map once and its results share memory, so nothing may change either.
        maps = list(vocabulary.input_of(node))
        may_change = any(map(vocabulary.is_changed, maps)) or any(map(vocabulary.is_in_place, node.users))
        if may_change or node in leaving or not isinstance(value_of(node).shape[1], int):
            series.append([node])
            continue
        for candidate in open_series:
            earlier = list(vocabulary.input_of(candidate[-1]))
            if maps[: len(earlier)] == earlier:
                candidate.append(node)
                break
        else:
            open_series.append([node])
    return series + open_series


class _Search:
    """Finds the groups of one kind of layer."""

    def __init__(self, graph: Graph, steps: list[Step], is_linear: bool, claimed: set[Node]) -> None:
        self._graph, self._steps, self._is_linear, self._claimed = graph, steps, is_linear, claimed
        self._step_of = {node: step for step in steps for node in step.nodes}
        self._wanted: set[Node] = set()
        for node in reversed(graph.nodes):
            readers = [self._accepts(user) for user in node.users if not vocabulary.reads_only_metadata(user)]
            # Between linear layers, a copy in another layout for only some of its readers never pays.
            is_wanted = bool(readers) and (all(readers) if is_linear else any(readers))
            if (is_wanted or self._always_converts(node)) and self._may_convert(node):
                self._wanted.add(node)
        self._inner: set[Node] = set()
        for node in graph.nodes:
            ends_a_step = node in self._step_of and node is self._step_of[node].nodes[-1]
            carries_on = self._passes(node) and any(each in self._inner for each in self._operands(node))
            if node in self._wanted and (ends_a_step or carries_on):
                self._inner.add(node)

    def groups(self) -> list[LayoutGroup]:
        group_of = {step.nodes[-1]: LayoutGroup(self._is_linear, [step]) for step in self._steps}
        group_of |= {
            node: LayoutGroup(self._is_linear, [], [node])
            for node in self._graph.nodes
            if node in self._inner and node not in group_of
        }

        def join(first: Node, second: Node) -> None:
            kept, gone = group_of[first], group_of[second]
            if kept is not gone:
                for name in ("steps", "passing", "closing", "entries", "exits"):
                    getattr(kept, name).extend(getattr(gone, name))
                group_of.update({node: kept for node, group in group_of.items() if group is gone})

        for node in self._graph.nodes:
            if node in self._inner:
                for user in () if node.meta.get("is_read_in_any_layout") else node.users:
                    if (reader := self._member(user)) is not None:
                        join(node, reader)
                    elif self._ends_group(user):
                        group_of[node].passing.append(user)
                        group_of[node].closing.append(user)
                    elif not vocabulary.reads_only_metadata(user):
                        group_of[node].exits.append((node, user))
            else:
                readers = self._converting_readers(node)
                for user, reader in readers.items():
                    join(next(iter(readers.values())), reader)
                    group_of[reader].entries.append((node, user))
        for step in self._steps:
            entries = group_of[step.nodes[-1]].entries
            step.inner_x = step.input_node in self._inner or (step.input_node, step.nodes[0]) in entries
            residual = step.residual_node
            step.inner_residual = residual in self._inner or (residual, step.addition) in entries
            step.inner_y = step.nodes[-1] in self._inner
        return list(dict.fromkeys(group_of.values()))

    def _member(self, node: Node) -> Node | None:
        """The last node of the step or passing op that this node belongs to."""
        if node in self._step_of:
            return self._step_of[node].nodes[-1]
        return node if node in self._inner else None

    def _converting_readers(self, node: Node) -> dict[Node, Node]:
        """The readers of an outer tensor that want it converted first. A lone step converts by itself."""
        starts = [
            u for u in node.users if (s := self._step_of.get(u)) and u is s.nodes[0] and node is s.input_node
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
        is_shared = bool(starts) and len(starts + adding) > 1
        is_eager = node.op != "placeholder" and any(
            self._always_converts(self._member(each)) for each in starts
        )
        converts = (passing or is_shared or is_eager) and not vocabulary.is_changed(node)
        readers = [*starts, *passing, *adding] if converts else []
        return {user: self._member(user) or user for user in readers}

    def _always_converts(self, node: Node | None) -> bool:
        """On a GPU even a lone convolution is best in another layout, and a compiler can fuse the copies."""
        step = self._step_of.get(node) if node else None
        return (
            step is not None
            and node is step.nodes[-1]
            and not step.is_linear
            and step.y.device.type == "cuda"
        )

    def _may_convert(self, node: Node) -> bool:
        spec = vocabulary.spec_of(node)
        return spec is not None and spec.has_layout(self._is_linear) and not vocabulary.is_changed(node)

    def _accepts(self, user: Node) -> bool:
        if step := self._step_of.get(user):
            return user is step.nodes[0] or step.nodes[-1] in self._wanted
        return self._ends_group(user) or (self._passes(user) and user in self._wanted)

    def _ends_group(self, node: Node) -> bool:
        """Whether it reads any layout and can write the standard one."""
        if self._is_linear:
            return bool(vocabulary.layer_norm_terms(node))
        return vocabulary.is_spatial_mean(node)

    def _passes(self, node: Node) -> bool:
        spec = vocabulary.spec_of(node)
        if node in self._claimed or spec is None or not (self._is_linear or len(spec.shape) == 4):
            return False
        if vocabulary.is_elementwise(node):
            return not node.meta.get("parts_groups")
        if self._is_linear:
            return bool(vocabulary.layer_norm_terms(node))
        return bool(
            vocabulary.norm_vectors(node)
            or vocabulary.is_pool(node)
            or vocabulary.is_channel_concatenation(node)
        )

    def _operands(self, node: Node) -> list[Node]:
        """The inputs whose layout matters, which leaves out those that broadcast."""
        tensors = [each for each in node.all_input_nodes if vocabulary.spec_of(each) is not None]
        if vocabulary.is_elementwise(node):
            return [each for each in tensors if each.meta["spec"].shape == node.meta["spec"].shape]
        return tensors if vocabulary.is_channel_concatenation(node) else tensors[:1]
