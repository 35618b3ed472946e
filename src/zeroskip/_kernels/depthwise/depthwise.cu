// A depthwise convolution in channels-last, with float32 sums.
//
// A thread has two adjacent channels of ROWS x COLUMNS output pixels, so a warp's loads are whole lines. It
// reads each input of its patch once, straight from L1, and uses it for every output that it falls into.
//
// Constants: ROWS and COLUMNS, SIZE of the square filter, STRIDE, BLOCKS to a multiprocessor, and X_PITCH and
// Y_PITCH from one pixel to the next. Known pitches save a third of the instructions, which went on addresses.
#include "layer.cuh"

constexpr int THREADS = 128;
constexpr int PATCH_ROWS = (ROWS - 1) * STRIDE + SIZE, PATCH_COLUMNS = (COLUMNS - 1) * STRIDE + SIZE;

struct Arguments {
  Operands operands;
  const float2* weight;  // [pairs of channels / 32, SIZE, SIZE, 32]
  Layer layer;
  Divisor pairs, tiles_across, tiles_down;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) kernel(const __grid_constant__ Arguments a) {
  const Layer& layer = a.layer;
  const Quotient pair = a.pairs.divide(blockIdx.x * THREADS + threadIdx.x);
  const Quotient across = a.tiles_across.divide(pair.whole), down = a.tiles_down.divide(across.whole);
  const Position corner = {down.whole, down.rest * ROWS, across.rest * COLUMNS};
  const Position start = {corner.sample, corner.row * STRIDE - layer.padding_rows,
                          corner.column * STRIDE - layer.padding_columns};
  const int channel = 2 * pair.rest;
  const Element* x = a.operands.x + start.offset(layer.x) + channel;
  const float2* weight = a.weight + pair.rest / 32 * (SIZE * SIZE * 32) + pair.rest % 32;
  await_previous_kernel();
  if (corner.sample >= layer.batch) return;

  const LoadedAffine terms[2] = {load_affine(a.operands, layer.bias_is_float, channel),
                                 load_affine(a.operands, layer.bias_is_float, channel + 1)};
  u32 loaded[PATCH_ROWS][PATCH_COLUMNS];
  auto load_row = [&](int i) {
    const int width = (u32)(start.row + i) < layer.height ? layer.width : 0;
#pragma unroll
    for (int j = 0; j < PATCH_COLUMNS; j++)
      loaded[i][j] = (u32)(start.column + j) < width ? *(const u32*)(x + j * X_PITCH) : 0;
    x += layer.x.row;
  };
  float2 sums[ROWS][COLUMNS] = {}, taps[SIZE][SIZE];
  load_row(0);
#pragma unroll
  for (int i = 0; i < PATCH_ROWS; i++) {
    if (i + 1 < PATCH_ROWS) load_row(i + 1);
#pragma unroll
    for (int s = 0; s < SIZE; s++)
      if (i < SIZE) taps[i][s] = __ldg(weight + (i * SIZE + s) * 32);
#pragma unroll
    for (int j = 0; j < PATCH_COLUMNS; j++) {
      const float low = low_of(loaded[i][j]), high = high_of(loaded[i][j]);
#pragma unroll
      for (int out = 0; out < ROWS * COLUMNS; out++) {
        const int row = out / COLUMNS, column = out % COLUMNS, r = i - row * STRIDE, s = j - column * STRIDE;
        if (r < 0 || r >= SIZE || s < 0 || s >= SIZE) continue;
        sums[row][column].x = fmaf(low, taps[r][s].x, sums[row][column].x);
        sums[row][column].y = fmaf(high, taps[r][s].y, sums[row][column].y);
      }
    }
  }

  const Affine low = terms[0].widened(layer.bias_is_float), high = terms[1].widened(layer.bias_is_float);
  Element* y = a.operands.y + corner.offset(layer.y) + channel;
#pragma unroll
  for (int row = 0; row < ROWS; row++, y += layer.y.row) {
    const int columns = corner.row + row < layer.out_height ? layer.out_width - corner.column : 0;
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      const u32 result = activated_pair(low(sums[row][column].x), high(sums[row][column].y), layer.activation);
      asm volatile("{.reg .pred p; setp.lt.s32 p, %2, %3; @p st.global.u32 [%0], %1;}"  // Spares a branch.
                   ::"l"(y + column * Y_PITCH), "r"(result), "r"(column), "r"(columns));
    }
  }
}
