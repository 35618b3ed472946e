"""Finds RMSNorms and gates, whatever casts between float types they have, and makes each one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from zeroskip._graph import vocabulary
from zeroskip._graph.specs import Spec
from zeroskip._graph.vocabulary import argument, input_of, is_cast, is_number, name_of, spec_of
from zeroskip._kernels.tokenwise.rows import Formula
from zeroskip._ops.tokenwise import tokenwise

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Match(NamedTuple):
    nodes: list[Node]
    """The last gives the result. Each of the others goes too, unless something else reads it."""
    formula: Formula
    x: Node
    other: Node | None = None
    gain: Node | None = None
    bias: Node | None = None


def fuse_norms_and_gates(graph: Graph) -> None:
    """In place. It comes before the steps are found, so that no layer takes in a gate's activation."""
    for node in [each for each in graph.nodes if name_of(each) in ("mean", "rms_norm")]:
        if start := _written_out(node) if name_of(node) == "mean" else _functional(node):
            replace(_with_residual(_with_gain(start)))
    for node in [each for each in graph.nodes if name_of(each) in ("silu", "gelu")]:
        if gate := _gate(node):
            replace(gate)


def replace(match: Match) -> None:
    """Unless no kernel would serve, or its operands may change while it is computed."""
    *inner, last = match.nodes
    x, y = match.x.meta["spec"], last.meta["spec"]
    if not _keeps_strides(x, y) or y.dtype not in _FLOATS or x.dtype not in (y.dtype, torch.float32):
        return
    if vocabulary.anything_writes(min(match.nodes), last):
        return
    formula = match.formula._replace(dtype=y.dtype)
    with last.graph.inserting_before(last):
        result = last.graph.call_function(tokenwise(formula), match[2:])
    result.meta = last.meta | {"formula": formula}
    last.replace_all_uses_with(result)
    for node in sorted({*inner, last}, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def layer_norm_at(node: Node) -> Match | None:
    """With the casts around it."""
    nodes: list[Node] = []
    x, epsilon = _uncast(input_of(node), nodes), argument(node, 4, "eps", 1e-5)
    gain, bias = (_uncast(argument(node, *place), nodes) for place in ((2, "weight"), (3, "bias")))
    if not (_has_one_axis(node) and is_number(epsilon) and (spec := spec_of(x))):
        return None
    formula = Formula("layer_norm", spec.dtype, epsilon=float(epsilon))
    match = _with_cast(Match([*nodes, node], formula, x, None, gain, bias))
    dtypes = {getattr(spec_of(each), "dtype", None) for each in (gain, bias, match.nodes[-1]) if each}
    return match if dtypes == {spec.dtype} else None


def _written_out(mean: Node) -> Match | None:
    """x * rsqrt(mean(x * x) + epsilon), or x / sqrt(...)."""
    nodes: list[Node] = []
    square = _uncast(input_of(mean), nodes)
    base = _uncast(_base_of(square), nodes)
    spec, axes = spec_of(base), argument(mean, 1, "dim")
    axis = axes[0] if isinstance(axes, tuple | list) and len(axes) == 1 else axes
    is_plain = not {"dtype", "out"} & {*mean.kwargs} and argument(mean, 2, "keepdim") is True
    if spec is None or not is_plain or type(axis) is not int or axis not in (-1, len(spec.shape) - 1):
        return None
    nodes, epsilon = _reader([*nodes, square, mean], "add")
    if not is_number(epsilon):
        return None
    power, exponent = _reader(nodes, "pow")
    inverse = power if is_number(exponent) and exponent == -0.5 else _reader(nodes, "rsqrt")[0]
    root = _reader(nodes, "sqrt")[0]
    nodes, x = _reader(inverse, "mul") if inverse else _reader(root, "truediv", "div", place=1)
    casts: list[Node] = []
    if not nodes or _uncast(x, casts) is not base:
        return None
    return Match([*casts, *nodes], Formula("rms_norm", spec.dtype, epsilon=float(epsilon)), base)


def _base_of(square: Any) -> Any:
    if name_of(square) == "square" and _is_plain(square, 1):
        return square.args[0]
    if name_of(square) in ("pow", "mul") and _is_plain(square, 2):
        base, second = square.args
        is_square = second is base if name_of(square) == "mul" else is_number(second) and second == 2
        return base if is_square else None
    return None


def _functional(node: Node) -> Match | None:
    nodes: list[Node] = []
    x, gain = _uncast(input_of(node), nodes), _uncast(argument(node, 2, "weight"), nodes)
    given, epsilon = spec_of(input_of(node)), argument(node, 3, "eps")
    # The default for 16 bits differs between PyTorch's devices and releases.
    if given and given.dtype == torch.float32 and epsilon is None:
        epsilon = torch.finfo(given.dtype).eps
    if not (given and _has_one_axis(node) and is_number(epsilon)):
        return None
    return Match([*nodes, node], Formula("rms_norm", given.dtype, epsilon=float(epsilon)), x, None, gain)


def _with_gain(match: Match) -> Match:
    """Gemma multiplies by 1 + weight."""
    nodes, factor = _reader(match.nodes, "mul")
    made: list[Node] = []
    gain, offset = _uncast(factor, made), 0
    if name_of(gain) == "add" and _is_plain(gain, 2) and any(map(is_number, gain.args)):
        made.append(gain)
        gain, offset = sorted(gain.args, key=is_number)
        gain = _uncast(gain, made)
    spec, x = spec_of(gain), match.x.meta["spec"]
    if spec and not match.gain and spec.shape == x.shape[-1:] and spec.dtype in _FLOATS:
        formula = match.formula._replace(offset=float(offset))
        match = match._replace(nodes=[*made, *nodes], formula=formula, gain=gain)
    return _with_cast(match)


def _with_residual(match: Match) -> Match:
    """Gemma 2 and OLMo 2 normalize a layer's output, and add the residual after that."""
    last = match.nodes[-1]
    nodes, other = _reader([last], "add")
    if len(nodes) == 2 and spec_of(other) and all(_is_like(each, last) for each in (other, nodes[1])):
        return match._replace(nodes=[*match.nodes, nodes[1]], other=other)
    return match


def _with_cast(match: Match) -> Match:
    """Up to the last cast back to the dtype of x. An RMSNorm of float32 may also end in 16 bits."""
    dtype, casts = match.x.meta["spec"].dtype, _casts_after(match.nodes[-1])
    may_narrow = match.formula.kind == "rms_norm" and dtype == torch.float32
    while casts and not may_narrow and casts[-1].meta["spec"].dtype != dtype:
        casts.pop()
    return match._replace(nodes=[*match.nodes, *casts])


def _gate(activation: Node) -> Match | None:
    name, casts = vocabulary.activation_of(activation), list[Node]()
    nodes, other = _reader([activation], "mul")
    x, other = _uncast(input_of(activation), casts), _uncast(other, casts)
    if not (name and spec_of(other) and (spec := spec_of(x))) or vocabulary.is_in_place(activation):
        return None
    match = _with_cast(Match([*casts, *nodes], Formula("gate", spec.dtype, name), x, other))
    # A feature map's activation is better off in its convolution's epilogue.
    is_alike = len(spec.shape) != 4 and all(_is_like(each, match.nodes[-1]) for each in (x, other))
    return match if is_alike else None


def _reader(nodes: Sequence[Node], *names: str, place: int | None = None) -> tuple[list[Node], Any]:
    """The nodes and the one op that reads the last, through any casts; and that op's other operand."""
    if not nodes:
        return [], None
    nodes = [*nodes, *_casts_after(nodes[-1])]
    user, *others = nodes[-1].users or [None]
    is_unary = names[0] in ("rsqrt", "sqrt")
    if user is None or others or name_of(user) not in names or not _is_plain(user, 1 if is_unary else 2):
        return [], None
    places = [i for i, each in enumerate(user.args) if each is nodes[-1]]
    if len(places) > 1 or (names[0] not in ("add", "mul") and places != [place or 0]):
        return [], None
    return [*nodes, user], None if is_unary else user.args[1 - places[0]]


def _casts_after(node: Node) -> list[Node]:
    casts = []
    while len(node.users) == 1 and _is_float_cast(user := next(iter(node.users))) and input_of(user) is node:
        casts.append(node := user)
    return casts


def _uncast(value: Any, casts: list[Node]) -> Any:
    """What it was before any casts that lose nothing, which are added to the list."""
    while _is_float_cast(value) and value.meta["spec"].dtype == torch.float32:
        casts.append(value)
        value = input_of(value)
    return value


def _is_float_cast(node: Any) -> bool:
    return is_cast(node) and all(each.meta["spec"].dtype in _FLOATS for each in (node, input_of(node)))


def _is_plain(node: Node, operands: int) -> bool:
    is_pure = not (node.kwargs or vocabulary.is_in_place(node))
    return len(node.args) == operands and is_pure and spec_of(node) is not None


def _has_one_axis(norm: Node) -> bool:
    axes = argument(norm, 1, "normalized_shape")
    return isinstance(axes, tuple | list) and len(axes) == 1 and spec_of(norm) is not None


def _is_like(operand: Node, result: Node) -> bool:
    own, wanted = operand.meta["spec"], result.meta["spec"]
    return own.dtype == wanted.dtype and _keeps_strides(own, wanted)


def _keeps_strides(x: Spec, y: Spec) -> bool:
    """Whether features are adjacent, and y lies in memory in the order of x."""
    if (x.shape, x.device) != (y.shape, y.device) or x.strides[-1:] != (1,):
        return False
    orders = [
        sorted((axis for axis, size in enumerate(x.shape) if size > 1), key=each.strides.__getitem__)
        for each in (x, y)
    ]
    return orders[0] == orders[1] and 0 not in x.strides
