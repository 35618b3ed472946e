// A consumer in half precision. The weights are the product's first operand, so a warp's sums are the 16 rows that it
// also stores.
#pragma once
#include "pipelined_panels.cuh"

// One instruction must fit in the registers that a thread starts with.
constexpr int PARTS = WIDTH == 256 && EVEN_REGISTERS <= 128 ? 2 : 1;

struct Product {
  float sums[WIDTH / 2] = {};  // NVRTC 12 would serialise the products otherwise.

  __device__ void add_stage(const Member& own, u32 stage) {
    const u64 weights = swizzled_matrix(stage + X_BYTES + own.row_team * PANEL_BYTES, PANEL_BYTES);
    const u64 inputs = swizzled_matrix(stage + own.column_team * (WIDTH / 64) * PANEL_BYTES, PANEL_BYTES);
    products_begin();
#pragma unroll
    for (int i = 0; i < DEPTH / 16; i++)
#pragma unroll
      for (int part = 0; part < PARTS; part++)
        multiply((float(&)[WIDTH / 2 / PARTS])sums[part * 64], weights + i * 128, inputs + i * 128 + part * PANEL_BYTES / 8, true);
    products_commit();
    products_await<0>();  // Overlapping steps would hold this stage until the next one has landed.
  }

  // Turns the sums into results in the patch, and stores the panels of whole runs as it goes: a multiprocessor stores
  // only 32 bytes a clock, which hides the arithmetic.
  template <bool HAS_RESIDUAL>
  __device__ void finish(const TiledArguments& a, const Affine& lanes, const Rows& rows, char* patch) const {
    Affine affines[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      affines[i] = {__shfl_sync(ALL_LANES, lanes.scale, threadIdx.x % 32 / 4 + 8 * i),
                    __shfl_sync(ALL_LANES, lanes.bias, threadIdx.x % 32 / 4 + 8 * i)};
    const Runs runs(rows, a.operands.y, a.layer.y, rows.count_in_runs(a));
    const u32 address = shared_address(patch) + threadIdx.x % 16 * PITCH + threadIdx.x % 32 / 16 * 16;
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
          const u32 pair = activated_pair(low, high, a.layer.activation);
          pairs[i] = corner ? larger_pair(pairs[i], pair) : pair;
        }
      }
      store_matrices(address + j * 32, pairs);
      if (j % 4 == 3) {
        __syncwarp();
        runs.store(patch, j / 4);
      }
    }
  }
};

INLINE void consume(const TiledArguments& a, const Member& own, Bounds bounds, Stages ring) {
  const bool has_rows = TEAM_ROWS >= 64 || own.warp * 16 < TEAM_ROWS, has_residual = !POOLS && a.operands.residual;
  char* patch = own.patch + own.warp * 16 * PITCH;
  Tile tile = tile_in_round(a, 0);
  int next_row = row_of(a, own, tile);
  await_previous_kernel_after(next_row | 1);
  for (u32 round = 1; tile.exists; round++) {
    int left = bounds.span().count;
    const u32 start = tile.start + own.column_team * OUT_WIDTH;
    const Rows rows = {next_row, start, has_rows ? max(0, min(OUT_WIDTH, (int)(end_of(a, tile) - start))) : 0};
    if (has_residual) rows.load_residual(a, patch);
    tile = tile_in_round(a, round), bounds = bounds_of(a, tile.group), next_row = row_of(a, own, tile);
    const LoadedAffine affine = load_affine(a.operands, a.layer.bias_is_float, max(0, rows.lane_row));

    Product product;
#pragma unroll 1
    do {
      await_stage(ring.full(), ring.parity);
      product.add_stage(own, ring.address());
      if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
      ring.advance();
    } while ((left -= DEPTH) > 0);
    pin(product.sums);
    if (!has_rows) continue;

    if (has_residual) {
      await_copies();
      __syncwarp();
      product.finish<true>(a, affine.widened(a.layer.bias_is_float), rows, patch);
    } else {
      product.finish<false>(a, affine.widened(a.layer.bias_is_float), rows, patch);
    }
    rows.store_rest(a, patch);
    __syncwarp();
  }
}
