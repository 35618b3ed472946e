// The vector-wise product for few positions or awkward strides, on mma.sync (sm_80 and newer).
//
// Nothing is staged: a warp loads its weights and gathers single elements of x straight into the
// operands of the product, so x may have any strides. Such layers are bound by latency or by reading
// the weight, so the SPLITS warps of a team share out the kept columns, and add up in shared memory.
//
// A block is TEAMS teams side by side, on ROWS rows of one group. A team has 8 x TILES positions.
// With g = lane / 4 and q = lane % 4, a lane holds position g of each tile, rows g ROWS / 8 onwards, and
// columns 4 q to 4 q + 3 of each 16. The product may number rows and columns as it likes.
//
// A group of fewer than 16 rows is repeated to fill the product.
//
// Constants: LENGTH (V), ROWS, TILES, SPLITS, TEAMS. Every tensor has fewer than 2^30 elements.
#include "groups.cuh"
#include "warp.cuh"

constexpr int THREADS = 32 * SPLITS * TEAMS, WIDTH = 8 * TILES * TEAMS, PARTS = (LENGTH + ROWS - 1) / ROWS;
constexpr int PRODUCTS = ROWS / 16;  // for each tile, and also the words of one column that a lane holds
constexpr int PITCH = WIDTH | 8;  // An odd number of tiles.
constexpr int ROWS_AT_ONCE = THREADS / WIDTH, OUTPUTS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

// Lane q's column `i` of 8 is this one of its warp's 32, plus 4 q.
INLINE constexpr int column_slot(int i) { return i / 4 * 16 + i % 4; }

// The row of the block that row `row` of the partial sums belongs to.
INLINE u32 slot_of(u32 row) { return row % 8 * (ROWS / 8) + row / 8; }

INLINE void load_columns(u32 (&weights)[8][PRODUCTS], const Element* values, int remaining) {
#pragma unroll
  for (int i = 0; i < 8; i++)
    load_or_keep<ROWS / 8>(weights[i], values + column_slot(i) * LENGTH, column_slot(i) < remaining);
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) float partial_sums[];  // [SPLITS, ROWS, PITCH]
  __shared__ float2 affines[ROWS];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int split = warp_index() % SPLITS, team = warp_index() / SPLITS;
  const Quotient strip = a.by_groups.divide(blockIdx.x / PARTS);
  const int start = strip.whole * WIDTH, first_slot = blockIdx.x % PARTS * ROWS;

  // All that can be done before x is ready.
  const Span span = span_of(a, strip.rest);
  const int* rows = a.rows + strip.rest * LENGTH + first_slot;
  int column = column_of(a, span, split * 32 + lane);
  const Element* values = a.values + (span.first + split * 32 + 4 * q) * LENGTH + first_slot + g * (ROWS / 8) % LENGTH;
  u32 weights[8][PRODUCTS] = {};
  load_columns(weights, values, span.count - split * 32 - 4 * q);
  const Element* corners[TILES];
  u32 inside[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const Window window = window_of<int>(layer, start + (team * TILES + t) * 8 + g);
    corners[t] = a.operands.x + window.corner, inside[t] = window.inside;
  }
  const int n = start + threadIdx.x % WIDTH;
  const Position position = position_of(layer, n);
  int output_rows[OUTPUTS];
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    const u32 row = i * ROWS_AT_ONCE + threadIdx.x / WIDTH;
    const bool exists = row < ROWS && slot_of(row) < LENGTH && n < layer.positions;
    output_rows[i] = __ldg(rows + slot_of(row % ROWS) % LENGTH) | (exists ? 0 : -1);
  }
  const int affine_row = max(0, __ldg(rows + threadIdx.x % ROWS % LENGTH));
  Tap tap = tap_of<int>(layer, column, span.first_channel);

  await_previous_kernel_after(tap.bits | inside[TILES - 1] | affine_row);
  const LoadedAffine affine = load_affine(a.operands, layer.bias_is_float, affine_row);
  u32 residuals[OUTPUTS] = {};
  if (a.operands.residual) {
    const Element* residual = a.operands.residual + position.offset<int>(layer.residual);
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++)
      residuals[i] = element_or_zero(residual, output_rows[i] * (int)layer.residual.channel, output_rows[i] >= 0);
  }

  float sums[TILES][PRODUCTS][4] = {};
  const int count = __shfl_sync(ALL_LANES, span.count, 0);  // So that the loop is known to be uniform.
  for (int k = split * 32; k < count;) {
    k += SPLITS * 32;
    column = column_of(a, span, k + lane);
    u32 inputs[TILES][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int offset = __shfl_sync(ALL_LANES, (int)tap.offset, 4 * q + column_slot(i));
      u32 bits = __shfl_sync(ALL_LANES, tap.bits, 4 * q + column_slot(i));
#pragma unroll
      for (int t = 0; t < TILES; t++) inputs[t][i] = element_or_zero(corners[t], offset, (bits & ~inside[t]) == 0);
    }
    u32 operands[2][PRODUCTS][4];
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          int even = half * 4 + i / 2 * 2;
          operands[half][p][i] = (i % 2 ? both_highs : both_lows)(weights[even][p], weights[even + 1][p]);
        }
    values += SPLITS * 32 * LENGTH;
    load_columns(weights, values, count - k - 4 * q);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const u32* four = inputs[t] + half * 4;
        u32 first = both_lows(four[0], four[1]), second = both_lows(four[2], four[3]);
#pragma unroll
        for (int p = 0; p < PRODUCTS; p++) multiply(sums[t][p], operands[half][p], first, second);
      }
    tap = tap_of<int>(layer, column, span.first_channel);
  }

  // Rows are stored in the order (i, g), which keeps a warp's stores on different banks.
#pragma unroll
  for (int t = 0; t < TILES; t++)
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; i++) {
      const float* pair = sums[t][i / 2] + i % 2 * 2;
      int row = split * ROWS + i * 8 + g;
      *(float2*)(partial_sums + row * PITCH + (team * TILES + t) * 8 + 2 * q) = {pair[0], pair[1]};
    }
  if (threadIdx.x < ROWS) affines[threadIdx.x] = {affine.scale, affine.widened(layer.bias_is_float).bias};
  __syncthreads();

  Element* y = a.operands.y + position.offset<int>(layer.y);
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    const u32 row = (i * ROWS_AT_ONCE + threadIdx.x / WIDTH) % ROWS;
    float sum = 0.f;
#pragma unroll
    for (int s = 0; s < SPLITS; s++) sum += partial_sums[(s * ROWS + row) * PITCH + threadIdx.x % WIDTH];
    const float2 scale_and_bias = affines[slot_of(row)];
    sum = fmaf(sum, scale_and_bias.x, scale_and_bias.y) + to_float((Element)residuals[i]);
    if (output_rows[i] >= 0) y[output_rows[i] * (int)layer.y.channel] = to_element(activate(sum, layer.activation));
  }
}
