// The epilogue of warpgroup.cu in half precision. A team's results leave as panels of 64 rows by PANEL_WIDTH
// positions, one in each round. The residual arrives in the same buffer.
#pragma once
#include "warpgroup_plan.cuh"

struct LoadedAffines {
  LoadedAffine of[STACK][2];
};

INLINE void store_transposed(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

struct Output {
  const Arguments& a;
  const Shared shared;
  const int team, warp;
  u32 parity = 0;

  __device__ bool leads() const { return warp == 0 && is_elected(); }

  // Calls visit(shared address, inner coordinate, outer coordinate) for each box of a round.
  template <typename Visit>
  __device__ void for_each_box(Tile tile, int round, Visit visit) const {
    const int row = tile.row + (team * STACK + round / PARTS) * 64, start = tile.start + round % PARTS * PANEL_WIDTH;
    if (!FEATURE_MAJOR_Y) visit(shared.panel(team), row, start);
#pragma unroll
    for (int i = 0; i < (FEATURE_MAJOR_Y ? PANEL_WIDTH / 64 : 0); i++) visit(shared.panel(team) + i * 8192, start + i * 64, row);
  }

  __device__ void request_residual(Tile tile, int round) const {
    if (!leads()) return;
    const u32 landed = shared.residual_landed(team);
    const int positions = INPUT == SLIDING ? a.tile_positions : PANEL_WIDTH;
    stores_await_read();
    barrier_expect(landed, positions * min(a.tile_rows, 64) * 2);
    for_each_box(tile, round,
                 [&](u32 address, int inner, int outer) { load_box(address, a.residual_map, landed, inner, outer); });
  }

  __device__ void start() const {}

  __device__ LoadedAffines begin(Tile tile) const {
    if (a.operands.residual && owns(team, 0)) request_residual(tile, 0);
    LoadedAffines loaded;
#pragma unroll
    for (int i = 0; i < 2 * STACK; i++) {
      const int row = tile.row + team * STACK * 64 + i / 2 * 64 + warp * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
      loaded.of[i / 2][i % 2] = load_affine(a.operands, a.layer.bias_is_float, min(row, a.weight.rows - 1));
    }
    return loaded;
  }

  // Where in a panel this lane's row of the four matrices around sums 16 j onwards lies.
  __device__ u32 offset_of(int j, u32 lane, u32 first_column) const {
    if (FEATURE_MAJOR_Y) return swizzled_offset(warp * 16 + lane % 16, 2 * j + lane / 16, 8192);
    u32 position = 16 * j + lane / 16 * 8 + lane % 8;
    if (INPUT == SLIDING) {  // Closes the gap after each line. What fell in it goes to a row that is not stored.
      const Quotient line = a.by_line.divide(first_column + position);
      position = line.rest == a.layer.width ? SLOT_BYTES / 128 - 1 : position - line.whole;
    }
    return swizzled_offset(position, warp * 2 + lane / 8 % 2, 0);
  }

  template <bool ADDS_RESIDUAL>
  __device__ void fill(const float (&sums)[STACK][WIDTH / 2], const Affine (&affines)[STACK][2], int round,
                       u32 first_column) const {
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < (PANEL_WIDTH + 15) / 16; j++) {
      // The shuffle changes nothing. It keeps the assembler from working out all offsets ahead, and spilling.
      if (j == 0 || (INPUT == SLIDING && j % 4 == 0)) lane = __shfl_sync(ALL_LANES, lane, lane);
      const u32 address = shared.panel(team) + offset_of(j, lane, first_column), level = round / PARTS;
      u32 pairs[4] = {};
      if (ADDS_RESIDUAL) FEATURE_MAJOR_Y ? load_matrices(pairs, address) : load_transposed(pairs, address);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (16 * j + i / 2 * 8 >= PANEL_WIDTH) continue;
        const float* two = sums[level] + round % PARTS * (PANEL_WIDTH / 2) + 8 * j + 2 * i;
        float low = affines[level][i % 2](two[0]), high = affines[level][i % 2](two[1]);
        if (ADDS_RESIDUAL) low += low_of(pairs[i]), high += high_of(pairs[i]);
        pairs[i] = to_pair(activate(low, a.layer.activation), activate(high, a.layer.activation));
      }
      FEATURE_MAJOR_Y ? store_matrices(address, pairs) : store_transposed(address, pairs);
    }
  }

  // The first round's residual has been requested already.
  __device__ void write(u32, Tile tile, const float (&sums)[STACK][WIDTH / 2], const LoadedAffines& loaded) {
    const u32 first_column = a.layer.by_out_width.divide(tile.start).rest;
    Affine affines[STACK][2];
#pragma unroll
    for (int i = 0; i < 2 * STACK; i++) affines[i / 2][i % 2] = loaded.of[i / 2][i % 2].widened(a.layer.bias_is_float);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      if (!owns(team, round / PARTS)) continue;
      if (a.operands.residual) {
        if (round > 0) request_residual(tile, round);
        barrier_wait_or_fault(shared.residual_landed(team), parity);
        parity ^= 1;
        fill<true>(sums, affines, round, first_column);
      } else {
        if (leads()) stores_await_read();
        team_sync<TEAMS>(team);
        fill<false>(sums, affines, round, first_column);
      }
      publish_to_tma();
      team_sync<TEAMS>(team);
      if (leads()) {
        for_each_box(tile, round, [&](u32 address, int inner, int outer) { store_box(a.y_map, address, inner, outer); });
        stores_commit();
      }
    }
  }
};
