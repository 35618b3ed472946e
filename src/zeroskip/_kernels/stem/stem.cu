// A model's first convolution, from up to four channels in any layout to channels-last, with its max pool.
//
// A block keeps the filters in registers and takes one tile of the output after another:
//
//   x -> patch, four channels a pixel -> mma, epilogue -> the tile before its pool -> pool -> y
//
// A warp has 32 filters. One step of the product takes four taps, so a lane's operand is one pixel of the
// patch. The two barriers of a tile follow the writes to the patch and to the tile, and each also frees the other.
//
// Constants: STEPS, a quarter of the filter's taps.
#include "layer.cuh"
#include "warp.cuh"

constexpr int CHANNELS = 4, RUN = 8, WARP_FILTERS = 32, WARP_PIXELS = 16;

struct Arguments {
  Operands operands;
  const uint4* weight;  // [warps across the filters, STEPS, 2, 32 lanes]
  Layer layer;          // Its output is the pooled one.
  int filter_warps, tiles, unpooled_height, unpooled_width, pool_size, pool_stride, pool_padding;
  int rows, unpooled_rows, patch_rows;  // of a tile
  Divisor columns, unpooled_columns, patch_columns;
  Divisor runs, tiles_across, tiles_down;  // `runs` of 8 filters
};

INLINE void load_patch(const Arguments& a, uint2* patch, int sample, int top, int left) {
  constexpr int AT_ONCE = 4;
  const Layer& layer = a.layer;
  const int pixels = a.patch_rows * a.patch_columns.value;
  for (int first = threadIdx.x; first < pixels; first += AT_ONCE * blockDim.x) {
    u32 values[AT_ONCE][CHANNELS];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int pixel = first + i * blockDim.x;
      const Quotient place = a.patch_columns.divide(pixel);
      const Position at = {sample, top + place.whole, left + place.rest};
      const bool inside = pixel < pixels && (u32)at.row < layer.height && (u32)at.column < layer.width;
      const Element* source = a.operands.x + at.offset(layer.x);
#pragma unroll
      for (int c = 0; c < CHANNELS; c++)
        values[i][c] = element_or_zero(source + c * layer.x.channel, 0, inside && c < layer.group_channels);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (const int pixel = first + i * blockDim.x; pixel < pixels)
        patch[pixel] = {both_lows(values[i][0], values[i][1]), both_lows(values[i][2], values[i][3])};
  }
}

// `corner` is the tile's first pixel in y, and `top` and `left` are the same before the pool.
INLINE void store_pooled(const Arguments& a, const uint4* tile, int pitch, Position corner, int top, int left) {
  const Layer& layer = a.layer;
  for (int item = threadIdx.x; item < a.rows * a.columns.value * a.runs.value; item += blockDim.x) {
    const Quotient run = a.runs.divide(item), place = a.columns.divide(run.whole);
    const Position out = {corner.sample, corner.row + place.whole, corner.column + place.rest};
    if (out.row >= layer.out_height || out.column >= layer.out_width) continue;
    uint4 best;
    if (a.pool_size == 1 && a.pool_stride == 1) {
      best = tile[run.whole * pitch + run.rest];
    } else {
      const int row = place.whole * a.pool_stride, column = place.rest * a.pool_stride;
      const int first_row = max(row, -top), end_row = min(row + a.pool_size, a.unpooled_height - top);
      const int first_column = max(column, -left), last_column = min(column + a.pool_size, a.unpooled_width - left) - 1;
      const u32 lowest = to_pair(MINUS_INFINITY, MINUS_INFINITY);
      best = {lowest, lowest, lowest, lowest};
      for (int r = first_row; r < end_row; r++)
        for (int c = first_column; c <= last_column; c += 3) {
#pragma unroll
          for (int i = 0; i < 3; i++) {  // Reading the last column twice leaves a maximum as it is.
            const uint4 next = tile[(r * a.unpooled_columns.value + min(c + i, last_column)) * pitch + run.rest];
            best = {larger_pair(best.x, next.x), larger_pair(best.y, next.y), larger_pair(best.z, next.z),
                    larger_pair(best.w, next.w)};
          }
        }
    }
    *(uint4*)(a.operands.y + out.offset(layer.y) + run.rest * RUN) = best;
  }
}

// No block has more than 256 threads. These bounds leave registers for three blocks of 128, or for five.
extern "C" __global__ void __launch_bounds__(STEPS > 4 ? 384 : 640) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ uint4 tile[];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int filter_warp = warp_index() % a.filter_warps, pixel_warp = warp_index() / a.filter_warps;
  const int pixel_warps = blockDim.x / 32 / a.filter_warps, pixels = a.unpooled_rows * a.unpooled_columns.value;
  // One run of padding spreads the pixels over the banks.
  const int pitch = a.filter_warps * WARP_FILTERS / RUN + 1;
  uint2* const patch = (uint2*)(tile + (pixels + WARP_PIXELS - 1) / WARP_PIXELS * WARP_PIXELS * pitch);

  u32 filters[STEPS][2][4];
  int taps[STEPS];  // Where this lane's tap of each step lies in the patch.
  const int tap_count = layer.filter_height * layer.filter_width;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int m = 0; m < 2; m++)
      *(uint4*)filters[step][m] = a.weight[((filter_warp * STEPS + step) * 2 + m) * 32 + lane];
    const Quotient tap = layer.by_filter_width.divide(min(4 * step + q, tap_count - 1));
    taps[step] = tap.whole * layer.dilation_rows * a.patch_columns.value + tap.rest * layer.dilation_columns;
  }
  const bool has_last_tap = 4 * (STEPS - 1) + q < tap_count;
  await_previous_kernel();

  const int filter = filter_warp * WARP_FILTERS + 4 * g;
  Affine affine[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    affine[i] = affine_of(a.operands, layer.bias_is_float, min(filter + i, a.runs.value * RUN - 1));

  for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
    const Quotient across = a.tiles_across.divide(index), down = a.tiles_down.divide(across.whole);
    const Position corner = {down.whole, down.rest * a.rows, across.rest * a.columns.value};
    const int top = corner.row * a.pool_stride - a.pool_padding, left = corner.column * a.pool_stride - a.pool_padding;
    load_patch(a, patch, corner.sample, top * layer.stride_rows - layer.padding_rows,
               left * layer.stride_columns - layer.padding_columns);
    __syncthreads();

    for (int first = pixel_warp * WARP_PIXELS; first < pixels; first += pixel_warps * WARP_PIXELS) {
      const uint2* windows[2];
#pragma unroll
      for (int n = 0; n < 2; n++) {
        const Quotient place = a.unpooled_columns.divide(min(first + 8 * n + g, pixels - 1));
        windows[n] = patch + place.whole * layer.stride_rows * a.patch_columns.value + place.rest * layer.stride_columns;
      }
      float sums[2][2][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int n = 0; n < 2; n++) {
          // A spare tap has weights of zero, which would still turn an infinite input into NaN.
          const uint2 pixel = step < STEPS - 1 || has_last_tap ? windows[n][taps[step]] : uint2{0, 0};
#pragma unroll
          for (int m = 0; m < 2; m++) multiply(sums[n][m], filters[step][m], pixel.x, pixel.y);
        }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int n = i / 2, j = i % 2;
        auto pair = [&](int m) {
          return activated_pair(affine[2 * m](sums[n][m][j]), affine[2 * m + 1](sums[n][m][2 + j]), layer.activation);
        };
        ((uint2*)(tile + (first + 8 * n + 2 * q + j) * pitch))[filter / 4] = {pair(0), pair(1)};
      }
    }
    __syncthreads();
    store_pooled(a, tile, pitch, corner, top, left);
  }
}
