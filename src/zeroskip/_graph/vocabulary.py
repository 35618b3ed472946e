"""What the nodes of Dynamo's graph mean. A node that is not known here is left alone."""

import inspect
from typing import Any

from torch.fx import Node, map_arg

from zeroskip._graph.specs import Spec
from zeroskip._kernels.layer_norm import can_normalize
from zeroskip._kernels.problem import Pool
from zeroskip._model.operations import ELEMENTWISE

# These keep to PyTorch's conventions, so a name tells whether a function changes its arguments.
_KNOWN_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._ops.aten", "torch._ops.zeroskip"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
    *("_operator", "builtins", "math", "zeroskip._ops.tokenwise"),
}
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
)
_AUGMENTED = {f"i{name}": name for name in _OPERATORS}


def _spelling(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    is_known = node.op == "call_function" and getattr(node.target, "__module__", None) in _KNOWN_MODULES
    return getattr(node.target, "__name__", "").partition(".")[0] if is_known else ""


def name_of(node: Any) -> str:
    """The same for a function, a method, an operator and their in-place forms. Empty unless PyTorch's."""
    name = _spelling(node).strip("_") if isinstance(node, Node) else ""
    return _AUGMENTED.get(name, name)


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def input_of(node: Node) -> Any:
    return argument(node, 0, "input")


def spec_of(node: Any) -> Spec | None:
    """Of the tensor that the node gives in the dense model. None for any other value."""
    return node.meta.get("spec") if isinstance(node, Node) else None


def is_in_place(node: Node) -> bool:
    """Whether it changes its first argument and returns it."""
    spelling = _spelling(node)
    if spelling and inspect.isfunction(node.target):
        names = list(inspect.signature(node.target).parameters)
        if "inplace" in names:
            return bool(argument(node, names.index("inplace"), "inplace"))
    is_named_so = (
        spelling.endswith("_") and not spelling.endswith("__") and spelling not in ("and_", "or_", "not_")
    )
    return is_named_so or spelling.strip("_") in _AUGMENTED


def written_by(node: Node) -> list[Node]:
    """The nodes whose memory it may change."""
    if node.op in ("placeholder", "get_attr", "output") or is_own(node):
        return []
    name, written = name_of(node), [node.kwargs.get("out")]
    if not name or ("batch_norm" in name and not is_batch_norm(node)) or "instance_norm" in name:
        return node.all_input_nodes
    if is_in_place(node) or name == "setitem":
        written.append(input_of(node))
    nodes: list[Node] = []
    map_arg(written, lambda each: nodes.append(each))
    return nodes


def is_own(node: Node) -> bool:
    """Whether it calls a function of ours, which takes any strides, and changes and views no argument."""
    return getattr(node.target, "reads_any_strides", False)


def is_changed(node: Node) -> bool:
    """Whether something changes its memory in place while others can see that. No copy can stand for it."""
    return node.meta.get("is_changed", False)


def anything_writes(first: Node, last: Node) -> bool:
    """From `first` on, and before `last`."""
    while first is not last and not written_by(first):
        first = first.next
    return first is not last


def is_cast(node: Any) -> bool:
    """Whether it changes at most the dtype of a tensor."""
    if (
        name_of(node) not in ("to", "type", "type_as", "float", "half", "bfloat16")
        or node.op != "call_method"
    ):
        return False
    before, after = spec_of(input_of(node)), spec_of(node)
    is_plain = len(node.args) <= 3 and {*node.kwargs} <= {"dtype", "device", "non_blocking"}
    return is_plain and before is not None and after is not None and before.device == after.device


def activation_of(node: Node) -> str | None:
    name = name_of(node) if "out" not in node.kwargs else ""
    if name == "gelu":
        return "gelu_tanh" if argument(node, 1, "approximate") == "tanh" else name
    return name if name in ("relu", "silu") else None


def cpu_activation_of(node: Node) -> str | None:
    """One of those that only a CPU's kernels fuse."""
    name = name_of(node) if "out" not in node.kwargs and node.meta["spec"].device.type == "cpu" else ""
    if name == "hardtanh" and (argument(node, 1, "min_val"), argument(node, 2, "max_val")) == (0, 6):
        return "relu6"
    return name if name in ("relu6", "hardswish") else None


def is_batch_norm(node: Node) -> bool:
    """Only `F.batch_norm` on its running statistics."""
    is_functional = name_of(node) == "batch_norm" and inspect.isfunction(node.target)
    return is_functional and argument(node, 5, "training", False) is False


def norm_vectors(node: Node) -> list[Any] | None:
    """The mean, variance, weight and bias of a BatchNorm whose terms can be computed ahead of the graph."""
    spec = spec_of(node)
    if not is_batch_norm(node) or spec is None or spec.dtype.itemsize > 4 or not is_number(epsilon_of(node)):
        return None
    names = ("running_mean", "running_var", "weight", "bias")
    vectors = [argument(node, place, name) for place, name in enumerate(names, 1)]
    return vectors if all(is_fixed_vector(each, spec.shape[1]) for each in vectors) else None


def epsilon_of(norm: Node) -> Any:
    return argument(norm, 7, "eps", 1e-5)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_fixed_vector(node: Node | None, size: int) -> bool:
    if node is None:
        return True
    spec = spec_of(node)
    return node.op == "placeholder" and not is_changed(node) and spec is not None and spec.shape == (size,)


def layer_norm_terms(node: Node) -> tuple[Any, Any, float] | None:
    """The weight, bias and epsilon of a LayerNorm that has a kernel for feature-major tokens."""
    x, y = spec_of(input_of(node)), spec_of(node)
    if name_of(node) != "layer_norm" or x is None or y is None or x.dtype != y.dtype:
        return None
    weight, bias, epsilon = (
        argument(node, 2, "weight"),
        argument(node, 3, "bias"),
        argument(node, 4, "eps", 1e-5),
    )
    axes = argument(node, 1, "normalized_shape")
    is_plain = isinstance(axes, tuple | list) and len(axes) == 1 and is_number(epsilon)
    is_alike = all(
        each is None or getattr(spec_of(each), "dtype", None) == x.dtype for each in (weight, bias)
    )
    return (
        (weight, bias, epsilon)
        if is_plain and is_alike and can_normalize(x.shape[-1], x.dtype, x.device)
        else None
    )


def addend_of(node: Node, first: Node) -> Node | None:
    """What the node adds to `first`, if that is a tensor like it."""
    if name_of(node) != "add" or len(node.args) != 2 or node.kwargs:
        return None
    other: Any = node.args[1] if node.args[0] is first else node.args[0]
    mine, theirs = spec_of(first), spec_of(other)
    if other is first or mine is None or theirs is None or (is_in_place(node) and node.args[0] is other):
        return None
    return (
        other
        if (mine.shape, mine.dtype, mine.device) == (theirs.shape, theirs.dtype, theirs.device)
        else None
    )


def max_pool_of(node: Node) -> Pool | None:
    """Only a pool that the kernels can fuse."""
    if name_of(node) != "max_pool2d" or spec_of(node) is None or argument(node, 5, "ceil_mode"):
        return None
    size = argument(node, 1, "kernel_size")
    given = (size, argument(node, 2, "stride") or size, argument(node, 3, "padding", 0))
    *square, dilation = (_square(value) for value in (*given, argument(node, 4, "dilation", 1)))
    return None if None in square or dilation != 1 else Pool(*square)  # type: ignore[arg-type]


def _square(value: Any) -> int | None:
    values = set(value) if isinstance(value, tuple | list) else {value}
    return values.pop() if len(values) == 1 and all(type(each) is int for each in values) else None


def is_elementwise(node: Node) -> bool:
    name = name_of(node)
    return ((name in ELEMENTWISE or name == "gate") and "out" not in node.kwargs) or map_key(node) is not None


def map_key(node: Node) -> str | None:
    """The `rounding_key`, if the node is where a quantized model rounds a feature map."""
    if name_of(node) != "round_map" or len(node.args) != 3 or len(getattr(spec_of(node), "shape", ())) != 4:
        return None
    return str(node.args[2]) if getattr(node.args[1], "op", None) == "placeholder" else None


def is_pool(node: Node) -> bool:
    return name_of(node) in ("max_pool2d", "avg_pool2d") and bool(node.args)


def is_spatial_mean(node: Node) -> bool:
    """Over the whole of each map."""
    if len(getattr(spec_of(input_of(node)), "shape", ())) != 4 or spec_of(node) is None:
        return False
    if name_of(node) == "adaptive_avg_pool2d":
        return _square(argument(node, 1, "output_size")) == 1
    axes = (
        argument(node, 1, "dim")
        if name_of(node) == "mean" and not {"dtype", "out"} & {*node.kwargs}
        else None
    )
    is_literal = isinstance(axes, tuple | list) and all(type(axis) is int for axis in axes)
    return is_literal and sorted(axis % 4 for axis in axes) == [2, 3]  # type: ignore[union-attr]


def is_channel_concatenation(node: Node) -> bool:
    if name_of(node) not in ("cat", "concat") or "out" in node.kwargs or argument(node, 1, "dim") != 1:
        return False
    maps = input_of(node)
    kinds = {(len(spec.shape), spec.dtype) if (spec := spec_of(each)) else None for each in maps or [None]}
    return len(kinds) == 1 and None not in kinds


def reads_only_shape(node: Node) -> bool:
    return reads_only_metadata(node) and node.args[1:] != ("dtype",)


def reads_only_metadata(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return name_of(node) in ("size", "dim", "numel")
