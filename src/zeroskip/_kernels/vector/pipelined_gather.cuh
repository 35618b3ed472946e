// The producer of pipelined.cu.
//
// Beside running products a warp issues slowly, and each instruction between two copies shows in the layer's time. So
// a row has only the lanes of one cache line, which walk along it. Rows of tokens then need one address each.
//
// A copy that bypasses L1 fetches a 32-byte sector twice if its halves land in different sectors of shared memory.
// Such runs go through L1 instead.
#pragma once
#include "pipelined_sizes.cuh"

constexpr int RUN_BYTES = RUN * sizeof(XElement), RUNS = TILE / RUN;
constexpr int ROW_LANES = 128 / RUN_BYTES, ROWS_AT_ONCE = 32 / ROW_LANES, LINES = RUNS / ROW_LANES;
// A warp gathers SHARE rows of each stage. Its lanes look up the columns of BATCH_STEPS steps at once, QUEUE times over.
constexpr int SHARE = DEPTH / 4, TURNS = SHARE / ROWS_AT_ONCE, BATCH_STEPS = 32 / SHARE;
constexpr int QUEUE = TILE > 64 ? 1 : 4;  // Narrow tiles pass a batch sooner than the next can be read.

struct alignas(RUN_BYTES) Run {
  char bytes[RUN_BYTES];
};

// Left to itself, the compiler takes addresses apart and puts them together again for each copy.
INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

INLINE const Run* advanced(const Run* run, int count) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(run) : "r"(count), "n"(RUN_BYTES));
  return run;
}

// Written out because the compiler would branch. Give it no cache hint: ptxas can assemble that into an illegal instruction.
template <bool THROUGH_L1>
INLINE void gather_if(bool wanted, u32 destination, const Run* source, bool is_zero) {
#define GATHER(LEVEL)                                                                           \
  asm volatile("{.reg .pred p, z; setp.ne.b32 p, %2, 0; setp.ne.b32 z, %3, 0;"                  \
               "@p cp.async." LEVEL ".shared.global [%0], [%1], %4, z;}" ::"r"(destination),    \
               "l"(source), "r"((int)wanted), "r"((int)is_zero), "n"(RUN_BYTES)                 \
               : "memory")
  if constexpr (THROUGH_L1 || RUN_BYTES < 16)
    GATHER("ca");
  else
    GATHER("cg");
}

// In half precision, row k of the weights' panels is kept column k. In eight bits they are arranged already.
INLINE void copy_weights(u32 destination, const XElement* source, int columns_left) {
  constexpr int COLUMN_PIECES = LENGTH * sizeof(XElement) / 16, COLUMNS = 128 / COLUMN_PIECES;
  const u32 k = threadIdx.x / COLUMN_PIECES;
  destination += IN_BYTES ? threadIdx.x * 16 : swizzled_offset(k, threadIdx.x % COLUMN_PIECES, PANEL_BYTES);
#pragma unroll
  for (int base = 0; base < DEPTH; base += COLUMNS)
    if (base + COLUMNS <= DEPTH || base + k < DEPTH)
      copy_async(destination + base * (IN_BYTES ? LENGTH : 128), source + base * LENGTH, base + (int)k < columns_left ? 16 : 0);
}

INLINE const XElement* weights_of(const Arguments& a, const Span& span) {
  return a.values + (i64)span.first * LENGTH + threadIdx.x * (16 / sizeof(XElement));
}

// What a lane's runs of a tile meet, one for each line of a row.
struct Windows {
  const Run* corners[LINES];
  u32 outside[LINES];

  // Each lane works out a few, and they trade them.
  __device__ void find(const TiledArguments& a, const Tile& tile) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < RUNS; first += 32) {
      const u32 run = first + lane, n = tile.start + (POOLS ? run / 16 * 4 + run % 4 : run) * RUN;
      Position out = position_of(a.layer, n);
      out.sample = (u32)out.sample / RUN;
      if (POOLS) out.row = 2 * out.row + run / 8 % 2, out.column = 2 * out.column + run / 4 % 2;
      const Window window = window_at<int>(a.layer, out, n < a.layer.positions);
#pragma unroll
      for (int line = first / ROW_LANES; line < min(LINES, (first + 32) / ROW_LANES); line++) {
        const int owner = line * ROW_LANES % 32 + lane % ROW_LANES;
        corners[line] = (const Run*)a.operands.x + __shfl_sync(ALL_LANES, (int)window.corner, owner);
        outside[line] = __shfl_sync(ALL_LANES, ~window.inside, owner);
      }
    }
  }
};

// The layer's strides of x count runs. A short run at the end of a row of tokens is read whole: positions do not mix.
template <bool ARE_TOKENS>
INLINE void produce(const TiledArguments& a, Bounds bounds, Stages ring) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, byte = lane % ROW_LANES * RUN_BYTES;
  const int looked_up = lane / SHARE * DEPTH + warp * SHARE + lane % SHARE;
  int columns[QUEUE];
  auto look_up = [&](int first, int count) {
#pragma unroll
    for (int i = 0; i < QUEUE; i++) columns[i] = column_of(a, {first, count}, i * BATCH_STEPS * DEPTH + looked_up);
  };

  Tile tile = tile_in_round(a, 0);
  Span span = bounds.span();
  bounds = bounds_of(a, tile_in_round(a, 1).group);
  look_up(span.first, span.count);
  // Weights do not depend on the kernel before, so the first stages get theirs while it still runs. That shows only
  // where they are a large part of a stage.
  int preloaded = !IN_BYTES && TILE <= 128 ? min(a.stages, steps_of(span)) : 0;
#pragma unroll 1
  for (int step = 0; step < preloaded; step++)
    copy_weights(ring.first + step * STAGE_BYTES + X_BYTES, weights_of(a, span) + step * DEPTH * LENGTH, span.count - step * DEPTH);
  for (u32 round = 1; tile.exists; round++) {
    Windows windows;
    if (!ARE_TOKENS) windows.find(a, tile);
    const Run* tokens = (const Run*)(a.operands.x + tile.start) + lane % ROW_LANES;
    const int runs_left = POOLS ? RUNS : (end_of(a, tile) - tile.start + RUN - 1) / RUN - lane % ROW_LANES;
    const Tile next_tile = tile_in_round(a, round);
    const Span next_span = bounds.span();
    bounds = bounds_of(a, tile_in_round(a, round + 1).group);
    const XElement* weights = weights_of(a, span);
    int left = span.count;
    do {
      int offsets[QUEUE];
      u32 taps[QUEUE];
#pragma unroll
      for (int i = 0; i < QUEUE; i++) {
        if (ARE_TOKENS) {
          offsets[i] = columns[i] < 0 ? -1 : (span.first_channel + columns[i]) * (int)a.layer.x.channel;
        } else {
          const Tap tap = tap_of<int>(a.layer, columns[i], span.first_channel);
          offsets[i] = opaque(tap.offset), taps[i] = opaque(tap.bits);
        }
      }
      const int later = left - QUEUE * BATCH_STEPS * DEPTH;
      look_up(later > 0 ? span.first + span.count - later : +next_span.first, later > 0 ? later : +next_span.count);
      if (round == 1 && left == span.count) await_previous_kernel_after(offsets[0] | 1);
      const int stop = max(later, 0);
      int owner = lane / ROW_LANES;
#pragma unroll 1
      do {
        int row_offsets[TURNS];
        u32 row_taps[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
          row_offsets[turn] = __shfl_sync(ALL_LANES, offsets[0], owner + turn * ROWS_AT_ONCE);
          if (!ARE_TOKENS) row_taps[turn] = __shfl_sync(ALL_LANES, taps[0], owner + turn * ROWS_AT_ONCE);
        }
        await_stage(ring.empty(), ring.parity ^ 1);
        const u32 stage = ring.address();
        if (preloaded > 0)
          preloaded--;
        else
          copy_weights(stage + X_BYTES, weights, left);
        u32 destinations[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
          const u32 row = warp * SHARE + turn * ROWS_AT_ONCE + lane / ROW_LANES;
          destinations[turn] = opaque(stage + swizzled_offset(row, byte / 16, PANEL_BYTES) + byte % 16);
        }
        auto gather = [&](bool splits_sectors) {
#pragma unroll
          for (int i = 0; i < LINES * TURNS; i++) {
            const int line = i / TURNS, turn = i % TURNS, offset = row_offsets[turn];
            const Run* source = ARE_TOKENS ? advanced(tokens, offset) + line * ROW_LANES : advanced(windows.corners[line], offset);
            const u32 destination = destinations[turn] + line * PANEL_BYTES;
            const bool wanted = line * ROW_LANES < runs_left, is_zero = ARE_TOKENS ? offset < 0 : row_taps[turn] & windows.outside[line];
            // Among windows, telling the split runs from the others would cost more than it saves.
            const bool is_split = splits_sectors && (!ARE_TOKENS || ((u32)(u64)a.operands.x / 16 ^ offset) % 2);
            if (splits_sectors) gather_if<true>(wanted && is_split, destination, source, is_zero);
            if (!splits_sectors || ARE_TOKENS) gather_if<false>(wanted && !is_split, destination, source, is_zero);
          }
        };
        if (RUN_BYTES == 16 && a.splits_sectors)
          gather(true);
        else
          gather(false);
        barrier_arrive_after_copies(ring.full());
        ring.advance();
        weights += DEPTH * LENGTH, left -= DEPTH, owner += SHARE;
        if (QUEUE > 1 && owner >= 32) {
          owner -= 32;
#pragma unroll
          for (int i = 1; i < QUEUE; i++) offsets[i - 1] = offsets[i], taps[i - 1] = taps[i];
        }
      } while (left > stop);
    } while (left > 0);
    tile = next_tile, span = next_span;
  }
  await_copies();
}
