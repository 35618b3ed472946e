"""Finds the rotary embedding of queries and keys in a graph, and leaves it to the attention kernel."""

from typing import Any, NamedTuple

from torch.fx import Node

from zeroskip._graph.vocabulary import argument, is_changed, is_in_place, name_of, spec_of


class _Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    """Both are [1, tokens, features], and may cover only the first of x's features."""


def fuse_rotary(attention: Node) -> None:
    """In a simplified graph. The nodes that are no longer read stay in it."""
    layer, q, k, v = attention.args
    of_q, of_k = _rotation(q), _rotation(k)
    if of_q and of_k and of_q[1:] == of_k[1:]:
        attention.args = layer, of_q.x, of_k.x, v, of_q.cos, of_q.sin


def _rotation(node: Any) -> _Rotation | None:
    if not (parts := _joined(node)):
        return _whole_rotation(node)
    if (rotation := _whole_rotation(parts[0])) is None:
        return None
    width, size = _width(rotation.x), _width(node)
    x = _sliced(rotation.x, 0, width)
    return rotation._replace(x=x) if x and x is _sliced(parts[1], width, size) and _width(x) == size else None


def _whole_rotation(node: Any) -> _Rotation | None:
    """x * cos + cat(-x[half:], x[:half]) * sin."""
    terms = [_operands(term, "mul", 2) for term in _operands(node, "add", 2)]
    if not (terms and all(terms)):
        return None
    (x, cos), (turned, sin) = terms
    halves, width = _joined(turned), _width(x)
    if not (halves and (negated := _operands(halves[0], "neg", 1))) or width % 2:
        return None
    sources = _sliced(negated[0], width // 2, width), _sliced(halves[1], 0, width // 2)
    spec, tables = x.meta["spec"], [_table(cos), _table(sin)]
    is_alike = len(spec.shape) == 4 and spec.dtype == node.meta["spec"].dtype
    if is_alike and sources == (x, x) and all(_shape(each) == (1, *spec.shape[2:]) for each in tables):
        return _Rotation(x, *tables)
    return None


def _table(node: Node) -> Any:
    """What was given an axis for the heads."""
    is_widened = name_of(node) == "unsqueeze" and argument(node, 1, "dim") == 1
    return node.args[0] if is_widened and not is_changed(node) else None


def _operands(node: Any, name: str, count: int) -> tuple[Any, ...]:
    is_match = name_of(node) == name and len(node.args) == count and not (node.kwargs or is_in_place(node))
    return node.args if is_match and all(map(_is_fixed, (node, *node.args))) else ()


def _joined(node: Any) -> tuple[Any, ...]:
    """The two tensors that it concatenates along the features."""
    is_match = name_of(node) == "cat" and argument(node, 1, "dim") in (-1, 3) and len(_shape(node)) == 4
    parts = tuple(argument(node, 0, "tensors")) if is_match else ()
    return parts if len(parts) == 2 and all(map(_is_fixed, (node, *parts))) else ()


def _sliced(node: Any, start: int, stop: int) -> Any:
    """The tensor of which it is this range of features."""
    if name_of(node) != "getitem" or not _is_fixed(source := node.args[0]):
        return None
    index = node.args[1]
    if not (isinstance(index, tuple) and index[:-1] == (...,) and isinstance(index[-1], slice)):
        return None
    return source if index[-1].indices(_width(source)) == (start, stop, 1) else None


def _is_fixed(node: Any) -> bool:
    return bool(_shape(node)) and not is_changed(node)


def _shape(node: Any) -> tuple[int, ...]:
    return spec.shape if (spec := spec_of(node)) else ()


def _width(node: Node) -> int:
    return _shape(node)[-1]
