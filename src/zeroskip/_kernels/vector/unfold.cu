// Writes out what each weight column meets at each position: y[column, position], with aligned rows.
//
// A convolution at an odd batch size has no aligned runs to gather. After this pass it is a plain product.
// Each `line` of positions is padded to a pitch. With a filter of one row, those are the lines of the images.
// Every tensor has fewer than 2^30 elements.
#include "bytes.cuh"
#include "layer.cuh"

constexpr int WARPS = 4, COLUMNS = 8, POSITIONS = 4;  // The last two are a thread's.

struct Arguments {
  Operands operands;
  Layer layer;
  Divisor by_strips, by_line_pitch;
  int columns, pitch, line;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(const __grid_constant__ Arguments a) {
  const Quotient block = a.by_strips.divide(blockIdx.x);
  const int n = (block.rest * 32 + threadIdx.x % 32) * POSITIONS;
  const int first = (block.whole * WARPS + warp_index()) * COLUMNS;
  const Quotient line = a.by_line_pitch.divide(n);
  Window windows[POSITIONS];
#pragma unroll
  for (int i = 0; i < POSITIONS; i++) windows[i] = window_of<int>(a.layer, line.whole * a.line + line.rest + i);
  const int own = first + threadIdx.x % COLUMNS;
  const Tap tap = tap_of<int>(a.layer, own < a.columns ? own : -1, 0);

  await_previous_kernel_after(tap.bits | windows[POSITIONS - 1].inside);
  u32 inputs[COLUMNS][POSITIONS];
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const int offset = __shfl_sync(ALL_LANES, (int)tap.offset, c);
    const u32 bits = __shfl_sync(ALL_LANES, tap.bits, c);
#pragma unroll
    for (int i = 0; i < POSITIONS; i++)
      inputs[c][i] = element_or_zero(a.operands.x + windows[i].corner, offset, (bits & ~windows[i].inside) == 0);
  }
#pragma unroll
  for (int c = 0; c < COLUMNS; c++)
    if (first + c < a.columns && n < a.pitch) {
      YElement* y = a.operands.y + (first + c) * a.pitch + n;
      if (HAS_SCALES)
        *(u32*)y = joined_bytes(inputs[c]);
      else
        *(uint2*)y = {both_lows(inputs[c][0], inputs[c][1]), both_lows(inputs[c][2], inputs[c][3])};
    }
}
