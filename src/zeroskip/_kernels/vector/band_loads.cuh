// The producers of the kernels in which a band of rows shares one pass of x through shared memory.
//
// PRODUCERS warpgroups follow the TEAMS of consumers. They take turns to fill a ring of STAGES, each with up to DEPTH
// rows of x, of TILE positions, and the weights that meet them. They run ahead into the next tile.
//
//   full[s]    producer threads and TMA -> consumers: stage s has landed
//   empty[s]   consumers -> producer: stage s has been read
//
// x is feature-major, in whole 16-byte runs. Every tensor has fewer than 2^30 elements, and a filter fewer than 32 taps.
#pragma once
#include "layer.cuh"
#include "tma.cuh"

// `Schedule` in schedule.py describes the tables.
struct Arguments {
  Operands operands;
  const char* stages;
  const int *columns, *rows, *starts;
  Layer layer;
  Divisor by_bands;
  int weight_bytes;  // of a stage
};

constexpr int PIECES = TILE / 8;

struct Tile {
  int band, start, first_stage, stages;
};

// Past the last tile there are no stages.
INLINE Tile tile_in_round(const Arguments& a, u32 round) {
  const Quotient strip = a.by_bands.divide(number_in_round(round));
  const int first = __ldg(a.starts + strip.rest), count = __ldg(a.starts + strip.rest + 1) - first;
  return {strip.rest, strip.whole * TILE, first, strip.whole < (a.layer.positions + TILE - 1) / TILE ? count : 0};
}

// One bit for each tap, in the order of the weight's columns.
INLINE u32 numbered_taps(const Layer& layer, u32 inside) {
  u32 taps = 0;
#pragma unroll 1
  for (int r = 0; r < layer.filter_height; r++)
    if (inside >> r & 1) taps |= (inside >> COLUMN_TAP_SHIFT) % (1u << layer.filter_width) << r * layer.filter_width;
  return taps;
}

// A row of x as one word: its offset, and its tap in the low five bits.
constexpr u32 NO_ROW = ~0u;

INLINE u32 row_of(const Layer& layer, int column) {
  return column < 0 ? NO_ROW : (u32)tap_of<int>(layer, column, 0).offset * 4 | layer.by_group_channels.divide(column).whole;
}

// Written out, since the compiler would branch around each copy. NO_ROW's tap lies inside no window.
template <bool CLEARS_UNUSED>
INLINE void copy_row(u32 destination, const uint4* corner, u32 inside, u32 row) {
  asm volatile("{.reg .pred p, zeros; setp.ne.b32 p, %2, -1; setp.eq.b32 zeros, %3, 0;"
               "@p cp.async.cg.shared.global [%0], [%1], 16, zeros;}" ::"r"(destination),
               "l"(corner + row / 32), "r"(CLEARS_UNUSED ? 0 : row), "r"(inside >> row % 32 & 1)
               : "memory");
}

// `Stages` says where the consumers want them: BYTES apart, with the WEIGHTS at that offset and a piece of x at `offset`.
// The barriers lie at FULL and EMPTY. With CLEARS_UNUSED, a row without a column becomes zeros.
// Loads and shuffles queue behind the copies and the gathers, so both are asked for long before their use.
template <typename Stages>
INLINE void produce(const Arguments& a, u32 shared) {
  constexpr int AT_ONCE = 32 / PIECES, COPIES = DEPTH / 4 / AT_ONCE, AHEAD = 4;
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warp = warp_index() % 4, piece = lane % PIECES;
  const int looked_up = (lane / AT_ONCE * 4 + warp) * AT_ONCE + lane % AT_ONCE, first_row = warp * AT_ONCE + lane / PIECES;
  const u32 destination = shared + Stages::offset(first_row, piece);
  Ring<STAGES> ring;
  int stage = warp_index() / 4 - TEAMS;  // This producer's next, counted from the start of the tile.
  ring.stage = stage;
  Tile tile = tile_in_round(a, 0);
  for (u32 round = 1; tile.stages; stage -= tile.stages, tile = tile_in_round(a, round++)) {
    int columns[AHEAD];
    auto look_up = [&](int first) {
      const int* own = a.columns + (tile.first_stage + first) * DEPTH + looked_up;
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        columns[i] = first + i * PRODUCERS < tile.stages && looked_up < DEPTH ? __ldg(own + i * PRODUCERS * DEPTH) : -1;
    };
    look_up(stage);
    const Window window = window_of<int>(layer, tile.start + piece * 8);
    const uint4* corner = (const uint4*)(a.operands.x + window.corner);
    const u32 inside = numbered_taps(layer, window.inside);
    if (round == 1) await_previous_kernel_after(inside | 1);
#pragma unroll 1
    while (stage < tile.stages) {
      const int end = stage + AHEAD * PRODUCERS;
      u32 own[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) own[i] = row_of(layer, columns[i]);
      look_up(end);
#pragma unroll 1
      for (; stage < min(end, tile.stages); stage += PRODUCERS) {
        u32 rows[COPIES];
#pragma unroll
        for (int i = 0; i < COPIES; i++) rows[i] = __shfl_sync(ALL_LANES, own[0], i * AT_ONCE + lane / PIECES);
#pragma unroll
        for (int i = 1; i < AHEAD; i++) own[i - 1] = own[i];
        const u32 at = ring.stage * Stages::BYTES, full = shared + Stages::FULL + 8 * ring.stage;
        barrier_wait_or_fault(shared + Stages::EMPTY + 8 * ring.stage, ring.parity ^ 1);
        if (warp == 0 && is_elected()) {
          barrier_expect(full, a.weight_bytes);
          load_bytes(shared + at + Stages::WEIGHTS, a.stages + (i64)(tile.first_stage + stage) * a.weight_bytes, a.weight_bytes, full);
        }
#pragma unroll
        for (int i = 0; i < COPIES; i++)
          copy_row<Stages::CLEARS_UNUSED>(destination + at + Stages::offset(i * 4 * AT_ONCE, 0), corner, inside, rows[i]);
        barrier_arrive_after_copies(full);
#pragma unroll
        for (int i = 0; i < PRODUCERS; i++) ring.advance();
      }
    }
  }
  await_copies();
}
