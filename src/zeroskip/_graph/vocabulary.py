"""What the nodes of a traced graph mean. A node that is not known here is left alone."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from zeroskip._graph.specs import Spec
from zeroskip._kernels.layer_norm import can_normalize
from zeroskip._kernels.problem import Pool
from zeroskip._nn.affine import normalize

# Other libraries' classes go by name, so that they need not be imported.
_ACTIVATION_CLASSES = {
    "transformers.GELUActivation": "gelu",
    "transformers.GELUTanh": "gelu_tanh",
    "transformers.NewGELUActivation": "gelu_tanh",
    "transformers.PytorchGELUTanh": "gelu_tanh",
    "transformers.SiLUActivation": "silu",
}
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.SiLU, F.silu), "silu"),
    **dict.fromkeys((nn.GELU, F.gelu), "gelu"),
}
_DROPOUTS = {nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout}
_ADDS = {operator.add, torch.add, "add", "add_"}
_ELEMENTWISE = {
    *(
        nn.ReLU6,
        nn.LeakyReLU,
        nn.ELU,
        nn.Hardswish,
        nn.Hardsigmoid,
        nn.Hardtanh,
        nn.Mish,
        nn.Sigmoid,
        nn.Tanh,
    ),
    *(
        F.relu6,
        F.leaky_relu,
        F.elu,
        F.hardswish,
        F.hardsigmoid,
        F.hardtanh,
        F.mish,
        torch.sigmoid,
        torch.tanh,
    ),
    *(operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.mul, torch.square),
    *("add", "mul", "sigmoid", "tanh", "square"),
}
_POOLS = {nn.MaxPool2d, nn.AvgPool2d, F.max_pool2d, F.avg_pool2d}
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


def library_name(module: nn.Module) -> str:
    return f"{type(module).__module__.partition('.')[0]}.{type(module).__name__}"


def is_known_activation(module: nn.Module) -> bool:
    return library_name(module) in _ACTIVATION_CLASSES


def has_statistics(norm: nn.Module) -> bool:
    return getattr(norm, "running_var", None) is not None


def spec_of(node: Any) -> Spec | None:
    """Of the tensor that the node gave on the example. None for any other value."""
    return node.meta.get("spec") if isinstance(node, Node) else None


def module_of(node: Node) -> Any:
    """The module that the node calls, unless it has hooks, which must see its true input and output."""
    return node.meta.get("module")


def _callee(node: Node) -> Any:
    if node.op == "call_module":
        return type(module_of(node))
    return node.target if node.op in ("call_function", "call_method") else None


def _setting(node: Node, place: int, name: str, default: Any = None) -> Any:
    if node.op == "call_module":
        return getattr(module_of(node), name, default)
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def input_of(node: Node) -> Any:
    if node.target is normalize:
        return node.args[1]
    return node.args[0] if node.args else None


def is_identity(node: Node) -> bool:
    """In eval mode."""
    callee = _callee(node)
    if callee in (F.dropout, F.dropout2d):
        return _setting(node, 2, "training", True) is False
    if getattr(callee, "__name__", "") == "stochastic_depth" and callee.__module__.startswith("torchvision."):
        return _setting(node, 3, "training", True) is False
    return callee in _DROPOUTS


def is_in_place(node: Node) -> bool:
    if node.op == "call_module":
        return node.meta.get("in_place", False)
    name = node.target if node.op == "call_method" else getattr(_callee(node), "__name__", "")
    named_so = (
        str(name).endswith("_") and not str(name).endswith("__") and name not in ("and_", "or_", "not_")
    )
    return named_so or node.kwargs.get("inplace") is True


def activation_of(node: Node) -> str | None:
    if module_of(node) is not None and is_known_activation(module_of(node)):
        return _ACTIVATION_CLASSES[library_name(module_of(node))]
    name = _ACTIVATIONS.get(_callee(node))
    return "gelu_tanh" if name == "gelu" and _setting(node, 1, "approximate") == "tanh" else name


def norm_of(node: Node) -> str | None:
    """The name of the BatchNorm that the node applies, under the traced module."""
    if node.target is normalize:
        return str(node.args[0].target)  # type: ignore[union-attr]
    norm = module_of(node)
    if isinstance(norm, _NORMS) and any(type(norm).forward is kind.forward for kind in _NORMS):
        return str(node.target) if has_statistics(norm) else None
    return None


def is_layer_norm(node: Node) -> bool:
    """Only one that has a kernel for feature-major tokens."""
    spec = spec_of(input_of(node)) if _callee(node) in (nn.LayerNorm, F.layer_norm) else None
    if spec is None or spec.dtype != getattr(spec_of(node), "dtype", None):
        return False
    is_last_axis = _setting(node, 1, "normalized_shape") in (spec.shape[-1:], [*spec.shape[-1:]])
    return is_last_axis and can_normalize(spec.shape[-1], spec.dtype, spec.device)


def addend_of(node: Node, first: Node) -> Node | None:
    """What the node adds to `first`, if that is a tensor like it."""
    if _callee(node) not in _ADDS or len(node.args) != 2 or node.kwargs:
        return None
    if is_in_place(node) and node.args[0] is not first:
        return None
    other = node.args[1] if node.args[0] is first else node.args[0]
    mine, theirs = spec_of(first), spec_of(other)
    if other is first or not isinstance(other, Node) or mine is None or theirs is None:
        return None
    return (
        other
        if (mine.shape, mine.dtype, mine.device) == (theirs.shape, theirs.dtype, theirs.device)
        else None
    )


def max_pool_of(node: Node) -> Pool | None:
    """Only a pool that the kernels can fuse."""
    if _callee(node) not in (nn.MaxPool2d, F.max_pool2d):
        return None
    size = _setting(node, 1, "kernel_size")
    given = (size, _setting(node, 2, "stride") or size, _setting(node, 3, "padding", 0))
    square = [_square(value) for value in (*given, _setting(node, 4, "dilation", 1))]
    if None in square or square[3] != 1 or _setting(node, 5, "ceil_mode") or spec_of(node) is None:
        return None
    return Pool(*square[:3])  # type: ignore[arg-type]


def _square(value: Any) -> int | None:
    values = set(value) if isinstance(value, tuple | list) else {value}
    return values.pop() if len(values) == 1 and all(type(each) is int for each in values) else None


def is_elementwise(node: Node) -> bool:
    return (_callee(node) in _ELEMENTWISE or activation_of(node) is not None) and "out" not in node.kwargs


def is_pool(node: Node) -> bool:
    return _callee(node) in _POOLS and bool(node.args)


def is_global_pool(node: Node) -> bool:
    is_adaptive = _callee(node) in (nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d)
    return is_adaptive and bool(node.args) and _square(_setting(node, 1, "output_size")) == 1


def is_spatial_mean(node: Node) -> bool:
    axes = _setting(node, 1, "dim") if _callee(node) in ("mean", torch.mean) else None
    is_literal = isinstance(axes, tuple | list) and all(type(axis) is int for axis in axes)
    return is_literal and sorted(axis % 4 for axis in axes) == [2, 3]  # type: ignore[union-attr]


def is_channel_concatenation(node: Node) -> bool:
    if _callee(node) not in (torch.cat, torch.concat) or "out" in node.kwargs:
        return False
    return isinstance(input_of(node), tuple | list) and _setting(node, 1, "dim") == 1


def reads_only_metadata(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return _callee(node) in ("size", "dim")
