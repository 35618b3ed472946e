"""A step is one call of a layer together with what follows it and fits in a kernel's epilogue."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from zeroskip._graph import vocabulary
from zeroskip._graph.specs import Spec
from zeroskip._graph.tracing import Trace
from zeroskip._kernels.problem import Pool
from zeroskip._model.layers import layer_kind


@dataclass(eq=False)
class Step:
    name: str
    """Of the layer, in the model."""
    is_linear: bool
    x: Spec
    y: Spec
    """Specs are those of the dense model on the example."""
    nodes: list[Node] = field(default_factory=list)
    """The layer's node and those fused into it. Empty outside a trace."""
    norm: str | None = None
    addition: Node | None = None
    residual: Spec | None = None
    activation: str | None = None
    pool: Pool | None = None
    inner_x: bool = False
    inner_residual: bool = False
    inner_y: bool = False
    """An inner tensor has the layout of the step's zone, and any other has the dense model's."""

    @property
    def fused(self) -> tuple[str, ...]:
        parts = (
            self.norm and "batch_norm",
            self.residual and "residual",
            self.activation,
            self.pool and "max_pool",
        )
        return tuple(str(part) for part in parts if part)

    @property
    def input_node(self) -> Node:
        return self.nodes[0].all_input_nodes[0]

    @property
    def residual_node(self) -> Node | None:
        if self.addition is None:
            return None
        return next(node for node in self.addition.all_input_nodes if node not in self.nodes)


def find_steps(trace: Trace, eligible: Collection[str]) -> list[Step]:
    steps, taken = [], set[Node]()
    for node in trace.graph.nodes:
        kind = layer_kind(vocabulary.module_of(node)) if node.op == "call_module" else None
        if kind is None or trace.qualified(node.target) not in eligible or len(node.all_input_nodes) != 1:
            continue
        x, y = vocabulary.spec_of(node.all_input_nodes[0]), vocabulary.spec_of(node)
        if x is None or y is None or 0 in y.shape or (kind == "conv2d" and len(x.shape) != 4):
            continue
        step = Step(trace.qualified(node.target), kind != "conv2d", x, y, [node])
        _fuse(step, trace, taken)
        taken.update(step.nodes)
        steps.append(step)
    return steps


def _fuse(step: Step, trace: Trace, taken: Collection[Node]) -> None:
    """Takes in what follows, in the epilogue's order, for as long as nothing else reads the result."""

    def following() -> Node | None:
        users = list(step.nodes[-1].users)
        return (
            users[0] if len(users) == 1 and users[0] not in taken and vocabulary.spec_of(users[0]) else None
        )

    def take(node: Node) -> None:
        step.nodes.append(node)
        step.y = node.meta["spec"]

    normalizes_features = not step.is_linear or len(step.y.shape) == 2
    if (node := following()) and normalizes_features and (norm := vocabulary.norm_of(node)):
        step.norm = trace.qualified(norm)
        take(node)
    # With a residual the layer runs later than it did, by when an in-place op could have changed its input.
    can_wait = not any(map(vocabulary.is_in_place, step.input_node.users))
    if (node := following()) and can_wait and (addend := vocabulary.addend_of(node, step.nodes[-1])):
        step.addition, step.residual = node, vocabulary.spec_of(addend)
        take(node)
    if (node := following()) and (activation := vocabulary.activation_of(node)):
        step.activation = activation
        take(node)
    if (node := following()) and not step.is_linear and (pool := vocabulary.max_pool_of(node)):
        step.pool = pool
        take(node)
