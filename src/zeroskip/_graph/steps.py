"""A step is one call of a layer together with what follows it and fits in a kernel's epilogue."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node, map_arg

from zeroskip._graph import vocabulary
from zeroskip._graph.simplification import transposed_input
from zeroskip._graph.specs import Spec
from zeroskip._graph.vocabulary import activation_of, argument, cpu_activation_of, name_of, spec_of
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._ops.functional import convolution_of


@dataclass(eq=False)
class Step:
    x: Spec
    y: Spec
    """Specs are those of the dense model."""
    convolution: Convolution | None
    bias: Spec | None
    name: str = ""
    """Of the layer, in the model."""
    nodes: list[Node] = field(default_factory=list)
    """The layer's node and those fused into it. Empty outside a graph."""
    norm: Node | None = None
    addition: Node | None = None
    residual: Spec | None = None
    activation: str | None = None
    pool: Pool | None = None
    feeds_other_ops: bool = False
    """Whether anything but a step reads its output."""
    inner_x: bool = False
    inner_residual: bool = False
    inner_y: bool = False
    """An inner tensor has the layout of the step's group, and any other has the dense model's."""
    rounded_x: bool = False
    """Whether x arrives in eight bits."""
    residual_scales: Node | None = None
    output_scales: Node | None = None
    """Where that tensor has eight bits: the graph's input that holds its scales."""

    @property
    def runs_at(self) -> Node:
        """With a residual, the layer waits for it."""
        return self.addition or self.nodes[0]

    @property
    def is_linear(self) -> bool:
        return self.convolution is None

    @property
    def fused(self) -> tuple[str, ...]:
        parts = (
            self.norm and "batch_norm",
            self.residual and "residual",
            self.activation,
            self.pool and "max_pool",
            self.output_scales and "round",
        )
        return tuple(str(part) for part in parts if part)

    @property
    def input_node(self) -> Node:
        return vocabulary.input_of(self.nodes[0])

    @property
    def weight(self) -> tuple[Node, bool]:
        """The graph's input that holds it, and whether that is [in, out]."""
        given = argument(self.nodes[0], 1, "weight")
        source = transposed_input(given)
        return source or given, source is not None

    @property
    def bias_node(self) -> Node | None:
        return argument(self.nodes[0], 2, "bias")

    @property
    def residual_node(self) -> Node | None:
        if self.addition is None:
            return None
        return next(node for node in self.addition.all_input_nodes if node not in self.nodes)


def geometry_of(filter: Any, args: Any, kwargs: Any) -> Convolution | None:
    """From the arguments of `F.conv2d`. None where they are not constant, or pad one side more."""
    named = {key: value for key, value in kwargs.items() if key not in ("input", "weight", "bias")}
    symbols: list[Node] = []
    map_arg((args[3:], named), symbols.append)
    if symbols:
        return None
    convolution, extra = convolution_of(filter, *args[3:], **named)
    return None if any(extra) else convolution


def find_steps(graph: Graph) -> list[Step]:
    """Of every layer whose weight is an input of the graph."""
    steps, taken = [], set[Node]()
    for node in graph.nodes:
        if name_of(node) in ("linear", "conv2d") and (step := _bare_step(node)):
            _fuse(step, taken)
            taken.update(step.nodes)
            steps.append(step)
    for step in steps:
        step.feeds_other_ops = any(user not in taken and user.op != "output" for user in step.nodes[-1].users)
    return steps


def _bare_step(node: Node) -> Step | None:
    bias = argument(node, 2, "bias")
    x, weight, y = spec_of(vocabulary.input_of(node)), spec_of(argument(node, 1, "weight")), spec_of(node)
    if x is None or weight is None or y is None or 0 in y.shape or "out" in node.kwargs:
        return None
    is_conv = name_of(node) == "conv2d"
    convolution = geometry_of(weight.shape[2:], node.args, node.kwargs) if is_conv else None
    fits = convolution is not None and len(x.shape) == 4 if is_conv else len(weight.shape) == 2
    step = Step(x, y, convolution, spec_of(bias), nodes=[node])
    has_plain_bias = bias is None or getattr(step.bias, "shape", None) == weight.shape[:1]
    return step if fits and has_plain_bias and step.weight[0].op == "placeholder" else None


def _fuse(step: Step, taken: Collection[Node]) -> None:
    """Takes in what follows, in the epilogue's order, for as long as nothing else reads the result."""

    def following() -> Any:
        users = list(step.nodes[-1].users)
        spec = spec_of(users[0]) if len(users) == 1 and users[0] not in taken else None
        is_alike = spec is not None and spec.dtype == step.y.dtype and spec.has_layout(step.is_linear)
        return users[0] if is_alike else None

    def take(node: Node) -> None:
        step.nodes.append(node)
        step.y = node.meta["spec"]

    node = following()
    normalizes_features = not step.is_linear or len(step.y.shape) == 2
    is_norm = node and normalizes_features and vocabulary.norm_vectors(node)
    if is_norm and vocabulary.is_fixed_vector(step.bias_node, step.y.shape[1]):
        step.norm = node
        take(node)
    # With a residual the layer runs later than it did, so nothing may change its operands meanwhile.
    can_wait = not any(map(vocabulary.is_changed, step.nodes[0].all_input_nodes))
    if (node := following()) and can_wait and (addend := vocabulary.addend_of(node, step.nodes[-1])):
        step.addition, step.residual = node, spec_of(addend)
        take(node)
    if (node := following()) and (activation := activation_of(node) or cpu_activation_of(node)):
        step.activation = activation
        take(node)
    if (node := following()) and not step.is_linear and (pool := vocabulary.max_pool_of(node)):
        step.pool = pool
        take(node)
