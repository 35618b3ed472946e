"""softmax(query @ key * scale + first + second) @ value in Triton, for keys that fit in one tile.

A program has one head's queries, or a block of them. It rounds wherever PyTorch's separate ops do, so a
mask of huge values, or one that hides every key, gives what it gives there.
"""

import triton
import triton.language as tl


@triton.jit
def _matrix(
    base: tl.tensor, place: tl.tuple, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """`place` is the last four sizes of a tensor with five axes, and its five strides."""
    rest = head // place[1]
    start = rest // place[0] * place[4] + rest % place[0] * place[5] + head % place[1] * place[6]
    inside = (rows < place[2])[:, None] & (columns < place[3])[None, :]
    return base + start + rows[:, None] * place[7] + columns[None, :] * place[8], inside


@triton.jit
def _load(
    base: tl.tensor, place: tl.tuple, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    addresses, inside = _matrix(base, place, head, rows, columns)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    query_place: tl.tuple,
    key_place: tl.tuple,
    value_place: tl.tuple,
    out_place: tl.tuple,
    first_place: tl.tuple,
    second_place: tl.tuple,
    scale: float,
    blocks: int,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    head = (tl.program_id(0) // blocks).to(tl.int64)
    queries = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)
    keys, depth, width = tl.arange(0, KEYS), tl.arange(0, DEPTH), tl.arange(0, WIDTH)
    values = _load(value, value_place, head, keys, width)
    scores = tl.dot(_load(query, query_place, head, queries, depth), _load(key, key_place, head, depth, keys))
    scores = (scores.to(dtype).to(tl.float32) * scale).to(dtype)
    if first is not None:
        scores += _load(first, first_place, head, queries, keys)
    if second is not None:
        scores += _load(second, second_place, head, queries, keys)
    scores = tl.where((keys < key_place[3])[None, :], scores.to(tl.float32), float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = (weights * (1 / tl.sum(weights, 1))[:, None]).to(dtype)
    addresses, inside = _matrix(out, out_place, head, queries, width)
    tl.store(addresses, tl.dot(weights, values).to(dtype), inside)
