"""Finds the tensors of a graph that can stay in eight bits, since every reader rounds them alike."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from zeroskip._graph import vocabulary
from zeroskip._graph.steps import Step
from zeroskip._model.rounding import is_static_key, key_dtype


def find_rounded_edges(graph: Graph, keys: Mapping[Step, str]) -> list[Node]:
    """Notes on each step which of its tensors have eight bits, and gives the `round_map` nodes that do.

    It comes before `find_groups`. `keys` holds the `rounding_key` of each step that rounds its input.
    """
    readers = _Readers(keys)
    maps = [node for node in graph.nodes if (key := vocabulary.map_key(node)) and readers.agree(node, key)]
    rounded = set(maps)
    # int8 has no NaN, so a flag for each sample goes around it. No flag tells of a NaN in any other tensor.
    flagged = set(maps)
    for step in sorted(keys, key=lambda step: step.runs_at):
        last, residual = step.nodes[-1], step.residual_node
        step.rounded_x = step.input_node in rounded
        step.residual_scales = residual.args[1] if residual in maps else None  # type: ignore[assignment, union-attr]
        if residual is None or residual in flagged:
            flagged.add(last)
            key, scales = readers.first(last)
            if key and key_dtype(key) == key_dtype(keys[step]) and readers.agree(last, key):
                step.output_scales = scales
                rounded.add(last)
    # On a GPU, rounding changes the layout at little cost. So a stem need not share that of the rest.
    for node in maps:
        node.meta["parts_groups"] = _is_on_gpu(node) and vocabulary.input_of(node) not in rounded
    firsts, lasts = ({step.nodes[place] for step in keys if not step.is_linear} for place in (0, -1))
    for node in {vocabulary.input_of(first) for first in firsts} - lasts - rounded:
        node.meta["is_read_in_any_layout"] = _is_on_gpu(node) and firsts.issuperset(node.users)
    return maps


def _is_on_gpu(node: Node) -> bool:
    return node.meta["spec"].device.type == "cuda"


class _Readers:
    def __init__(self, keys: Mapping[Step, str]) -> None:
        self._keys = keys
        self._step_of = {node: step for step in keys for node in step.nodes}

    def first(self, node: Node) -> tuple[str | None, Node | None]:
        """How one of its readers rounds it, and the graph's input that holds the scales."""
        for user in node.users:
            if key := vocabulary.map_key(user):
                return key, user.args[1]  # type: ignore[return-value]
            if (step := self._step_of.get(user)) and user is step.nodes[0]:
                return self._keys[step], step.weight[0]
        return None, None

    def agree(self, node: Node, key: str) -> bool:
        users = [user for user in node.users if not vocabulary.reads_only_shape(user)]
        is_free = bool(users) and is_static_key(key) and not vocabulary.is_changed(node)
        return is_free and all(self._takes(user, node, key) for user in users)

    def _takes(self, user: Node, node: Node, key: str) -> bool:
        if (step := self._step_of.get(user)) is None:
            return vocabulary.map_key(user) == key and self.agree(user, key)
        if user is step.nodes[0]:
            return self._keys[step] == key and node is step.input_node and node is not step.bias_node
        # Only what the model rounds itself may be added in eight bits.
        is_rounded = vocabulary.map_key(node) is not None and key_dtype(self._keys[step]) == key_dtype(key)
        return user is step.addition and is_rounded
