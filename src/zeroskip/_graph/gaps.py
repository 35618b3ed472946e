"""Tells whether a layer's output may be a slice of a wider tensor, with gaps between its tokens."""

from torch.fx import Node

from zeroskip._graph import vocabulary
from zeroskip._graph.vocabulary import name_of, spec_of
from zeroskip._ops import to_layout

# They give a new tensor, whose strides follow at most the order of their input's.
_COMPUTING = {"neg", "clone", "cat", "concat", "stack", "mean", "sum", "softmax", "layer_norm", "rms_norm"}
_COMPUTING |= {"linear", "matmul", "bmm", "einsum", "scaled_dot_product_attention"}
# They give views that exist whatever the strides.
_VIEWING = {"transpose", "permute", "getitem", "chunk", "split", "unbind", "unsqueeze", "squeeze", "expand"}
_VIEWING |= {"unflatten", "narrow", "select"}
_CASTING = {"to", "type_as", "float", "half", "bfloat16"}


def allows_gaps(output: Node) -> bool:
    """Whether the graph computes the same then, and hands the gaps to no code that could see them."""
    tokens = output.meta["spec"].shape[:-1]
    # With each tensor, whether it is still the layer's tokens, each with its features in one run.
    pending = [(output, True)]
    while pending:
        node, is_in_order = pending.pop()
        for user in node.users:
            name, spec = name_of(user), spec_of(user)
            if vocabulary.reads_only_metadata(user) or vocabulary.is_own(user):
                continue
            if "out" in user.kwargs:
                return False
            if name in ("view", "reshape") and is_in_order and spec and spec.shape[: len(tokens)] == tokens:
                pending.append((user, True))
            elif name in _VIEWING:
                pending.append((user, False))
            elif name in _CASTING:
                if spec is None or spec.dtype == getattr(spec_of(node), "dtype", spec.dtype):
                    pending.append((user, is_in_order and vocabulary.input_of(user) is node))
            elif vocabulary.is_elementwise(user) or name in _COMPUTING:
                if vocabulary.is_in_place(user) and vocabulary.input_of(user) is node:
                    pending.append((user, is_in_order))
            # These may now copy where they gave a view, which only a change in place could tell.
            elif not (name == "contiguous" or user.target is to_layout) or vocabulary.is_changed(output):
                return False
    return True
