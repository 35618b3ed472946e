// Writes a warp's sums of mma.sync straight from its registers, in aligned runs of eight (sm_80 and newer).
// Below, g = lane / 4 and q = lane % 4. Every tensor has fewer than 2^30 elements.
#pragma once
#include "layer.cuh"
#include "runs_of_eight.cuh"

#if !HAS_SCALES
// Word j of lane q becomes word q of lane j, in each four lanes.
INLINE void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance++)
#pragma unroll
    for (int i = 0; i < 2; i++) {
      u32 &low = words[i * (3 - distance)], &high = words[i * (3 - distance) + distance];
      const bool is_upper = threadIdx.x & distance;
      const u32 traded = __shfl_xor_sync(ALL_LANES, is_upper ? low : high, distance);
      low = is_upper ? traded : low, high = is_upper ? high : traded;
    }
}

struct OutputRow {
  int row;  // of y, or -1 for none
  Affine affine;
};

// For a feature-major y, from position `start`. `row_of(i, h)` is the thread's row g + 8 h of tile i.
template <int ROW_TILES, int TILES, typename RowOf>
INLINE void write_feature_major(const Operands& operands, const Layer& layer, const float (&sums)[ROW_TILES][TILES][4],
                                int start, RowOf row_of) {
  static_assert(TILES % 4 == 0);
  const int first = start + threadIdx.x % 4 * 8;
#pragma unroll
  for (int i = 0; i < ROW_TILES; i++) {
    const OutputRow rows[] = {row_of(i, 0), row_of(i, 1)};
    auto count = [&](int run) { return rows[run % 2].row < 0 ? 0 : layer.positions - first - run / 2 * 32; };
    auto offset = [&](int run, const Strides& strides) { return rows[run % 2].row * (int)strides.channel + first + run / 2 * 32; };
    Eight<DTYPE> runs[TILES / 2] = {};
    if (operands.residual) {
#pragma unroll
      for (int run = 0; run < TILES / 2; run++) runs[run] = Eight<DTYPE>::at(operands.residual + offset(run, layer.residual), count(run));
#pragma unroll
      for (int run = 0; run < TILES / 2; run++) transpose_in_quad(runs[run].words);
    }
#pragma unroll
    for (int run = 0; run < TILES / 2; run++) {
      const Affine& affine = rows[run % 2].affine;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float* two = sums[i][run / 2 * 4 + j] + run % 2 * 2;
        u32& pair = runs[run].words[j];
        pair = activated_pair(affine(two[0]) + low_of(pair), affine(two[1]) + high_of(pair), layer.activation);
      }
      transpose_in_quad(runs[run].words);
      runs[run].write(operands.y + offset(run, layer.y), count(run));
    }
  }
}
#endif
