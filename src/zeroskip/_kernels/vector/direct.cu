// The vector-wise product for few positions or awkward strides, on mma.sync (sm_80 and newer).
//
// Nothing is staged: a warp loads its weights and gathers single elements of x straight into the
// operands of the product, so x may have any strides. Such layers are bound by latency or by reading
// the weight, so the SPLITS warps of a team share out the kept columns, and add up in shared memory.
//
// A block is TEAMS teams side by side, on ROWS rows of one group. A team has 8 x TILES positions.
// With g = lane / 4 and q = lane % 4, a lane holds position g of each tile, rows g ROWS / 8 onwards, and
// columns 4 q to 4 q + 3 of each 16. The product may number rows and columns as it likes.
#include "groups.cuh"

constexpr int THREADS = 32 * SPLITS * TEAMS, WIDTH = 8 * TILES * TEAMS;
constexpr int PRODUCTS = ROWS / 16;  // for each tile, and also the words of one column that a lane holds
constexpr int PITCH = WIDTH + 2;
constexpr int ROWS_AT_ONCE = THREADS / WIDTH, OUTPUTS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

struct alignas(4 * PRODUCTS) Column {
  u32 pairs[PRODUCTS];
};

// Which of a warp's 32 columns is this lane's column `i` of 8.
INLINE int column_slot(int i) { return i / 4 * 16 + threadIdx.x % 4 * 4 + i % 4; }

INLINE void load_columns(Column (&columns)[8], const Arguments& a, const Span& span, const Element* values, int k) {
#pragma unroll
  for (int i = 0; i < 8; i++) {
    columns[i] = {};
    int slot = k + column_slot(i);
    if (slot < span.count) columns[i] = *(const Column*)(values + (i64)slot * a.length);
  }
}

INLINE void multiply(float (&sums)[4], const u32 (&weights)[4], u32 first, u32 second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(first), "r"(second));
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) float partial_sums[];  // [SPLITS, ROWS, PITCH]
  __shared__ float2 affines[ROWS];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, split = threadIdx.x / 32 % SPLITS, team = threadIdx.x / 32 / SPLITS;
  const u32 parts = a.length / ROWS, strip = blockIdx.x / (a.groups * parts);
  const u32 part = blockIdx.x - strip * (a.groups * parts), start = strip * WIDTH;

  // All that can be done before x is ready.
  const Span span = span_of(a, part / parts);
  const int* rows = a.rows + part * ROWS;
  const Element* values = a.values + (i64)span.first * a.length + part % parts * ROWS + lane / 4 * (ROWS / 8);
  int column = column_of(a, span, split * 32 + lane);
  Column weights[8];
  load_columns(weights, a, span, values, split * 32);
  const Element* corners[TILES];
  u32 outside[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    Window window = window_of(layer, start + (team * TILES + t) * 8 + lane / 4);
    corners[t] = a.operands.x + window.corner, outside[t] = ~window.inside;
  }
  const u32 n = start + threadIdx.x % WIDTH;
  const Position position = position_of(layer, n);
  int output_rows[OUTPUTS];
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    int slot = i * ROWS_AT_ONCE + threadIdx.x / WIDTH;
    output_rows[i] = slot < ROWS && n < layer.positions ? __ldg(rows + slot) : -1;
  }
  const int affine_row = threadIdx.x < ROWS ? max(0, __ldg(rows + threadIdx.x)) : 0;
  Tap tap = tap_of(layer, column, span.first_channel);

  await_previous_kernel();
  Affine affine;
  if (threadIdx.x < ROWS) affine = affine_of(a.operands, layer.bias_is_float, affine_row);
  Element residuals[OUTPUTS] = {};
  if (a.operands.residual) {
    const Element* residual = a.operands.residual + position.offset(layer.residual);
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++)
      if (output_rows[i] >= 0) residuals[i] = residual[output_rows[i] * layer.residual.channel];
  }

  float sums[TILES][PRODUCTS][4] = {};
  for (int k = split * 32; k < span.count; k += SPLITS * 32) {
    column = column_of(a, span, k + SPLITS * 32 + lane);
    u32 inputs[TILES][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int offset = __shfl_sync(ALL_LANES, (int)tap.offset, column_slot(i));
      u32 bits = __shfl_sync(ALL_LANES, tap.bits, column_slot(i));
#pragma unroll
      for (int t = 0; t < TILES; t++) inputs[t][i] = bits & outside[t] ? 0 : corners[t][offset];
    }
    u32 operands[2][PRODUCTS][4];
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const Column* two = weights + half * 4 + i / 2 * 2;
          operands[half][p][i] = __byte_perm(two[0].pairs[p], two[1].pairs[p], i % 2 ? 0x7632 : 0x5410);
        }
    load_columns(weights, a, span, values, k + SPLITS * 32);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const u32* four = inputs[t] + half * 4;
        u32 first = __byte_perm(four[0], four[1], 0x5410), second = __byte_perm(four[2], four[3], 0x5410);
#pragma unroll
        for (int p = 0; p < PRODUCTS; p++) multiply(sums[t][p], operands[half][p], first, second);
      }
    tap = tap_of(layer, column, span.first_channel);
  }

#pragma unroll
  for (int t = 0; t < TILES; t++)
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; i++) {
      const float* pair = sums[t][i / 2] + i % 2 * 2;
      int row = split * ROWS + lane / 4 * (ROWS / 8) + i;
      *(float2*)(partial_sums + row * PITCH + (team * TILES + t) * 8 + lane % 4 * 2) = {pair[0], pair[1]};
    }
  if (threadIdx.x < ROWS) affines[threadIdx.x] = {affine.scale, affine.bias};
  __syncthreads();

  Element* y = a.operands.y + position.offset(layer.y);
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    if (output_rows[i] < 0) continue;
    int slot = i * ROWS_AT_ONCE + threadIdx.x / WIDTH;
    float sum = 0.f;
#pragma unroll
    for (int s = 0; s < SPLITS; s++) sum += partial_sums[(s * ROWS + slot) * PITCH + threadIdx.x % WIDTH];
    sum = fmaf(sum, affines[slot].x, affines[slot].y) + to_float(residuals[i]);
    y[output_rows[i] * layer.y.channel] = to_element(activate(sum, layer.activation));
  }
}
