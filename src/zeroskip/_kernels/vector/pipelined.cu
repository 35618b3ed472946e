// The vector-wise product on Hopper, for feature-major tensors in whole 16-byte runs.
//
// A tile is one group of rows by TILE positions, and each block works through many tiles.
//
//   producer   one warpgroup. For DEPTH kept columns at a time it copies their weights, and gathers the
//              rows of x that they meet, into a ring of stages. It runs ahead into the next tile.
//   consumers  ROW_TEAMS x COLUMN_TEAMS warpgroups, each with 64 rows by WIDTH positions of sums. Each
//              warp passes its 16 rows through a patch of shared memory: the residual in, the result out.
//
//   full[s]    producer threads -> consumers: stage s has landed
//   empty[s]   consumer warps -> producer: stage s has been read
//
// The kernel is bound by traffic from L2, 2 (LENGTH + TILE) bytes for each kept column of a tile. So a
// group shorter than 64 rows loses nothing by leaving part of the product unused.
//
// With POOLS, the layer's positions are those after a 2 x 2 max pool. Each run of them takes four runs of
// sums, one for each corner of its window, so that a thread holds whole windows. Corners change every four
// runs, which keeps the gathers in whole cache lines. There is no residual then.
//
// Constants: LENGTH (V), WIDTH, COLUMN_TEAMS, DEPTH, STAGES, BLOCKS (resident on a multiprocessor).
#include "groups.cuh"
#include "hopper.cuh"

constexpr int ROW_TEAMS = LENGTH > 64 ? 2 : 1, CONSUMERS = ROW_TEAMS * COLUMN_TEAMS, TILE = WIDTH * COLUMN_TEAMS;
constexpr int CORNERS = POOLS ? 4 : 1, OUT_WIDTH = WIDTH / CORNERS, OUT_TILE = TILE / CORNERS;
constexpr int PANEL_BYTES = DEPTH * 128, X_BYTES = TILE / 64 * PANEL_BYTES;
constexpr int STAGE_BYTES = X_BYTES + ROW_TEAMS * PANEL_BYTES;
constexpr int PATCH_PITCH = WIDTH * 2 + 16;  // The padding spreads eight rows over all banks.
constexpr int TEAM_PATCHES = LENGTH < 64 ? (LENGTH + 15) / 16 : 4, PATCH_BYTES = 16 * PATCH_PITCH;

// How a warp covers rows of `POSITIONS` in 16-byte pieces.
template <int POSITIONS>
struct Cover {
  static constexpr int PIECES = POSITIONS / 8;
  static constexpr int LANES = PIECES % 32 == 0 ? 32 : PIECES % 16 == 0 ? 16 : 8;  // in one row
  static constexpr int ROWS = 32 / LANES, PASSES = PIECES / LANES;
};

struct Tile {
  int group;
  u32 start;
  bool exists;
};

INLINE Tile tile_in_round(const Arguments& a, u32 round) {
  const Quotient strip = a.by_groups.divide(number_in_round(round));
  return {strip.rest, (u32)strip.whole * OUT_TILE, strip.whole < (a.layer.positions + OUT_TILE - 1) / OUT_TILE};
}

// An empty group still takes a step, which clears the sums.
INLINE int steps_of(const Span& span) { return max(1, (span.count + DEPTH - 1) / DEPTH); }

// A row of tokens can end in a short run. Only its tile pays for copies of a variable size.
INLINE bool has_short_run(const Layer& layer, u32 start) {
  return layer.positions % 8 != 0 && layer.positions - start < TILE;
}
INLINE int run_bytes(const Layer& layer, u32 n) { return 2 * max(0, min(8, layer.positions - (int)n)); }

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

INLINE void produce(const Arguments& a, u32 stages, u32 full, u32 empty) {
  using X = Cover<TILE>;
  // A warp gathers SHARE rows of each stage. Its lanes look up the columns of BATCH steps at once.
  constexpr int SHARE = DEPTH / 4, BATCH = 32 / SHARE;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int looked_up = lane / SHARE * DEPTH + warp * SHARE + lane % SHARE;

  Tile tile = tile_in_round(a, 0);
  Span span = span_of(a, tile.group);
  int column = column_of(a, span, looked_up);
  Ring<STAGES> ring;
  for (u32 round = 1; tile.exists; round++) {
    const Tile next_tile = tile_in_round(a, round);
    const Span next_span = span_of(a, next_tile.group);
    const uint4* corners[X::PASSES];
    u32 outside[X::PASSES];
    auto position = [&](int pass) {
      const int run = pass * X::LANES + lane % X::LANES;
      return tile.start + (POOLS ? run / 16 * 4 + run % 4 : run) * 8;
    };
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) {
      Position out = position_of(a.layer, position(pass));
      if (POOLS) out.row = 2 * out.row + lane / 8 % 2, out.column = 2 * out.column + lane / 4 % 2;
      const Window window = window_at(a.layer, out, position(pass) < a.layer.positions);
      corners[pass] = (const uint4*)(a.operands.x + window.corner);
      outside[pass] = ~window.inside;
    }
    const int steps = steps_of(span);
    for (int batch = 0; batch < steps; batch += BATCH) {
      const Tap tap = tap_of(a.layer, column, span.first_channel);
      const int tap_pieces = tap.offset / 8;
      column = batch + BATCH < steps ? column_of(a, span, (batch + BATCH) * DEPTH + looked_up)
                                     : column_of(a, next_span, looked_up);
      if (round == 1 && batch == 0) await_previous_kernel();
#pragma unroll 1
      for (int i = 0; i < BATCH && batch + i < steps; i++) {
        int pieces[SHARE / X::ROWS];
        u32 bits[SHARE / X::ROWS];
#pragma unroll
        for (int j = 0; j < SHARE / X::ROWS; j++) {
          int owner = i * SHARE + j * X::ROWS + lane / X::LANES;
          pieces[j] = __shfl_sync(ALL_LANES, tap_pieces, owner);
          bits[j] = __shfl_sync(ALL_LANES, tap.bits, owner);
        }
        barrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
        const u32 stage = stages + ring.stage * STAGE_BYTES;
        copy_weights(a, span, batch + i, stage + X_BYTES);
        auto gather = [&](auto bytes_of) {
#pragma unroll
          for (int j = 0; j < SHARE / X::ROWS; j++)
#pragma unroll
            for (int pass = 0; pass < X::PASSES; pass++) {
              int row = warp * SHARE + j * X::ROWS + lane / X::LANES;
              u32 destination = stage + swizzled_offset(row, lane % X::LANES, PANEL_BYTES);
              copy_async(destination + pass * (X::LANES / 8) * PANEL_BYTES, corners[pass] + pieces[j],
                         bits[j] & outside[pass] ? 0 : bytes_of(pass));
            }
        };
        if (has_short_run(a.layer, tile.start))
          gather([&](int pass) { return run_bytes(a.layer, position(pass)); });
        else
          gather([](int) { return 16; });
        barrier_arrive_after_copies(full + 8 * ring.stage);
        ring.advance();
      }
    }
    tile = next_tile, span = next_span;
  }
  await_copies();
}

// Calls visit(bytes into the patch, elements past `start` in a tensor, whether it is all there) for each
// 16-byte piece of a warp's 16 rows. Lane i holds the output row of row i in `lane_row`.
template <typename Visit>
INLINE void for_each_piece(const Layer& layer, int lane_row, i64 row_stride, u32 start, Visit visit) {
  using Y = Cover<OUT_WIDTH>;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int base = 0; base < (LENGTH < 16 ? LENGTH : 16); base += Y::ROWS) {
    int slot = base + lane / Y::LANES, row = __shfl_sync(ALL_LANES, lane_row, slot);
#pragma unroll
    for (int pass = 0; pass < Y::PASSES; pass++) {
      int piece = pass * Y::LANES + lane % Y::LANES;
      bool exists = row >= 0 && start + piece * 8 + 8 <= layer.positions;
      visit(slot * PATCH_PITCH + piece * 16, ((u64)(u32)row * (u32)(row_stride / 8) + piece) * 8, exists);
    }
  }
}

// The same for each single element of a short run.
template <typename Visit>
INLINE void for_each_leftover(const Layer& layer, int lane_row, i64 row_stride, u32 start, Visit visit) {
  const u32 first = layer.positions / 8 * 8 - start, slot = threadIdx.x % 32;
  if (first < OUT_WIDTH && slot < 16 && lane_row >= 0)
#pragma unroll 1
    for (u32 i = first; i < layer.positions - start; i++) visit(slot * PATCH_PITCH + 2 * i, lane_row * row_stride + i);
}

// Turns a warp's sums into results in its patch, where the residual waits.
template <bool HAS_RESIDUAL>
INLINE void write_patch(const float (&sums)[WIDTH / 2], const Affine (&affines)[2], int activation, u32 patch) {
  const u32 address = patch + threadIdx.x % 16 * PATCH_PITCH + threadIdx.x % 32 / 16 * 16;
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

INLINE void load_patch(const Arguments& a, char* patch, int lane_row, u32 start) {
  const Element* residual = a.operands.residual + start;
  const u32 base = shared_address(patch);
  for_each_piece(a.layer, lane_row, a.layer.residual.channel, start, [&](int offset, i64 place, bool exists) {
    if (exists) copy_async(base + offset, residual + place, 16);
  });
  for_each_leftover(a.layer, lane_row, a.layer.residual.channel, start,
                    [&](int offset, i64 place) { *(Element*)(patch + offset) = residual[place]; });
}

INLINE void store_patch(const Arguments& a, const char* patch, int lane_row, u32 start) {
  Element* y = a.operands.y + start;
  for_each_piece(a.layer, lane_row, a.layer.y.channel, start, [&](int offset, i64 place, bool exists) {
    uint4 run = *(const uint4*)(patch + offset);
    if (exists) *(uint4*)(y + place) = run;
  });
  for_each_leftover(a.layer, lane_row, a.layer.y.channel, start,
                    [&](int offset, i64 place) { y[place] = *(const Element*)(patch + offset); });
}

INLINE void consume(const Arguments& a, u32 stages, u32 full, u32 empty, char* patches) {
  const int lane = threadIdx.x % 32, warp = warp_index() % 4, team = warp_index() / 4 - 1;
  const int row_team = team % ROW_TEAMS, column_team = team / ROW_TEAMS;
  const int slot = row_team * 64 + warp * 16 + lane % 16;
  const bool has_rows = warp < TEAM_PATCHES;
  char* patch = patches + (team * TEAM_PATCHES + warp) * PATCH_BYTES;
  auto row_of = [&](const Tile& tile) { return slot < LENGTH ? __ldg(a.rows + tile.group * LENGTH + slot) : -1; };

  Tile tile = tile_in_round(a, 0);
  Span next_span = span_of(a, tile.group);
  int next_row = row_of(tile);
  await_previous_kernel_after((next_span.count + 1) | next_row);
  Ring<STAGES> ring;
  float sums[WIDTH / 2];
  for (u32 round = 1; tile.exists; round++) {
    const int steps = steps_of(next_span), lane_row = next_row;
    const u32 start = tile.start + column_team * OUT_WIDTH;
    tile = tile_in_round(a, round);
    next_span = span_of(a, tile.group), next_row = row_of(tile);

    if (!POOLS && a.operands.residual && has_rows) load_patch(a, patch, lane_row, start);
    const LoadedAffine loaded = load_affine(a.operands, a.layer.bias_is_float, max(0, lane_row));

    for (int step = 0; step < steps; step++) {
      barrier_wait(full + 8 * ring.stage, ring.parity);
      const u32 stage = stages + ring.stage * STAGE_BYTES;
      const u64 weights = swizzled_matrix(stage + X_BYTES + row_team * PANEL_BYTES, PANEL_BYTES);
      const u64 inputs = swizzled_matrix(stage + column_team * (WIDTH / 64) * PANEL_BYTES, PANEL_BYTES);
      products_begin();
#pragma unroll
      for (int i = 0; i < DEPTH / 16; i++) multiply(sums, weights + i * 128, inputs + i * 128, step | i);
      products_commit();
      products_await<0>();  // Overlapping steps would hold this stage until the next one has landed.
      if (lane == 0) barrier_arrive(empty + 8 * ring.stage);
      ring.advance();
    }
    pin(sums);

    if (!has_rows) continue;
    const Affine own = loaded.widened(a.layer.bias_is_float);
    Affine affines[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      affines[i] = {__shfl_sync(ALL_LANES, own.scale, lane / 4 + 8 * i),
                    __shfl_sync(ALL_LANES, own.bias, lane / 4 + 8 * i)};
    if (!POOLS && a.operands.residual) {
      await_copies();
      __syncwarp();
      write_patch<true>(sums, affines, a.layer.activation, shared_address(patch));
    } else {
      write_patch<false>(sums, affines, a.layer.activation, shared_address(patch));
    }
    __syncwarp();
    store_patch(a, patch, lane_row, start);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(128 + CONSUMERS * 128, BLOCKS)
    kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  char* patches = shared + STAGES * STAGE_BYTES;
  const u32 stages = __shfl_sync(ALL_LANES, shared_address(shared), 0);  // Or it is rebuilt in every step.
  const u32 full = stages + STAGES * STAGE_BYTES + CONSUMERS * TEAM_PATCHES * PATCH_BYTES, empty = full + 8 * STAGES;
  if (threadIdx.x < STAGES) {
    barrier_init(full + 8 * threadIdx.x, 128);
    barrier_init(empty + 8 * threadIdx.x, 4 * CONSUMERS);
  }
  __syncthreads();
  if (warp_index() < 4)
    produce(a, stages, full, empty);
  else
    consume(a, stages, full, empty, patches);
}
