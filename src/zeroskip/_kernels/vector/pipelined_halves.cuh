// A consumer's arithmetic in half precision. The weights are the product's first operand, so a warp's sums
// are the 16 rows that it also stores.
#pragma once
#include "pipelined_sizes.cuh"

// Row k of the weights' panels is kept column k.
INLINE void copy_weights(const Arguments& a, const Span& span, int step, u32 destination) {
  constexpr int PIECES = LENGTH / 8, ROWS = 128 / PIECES;
  const Element* source = a.values + (i64)(span.first + step * DEPTH) * LENGTH + threadIdx.x * 8;
#pragma unroll
  for (int base = 0; base < DEPTH; base += ROWS) {
    int k = base + threadIdx.x / PIECES;
    if (ROWS <= DEPTH || k < DEPTH)
      copy_async(destination + swizzled_offset(k, threadIdx.x % PIECES, PANEL_BYTES), source + base * LENGTH,
                 step * DEPTH + k < span.count ? 16 : 0);
  }
}

struct Product {
  float sums[WIDTH / 2];
  LoadedAffine loaded;

  __device__ void load_terms(const Arguments& a, int row) { loaded = load_affine(a.operands, a.layer.bias_is_float, row); }

  __device__ void add_stage(const Member& own, u32 stage, int step) {
    const u64 weights = swizzled_matrix(stage + X_BYTES + own.row_team * PANEL_BYTES, PANEL_BYTES);
    const u64 inputs = swizzled_matrix(stage + own.column_team * (WIDTH / 64) * PANEL_BYTES, PANEL_BYTES);
    products_begin();
#pragma unroll
    for (int i = 0; i < DEPTH / 16; i++) multiply(sums, weights + i * 128, inputs + i * 128, step | i);
    products_commit();
    products_await<0>();  // Overlapping steps would hold this stage until the next one has landed.
  }

  // Turns the sums into results in the patch, where the residual is landing.
  __device__ void finish(const Arguments& a, const Member& own, u32) {
    pin(sums);
    if (TEAM_ROWS < 64 && own.warp * 16 >= TEAM_ROWS) return;
    const Affine lanes = loaded.widened(a.layer.bias_is_float);
    Affine affines[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      affines[i] = {__shfl_sync(ALL_LANES, lanes.scale, threadIdx.x % 32 / 4 + 8 * i),
                    __shfl_sync(ALL_LANES, lanes.bias, threadIdx.x % 32 / 4 + 8 * i)};
    const u32 rows = shared_address(own.patch) + own.warp * 16 * PATCH_PITCH<Element>;
    if (!POOLS && a.operands.residual) {
      await_copies();
      __syncwarp();
      write_rows<true>(affines, a.layer.activation, rows);
    } else {
      write_rows<false>(affines, a.layer.activation, rows);
    }
    __syncwarp();
  }

  template <bool HAS_RESIDUAL>
  __device__ void write_rows(const Affine (&affines)[2], int activation, u32 rows) const {
    const u32 address = rows + threadIdx.x % 16 * PATCH_PITCH<Element> + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int j = 0; j < OUT_WIDTH / 16; j++) {
      u32 pairs[4];
      if (HAS_RESIDUAL) load_matrices(pairs, address + j * 32);
#pragma unroll
      for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int corner = 0; corner < CORNERS; corner++) {
          const int run = 2 * j + i / 2;
          const float* two = sums + ((run / 4 * CORNERS + corner) * 4 + run % 4) * 4 + i % 2 * 2;
          float low = affines[i % 2](two[0]), high = affines[i % 2](two[1]);
          if (HAS_RESIDUAL) low += low_of(pairs[i]), high += high_of(pairs[i]);
          const u32 pair = activated_pair(low, high, activation);
          pairs[i] = corner ? larger_pair(pairs[i], pair) : pair;
        }
      }
      store_matrices(address + j * 32, pairs);
    }
  }
};
