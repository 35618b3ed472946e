"""The vector-wise product in Triton: any dtype, any strides, any size, and any GPU from sm_80 on.

A program is one group of rows by WIDTH positions. For DEPTH kept columns at a time it gathers the
matching inputs into a dense tile, and multiplies that by the group's dense run of weights.

Batch sizes and strides are passed in units of RUN elements. Multiplying them back here proves to the
compiler that runs of RUN positions are adjacent and aligned, with no variant for each size.
"""

import triton
import triton.language as tl


@triton.jit
def _offsets(
    sample: tl.tensor, row: tl.tensor, column: tl.tensor, strides: tl.tuple, RUN: tl.constexpr
) -> tl.tensor:
    sample_offset = sample if RUN > 1 else sample * strides[0]
    return sample_offset + (row * strides[2] + column * strides[3]) * RUN


@triton.jit
def _activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = y * tl.sigmoid(y * (1.5957691216057308 + 0.07135481627260025 * y * y))
    elif ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    return y


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores would cut the low bits off, which biases every sum."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < 3e38, rounded, x)


@triton.jit
def _round_to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 leaves the nearest whole number in the low bits, with ties to even."""
    x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -128.0), 127.0)
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["groups", "samples", "batch", "runs"])
def gather_product(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    weight_scale: tl.tensor,
    sample_scale: tl.tensor,
    residual_scale: tl.tensor,
    output_scale: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    first_channel: tl.tensor,
    groups: tl.tensor,
    samples: tl.tensor,
    batch: tl.tensor,
    runs: tl.tensor,
    image: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    y_strides: tl.tuple,
    CHANNELS: tl.constexpr,
    FILTER: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    height, width, _, out_width = image
    group = tl.program_id(0) % groups
    n = (tl.program_id(0) // groups).to(INDEX) * WIDTH + tl.arange(0, WIDTH)
    exists = n // RUN < runs
    pixel = n // RUN // batch
    sample = tl.max_contiguous(tl.multiple_of(n - pixel * batch * RUN, RUN), RUN)
    out_row, out_column = pixel // out_width, pixel % out_width
    top, left = out_row * STRIDE[0] - PADDING[0], out_column * STRIDE[1] - PADDING[1]
    corner = _offsets(sample, top, left, x_strides, RUN)
    if first_channel is not None:
        corner += tl.load(first_channel + group).to(INDEX) * x_strides[1] * RUN

    # A product has at least 16 rows, so a shorter group is repeated.
    ROWS: tl.constexpr = max(LENGTH, 16)
    slot, end = tl.arange(0, ROWS) % LENGTH, tl.load(last + group)
    sums = tl.zeros((ROWS, WIDTH), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(tl.load(first + group), end, DEPTH):
        k = start + tl.arange(0, DEPTH)
        column = tl.load(columns + k, mask=k < end, other=0)
        inside = (k < end)[:, None] & exists[None, :]
        if FILTER[0] * FILTER[1] > 1:
            tap = column // CHANNELS
            down, across = tap // FILTER[1] * DILATION[0], tap % FILTER[1] * DILATION[1]
            offset = (column % CHANNELS).to(INDEX) * x_strides[1]
            offset += down.to(INDEX) * x_strides[2] + across.to(INDEX) * x_strides[3]
        else:
            down, across = column * 0, column * 0
            offset = column.to(INDEX) * x_strides[1]
        if PADDING[0] + PADDING[1] > 0:
            in_row, in_column = top[None, :] + down[:, None], left[None, :] + across[:, None]
            inside &= (in_row >= 0) & (in_row < height) & (in_column >= 0) & (in_column < width)
        inputs = tl.load(x + (offset * RUN)[:, None] + corner[None, :], mask=inside, other=0.0)
        vectors = values + k.to(INDEX)[None, :] * LENGTH + slot[:, None]
        weights = tl.load(vectors, mask=(k < end)[None, :], other=0.0)
        if PRECISION == "tf32":
            weights, inputs = _round_to_tf32(weights), _round_to_tf32(inputs)
        if inputs.dtype == tl.float32 and PRECISION == "ieee":
            # Each step is summed apart, which rounds far less. The compiler would merge an addition back in.
            sums -= tl.dot(-weights, inputs, input_precision=PRECISION)
        else:
            sums = tl.dot(weights, inputs, sums, input_precision=PRECISION, out_dtype=sums.dtype)

    row = tl.load(rows + group * LENGTH + slot).to(INDEX)
    stored = ((row >= 0) & (tl.arange(0, ROWS) < LENGTH))[:, None] & exists[None, :]
    if weight_scale is not None:
        sums = sums.to(tl.float32) * tl.load(weight_scale + row, mask=row >= 0)[:, None]
    if sample_scale is not None:
        sums *= tl.load(sample_scale + sample % samples)[None, :]
    if scale is not None:
        sums *= tl.load(scale + row, mask=row >= 0)[:, None]
    if bias is not None:
        sums += tl.load(bias + row, mask=row >= 0).to(tl.float32)[:, None]
    if residual is not None:
        place = _offsets(sample, out_row, out_column, residual_strides, RUN)
        added = tl.load(residual + (row * residual_strides[1] * RUN)[:, None] + place[None, :], mask=stored)
        if residual_scale is not None:
            added = added.to(tl.float32) * tl.load(residual_scale + row, mask=row >= 0)[:, None]
        sums += added
    results = _activate(sums, ACTIVATION)
    if output_scale is not None:
        results /= tl.load(output_scale + row, mask=row >= 0, other=1.0)[:, None]
    if y.dtype.element_ty == tl.int8:
        results = _round_to_int8(results)
    place = _offsets(sample, out_row, out_column, y_strides, RUN)
    tl.store(y + (row * y_strides[1] * RUN)[:, None] + place[None, :], results, mask=stored)
