"""Cached attention in Triton: two kernels for a prompt pass, and one for the steps that step.cu cannot run.

Whatever `reserve` or `schedule` changes is read from two tables of int64:

    places    the cache's address, its number of slots, then each sequence's first slot and length
    segments  [4, SEGMENTS]: first token, count, the sequence's first slot, first position

A tensor's strides are those of its heads, tokens and features. Scores are kept as powers of two.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row that has seen no key yet gives no NaN.
_LOWEST = tl.constexpr(-1e38)


@triton.jit
def _head(
    places: tl.tensor,
    offset: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """Points to a slot of one head. The heads of the values follow those of the keys."""
    element = tl.load(places + 1) * (offset + head * SIZE) + slot * SIZE
    address = tl.load(places) + element * (dtype.primitive_bitwidth // 8)
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), ALIGNMENT)


@triton.jit
def _rotated(
    x: tl.tensor,
    strides: tl.tuple,
    head: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    rotation: tl.tuple,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """Rows of features, or of zeros where not `wanted`."""
    feature = tl.arange(0, WIDTH)[None, :]
    x += head.to(tl.int64) * strides[0] + token.to(tl.int64) * strides[1]
    rows = tl.load(x + feature.to(tl.int64) * strides[2], wanted & (feature < SIZE), 0.0)
    if ROTATED > 0:
        cos, cos_token, cos_feature, sin, sin_token, sin_feature = rotation
        turns, is_low = wanted & (feature < ROTATED), feature < ROTATED // 2
        partner = tl.where(is_low, feature + ROTATED // 2, feature - ROTATED // 2)
        others = tl.load(x + partner.to(tl.int64) * strides[2], turns, 0.0).to(tl.float32)
        cos = tl.load(cos + token * cos_token + feature * cos_feature, turns, 1.0).to(tl.float32)
        sin = tl.load(sin + token * sin_token + feature * sin_feature, turns, 0.0).to(tl.float32)
        rows = (rows.to(tl.float32) * cos + tl.where(is_low, -others, others) * sin).to(rows.dtype)
    return rows


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A running softmax: each row's highest score, the sum of its weights, and its weighted values."""
    highest = tl.full((ROWS,), _LOWEST, tl.float32)
    return highest, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _accumulate(
    state: tl.tuple,
    q: tl.tensor,
    cache: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    band: tl.tuple,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds the positions from `begin` to `end`, of which a row sees those from `band[0]` to `band[1]`.

    Without a band the tiles must be whole, and every row sees all.
    """
    highest, total, sums = state
    keys, values = cache
    feature = tl.arange(0, q.shape[1])[None, :]
    offsets = tl.arange(0, TILE)[:, None] * SIZE + feature
    for start in range(begin, end, TILE):
        position, first = start + tl.arange(0, TILE), tl.cast(start, tl.int64) * SIZE
        inside = feature < SIZE
        if band is not None:
            inside = inside & (position < end)[:, None]
        k = tl.load(keys + first + offsets, inside, 0.0)
        v = tl.load(values + first + offsets, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if SOFTCAP is None:
            scores *= scale * _LOG2_E
        else:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        if band is not None:
            is_seen = (position[None, :] >= band[0]) & (position[None, :] <= band[1])
            scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision=PRECISION)
    return highest, total, sums


@triton.jit
def _merged(
    partials: tl.tensor,
    logarithms: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The mean of `count` blocks' results, each weighted by the sum of its weights."""
    ROWS: tl.constexpr = wanted.shape[0]
    highest, total, sums = _nothing_seen(ROWS, WIDTH)
    for start in range(0, count, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[:, None]
        row, exists = split * ROWS + tl.arange(0, ROWS)[None, :], (split < count) & wanted[None, :]
        elements = row[:, :, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
        results = tl.load(partials + elements, exists[:, :, None], 0.0, cache_modifier=".cg")
        scores = tl.load(logarithms + row, exists, _LOWEST, cache_modifier=".cg")
        higher = tl.maximum(highest, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - higher[None, :]), tl.exp2(highest - higher)
        highest, total = higher, total * decay + tl.sum(weights, 0)
        sums = sums * decay[:, None] + tl.sum(results * weights[:, :, None], 0)
    return sums * (1 / total)[:, None]


@triton.jit(do_not_specialize=["position_stride", "offset", "window"])
def step(
    out: tl.tensor,
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    rotation: tl.tuple,
    positions: tl.tensor,
    position_stride: int,
    partials: tl.tensor,
    logarithms: tl.tensor,
    arrivals: tl.tensor,
    places: tl.tensor,
    offset: int,
    window: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROTATED: tl.constexpr,
    PRECISION: tl.constexpr,
    SEQUENCES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    """A block has one token, up to ROWS query heads of one key head, and a share of the positions.

    The last of the blocks that share the positions merges their results, and resets their counter.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    PARTS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    unit, split = tl.program_id(0), tl.program_id(1)
    token, head, first_row = unit // (PARTS * KEYS), unit // PARTS % KEYS, unit % PARTS * ROWS
    position = tl.load(positions + token * position_stride)
    slot = tl.load(places + 2 + 2 * token, token < SEQUENCES, 0)
    length = tl.load(places + 3 + 2 * token, token < SEQUENCES, 0)
    keys = _head(places, offset, head, slot, dtype, SIZE, ALIGNMENT)
    values = _head(places, offset, KEYS + head, slot, dtype, SIZE, ALIGNMENT)
    # A product has at least 16 rows.
    row, feature = tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)[None, :]
    is_query, always = (row < ROWS) & (first_row + row < GROUP), tl.full((1, 1), True, tl.int1)
    first_query = head * GROUP + first_row
    new_k = _rotated(k, k_strides, head, token, always, rotation, SIZE, WIDTH, ROTATED)
    new_v = _rotated(v, v_strides, head, token, always, rotation, SIZE, WIDTH, 0)
    queries = _rotated(q, q_strides, first_query + row, token, is_query, rotation, SIZE, WIDTH, ROTATED)
    # An idle token sees no position.
    after = tl.where((position >= 0) & (position < length), position + 1, 0).to(tl.int32)
    seen = tl.minimum(after, window)
    each = tl.maximum(tl.cdiv(seen, TILE * tl.num_programs(1)), 1) * TILE
    begin, splits = after - seen + split * each, tl.cdiv(seen, each)
    end = tl.minimum(begin + each, after)
    out += (token.to(tl.int64) * (KEYS * GROUP) + first_query) * SIZE
    # The block that will read the new entry writes it.
    is_new = (feature < SIZE) & (split == splits - 1)
    tl.store(keys + position * SIZE + feature, new_k, is_new)
    tl.store(values + position * SIZE + feature, new_v, is_new)
    if split < tl.maximum(splits, 1):
        tl.debug_barrier()
        highest, total, sums = _accumulate(
            _nothing_seen(16, WIDTH), queries, (keys, values), begin, end, (begin, end - 1),
            scale, SOFTCAP, SIZE, TILE, PRECISION,
        )  # fmt: skip
        results = sums * (1 / tl.where(splits > 0, total, 1.0))[:, None]
        if splits <= 1:
            tl.store(out + row * SIZE + feature, results.to(dtype), is_query & (feature < SIZE))
        else:
            partials += unit * tl.num_programs(1) * (ROWS * WIDTH)
            logarithms += unit * tl.num_programs(1) * ROWS
            tl.store(partials + (split * ROWS + row) * WIDTH + feature, results, is_query)
            tl.store(logarithms + split * ROWS + row, (highest + tl.log2(total))[:, None], is_query)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + unit, 1, sem="acq_rel") == splits - 1:
                tl.store(arrivals + unit, 0)
                own = tl.arange(0, ROWS)
                wanted = first_row + own < GROUP
                merged = _merged(partials, logarithms, splits, wanted, WIDTH, MERGED).to(dtype)
                tl.store(out + own[:, None] * SIZE + feature, merged, wanted[:, None] & (feature < SIZE))


@triton.jit
def _segments(segments: tl.tensor, tokens: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tuple:
    """The table's rows. No segment reaches beyond the pass, even if it was meant for a longer one."""
    segments += tl.arange(0, SEGMENTS)
    firsts, counts = tl.load(segments).to(tl.int32), tl.load(segments + SEGMENTS).to(tl.int32)
    slots, starts = tl.load(segments + 2 * SEGMENTS), tl.load(segments + 3 * SEGMENTS).to(tl.int32)
    return firsts, tl.maximum(tl.minimum(counts, tokens - firsts), 0), slots, starts


@triton.jit(do_not_specialize=["offset"])
def store_prompt(
    out: tl.tensor,
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    rotation: tl.tuple,
    segments: tl.tensor,
    tokens: int,
    places: tl.tensor,
    offset: int,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROTATED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes ROWS tokens of one head: keys and values to the cache, or queries to `out`, zero where idle."""
    dtype: tl.constexpr = out.dtype.element_ty
    token, feature = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    head, exists = tl.program_id(1), token < tokens
    firsts, counts, slots, starts = _segments(segments, tokens, SEGMENTS)
    is_live = token < tl.sum(counts, 0)
    if head < KEYS:
        is_own = (token >= firsts[None, :]) & (token < (firsts + counts)[None, :])
        slot = token + tl.sum(tl.where(is_own, (slots + starts - firsts)[None, :], 0), 1)[:, None]
        elements, inside = slot * SIZE + feature, is_live & (feature < SIZE)
        new_k = _rotated(k, k_strides, head, token, exists, rotation, SIZE, WIDTH, ROTATED)
        new_v = _rotated(v, v_strides, head, token, exists, rotation, SIZE, WIDTH, 0)
        tl.store(_head(places, offset, head, 0, dtype, SIZE, ALIGNMENT) + elements, new_k, inside)
        tl.store(_head(places, offset, KEYS + head, 0, dtype, SIZE, ALIGNMENT) + elements, new_v, inside)
    else:
        queries = _rotated(q, q_strides, head - KEYS, token, exists, rotation, SIZE, WIDTH, ROTATED)
        row = token.to(tl.int64) * (KEYS * GROUP) + head - KEYS
        tl.store(out + row * SIZE + feature, tl.where(is_live, queries, 0.0), exists & (feature < SIZE))


@triton.jit(do_not_specialize=["tokens", "offset", "window"])
def attend_prompt(
    out: tl.tensor,
    segments: tl.tensor,
    tokens: int,
    places: tl.tensor,
    offset: int,
    window: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
    SEGMENTS: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Replaces the queries in `out` by their results.

    For each key head, a segment has a row for each of its tokens and each query head of the group. A block
    has ROWS of them. The last rows see the most positions, so they start first.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    firsts, counts, slots, starts = _segments(segments, tokens, SEGMENTS)
    blocks = tl.cdiv(counts * GROUP, ROWS)
    head, block = tl.program_id(0) % KEYS, tl.sum(blocks, 0) - 1 - tl.program_id(0) // KEYS
    if block >= 0:
        within = block - (tl.cumsum(blocks, 0) - blocks)
        is_own = (within >= 0) & (within < blocks)
        first, count = tl.sum(tl.where(is_own, firsts, 0), 0), tl.sum(tl.where(is_own, counts, 0), 0)
        slot, start = tl.sum(tl.where(is_own, slots, 0), 0), tl.sum(tl.where(is_own, starts, 0), 0)
        first_row = tl.sum(tl.where(is_own, within, 0), 0) * ROWS
        row, feature = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        token = (first + row // GROUP).to(tl.int64)
        elements = out + ((token * KEYS + head) * GROUP + row % GROUP) * SIZE + feature
        inside = (row < count * GROUP) & (feature < SIZE)
        queries = tl.load(elements, inside, 0.0)
        keys = _head(places, offset, head, slot, dtype, SIZE, ALIGNMENT)
        cache = keys, _head(places, offset, KEYS + head, slot, dtype, SIZE, ALIGNMENT)

        position = start + tl.minimum(row // GROUP, count - 1)
        earliest = start + first_row // GROUP
        end = start + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
        band, begin = (position - window + 1, position), tl.maximum(earliest - window + 1, 0)
        state = _nothing_seen(ROWS, WIDTH)
        # Only the tiles at the window's far edge, and those on the diagonal, need a mask.
        if HAS_WINDOW:
            edge = tl.minimum(begin + tl.cdiv(tl.maximum(end - window, 0) - begin, TILE) * TILE, end)
            state = _accumulate(
                state, queries, cache, begin, edge, band, scale, SOFTCAP, SIZE, TILE, PRECISION
            )
            begin = edge
        diagonal = begin + tl.maximum(earliest + 1 - begin, 0) // TILE * TILE
        state = _accumulate(
            state, queries, cache, begin, diagonal, None, scale, SOFTCAP, SIZE, TILE, PRECISION
        )
        state = _accumulate(state, queries, cache, diagonal, end, band, scale, SOFTCAP, SIZE, TILE, PRECISION)
        tl.store(elements, (state[2] * (1 / state[1])[:, None]).to(dtype), inside)
