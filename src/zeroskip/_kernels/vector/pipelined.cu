// The vector-wise product on Hopper, for feature-major tensors in whole, aligned runs of RUN positions.
//
// A tile is one group of rows by TILE positions, and each block works through many tiles.
//
//   producer   one warpgroup. For DEPTH kept columns at a time it copies their weights, and gathers the
//              rows of x that they meet, into a ring of stages. It runs ahead into the next tile.
//   consumers  ROW_TEAMS x COLUMN_TEAMS warpgroups, each with TEAM_ROWS rows by WIDTH positions of sums. Each
//              warp passes some rows through its team's patch of shared memory: the residual in, the result out.
//              Their arithmetic is `Product`, of pipelined_halves.cuh or pipelined_bytes.cuh.
//
//   full[s]    producer threads -> consumers: stage s has landed
//   empty[s]   consumer warps -> producer: stage s has been read
//
// The kernel is bound by traffic from L2, LENGTH + TILE elements for each kept column of a tile. So a
// group shorter than 64 rows loses nothing by leaving part of the product unused.
//
// With POOLS, the layer's positions are those after a 2 x 2 max pool. Each run of them takes four runs of
// sums, one for each corner of its window, so that a thread holds whole windows. Corners change every four
// runs, which keeps the gathers in whole cache lines. There is no residual then.
//
// Constants: LENGTH (V), WIDTH, COLUMN_TEAMS, DEPTH, STAGES, BLOCKS (resident on a multiprocessor), and RUN,
// which is 8, or 16 in eight bits. ON_TOKENS says that there are no windows to work out, which shows where tiles
// have few steps.
#include "pipelined_sizes.cuh"
#if HAS_SCALES
#include "pipelined_bytes.cuh"
#else
#include "pipelined_halves.cuh"
#endif

// What a thread moves at once of a tensor of T: a run, or 16 bytes of one.
template <typename T>
struct alignas(RUN * sizeof(T) < 16 ? 8 : 16) Piece {
  static constexpr int BYTES = RUN * sizeof(T) < 16 ? 8 : 16, SIZE = BYTES / sizeof(T);
  u32 words[BYTES / 4];

  // Reads `bytes`, and fills the rest with zeros.
  INLINE void start_copy(u32 destination, const void* source, int bytes) {
    if (BYTES == 16)
      copy_async(destination, source, bytes);
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
  }

  // The next two are written out because the compiler would branch, and make each piece wait for the last.
  // Give this copy no cache hint: ptxas can assemble that into an illegal instruction.
  INLINE void start_copy_if(bool wanted, u32 destination, const Piece* source) {
    if (BYTES == 16)
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(destination),
                   "l"(source), "r"((int)wanted)
                   : "memory");
    else if (wanted)
      start_copy(destination, source, BYTES);
  }

  __device__ void store_if(bool wanted, Piece* destination) const {
    if constexpr (BYTES == 16)
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.u32 [%0], {%2,%3,%4,%5};}" ::"l"(destination),
                   "r"((int)wanted), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    else
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.u32 [%0], {%2,%3};}" ::"l"(destination),
                   "r"((int)wanted), "r"(words[0]), "r"(words[1]));
  }
};
typedef Piece<XElement> Run;

// How a warp covers rows of COUNT pieces.
template <int COUNT>
struct Cover {
  static constexpr int LANES = COUNT % 32 == 0 ? 32 : COUNT % 16 == 0 ? 16 : COUNT % 8 == 0 ? 8 : 4;  // in one row
  static constexpr int ROWS = 32 / LANES, PASSES = COUNT / LANES;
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
  return layer.positions % RUN != 0 && layer.positions - start < TILE;
}
INLINE int run_bytes(const Layer& layer, u32 n) { return sizeof(XElement) * max(0, min(RUN, layer.positions - (int)n)); }

INLINE void produce(const Arguments& a, u32 stages, u32 full, u32 empty) {
  using X = Cover<TILE / RUN>;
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
    const Run* corners[X::PASSES];
    u32 outside[X::PASSES];
    auto position = [&](int pass) {
      const int run = pass * X::LANES + lane % X::LANES;
      return tile.start + (POOLS ? run / 16 * 4 + run % 4 : run) * RUN;
    };
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) {
      if (ON_TOKENS) {
        corners[pass] = (const Run*)(a.operands.x + position(pass));
        outside[pass] = position(pass) < a.layer.positions ? NO_TAP : ~0u;
        continue;
      }
      Position out = position_of(a.layer, position(pass));
      if (POOLS) out.row = 2 * out.row + lane / 8 % 2, out.column = 2 * out.column + lane / 4 % 2;
      const Window window = window_at(a.layer, out, position(pass) < a.layer.positions);
      corners[pass] = (const Run*)(a.operands.x + window.corner);
      outside[pass] = ~window.inside;
    }
    const int steps = steps_of(span);
    for (int batch = 0; batch < steps; batch += BATCH) {
      const Tap tap = ON_TOKENS ? Tap{(span.first_channel + max(column, 0)) * a.layer.x.channel, column < 0 ? NO_TAP : 1}
                                : tap_of(a.layer, column, span.first_channel);
      const int tap_pieces = tap.offset / RUN;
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
        await_stage(empty + 8 * ring.stage, ring.parity ^ 1);
        const u32 stage = stages + ring.stage * STAGE_BYTES;
        copy_weights(a, span, batch + i, stage + X_BYTES);
        auto gather = [&](auto bytes_of) {
#pragma unroll
          for (int j = 0; j < SHARE / X::ROWS; j++)
#pragma unroll
            for (int pass = 0; pass < X::PASSES; pass++) {
              int row = warp * SHARE + j * X::ROWS + lane / X::LANES;
              const u32 byte = lane % X::LANES * Run::BYTES;
              const u32 destination = stage + swizzled_offset(row, byte / 16, PANEL_BYTES) + byte % 16;
              Run::start_copy(destination + pass * (X::LANES * Run::BYTES / 128) * PANEL_BYTES, corners[pass] + pieces[j],
                              bits[j] & outside[pass] ? 0 : bytes_of(pass));
            }
        };
        if (has_short_run(a.layer, tile.start))
          gather([&](int pass) { return run_bytes(a.layer, position(pass)); });
        else
          gather([](int) { return Run::BYTES; });
        barrier_arrive_after_copies(full + 8 * ring.stage);
        ring.advance();
      }
    }
    tile = next_tile, span = next_span;
  }
  await_copies();
}

// Calls visit(bytes into the patch, address in the tensor, whether it is all there) for each piece of a warp's
// rows from position `start`. Lane i holds the output row of row i in `lane_row`.
template <typename T, typename Visit>
INLINE void for_each_piece(const Layer& layer, const T* tensor, int lane_row, i64 row_stride, u32 start, Visit visit) {
  constexpr int SIZE = Piece<T>::SIZE;
  using Y = Cover<OUT_WIDTH / SIZE>;
  const u32 lane = threadIdx.x % 32, first = start + lane % Y::LANES * SIZE;
  const int lane_pieces = lane_row < 0 ? -1 : lane_row * (int)((u64)row_stride / SIZE);
  Piece<T>* pieces = (Piece<T>*)(tensor + first);
  asm("" : "+l"(pieces));  // Or each row puts it together again.
#pragma unroll
  for (int base = 0; base < WARP_ROWS; base += Y::ROWS) {
    const int slot = base + lane / Y::LANES, row = __shfl_sync(ALL_LANES, lane_pieces, slot);
#pragma unroll
    for (int pass = 0; pass < Y::PASSES; pass++)
      visit(slot * PATCH_PITCH<T> + (pass * Y::LANES + lane % Y::LANES) * Piece<T>::BYTES, pieces + row + pass * Y::LANES,
            row >= 0 && first + (pass * Y::LANES + 1) * SIZE <= layer.positions);
  }
}

// The same for each single element of a short piece.
template <typename T, typename Visit>
INLINE void for_each_leftover(const Layer& layer, int lane_row, i64 row_stride, u32 start, Visit visit) {
  const u32 first = layer.positions / Piece<T>::SIZE * Piece<T>::SIZE - start, slot = threadIdx.x % 32;
  if (layer.positions % Piece<T>::SIZE == 0) return;
  if (first < OUT_WIDTH && slot < WARP_ROWS && lane_row >= 0)
#pragma unroll 1
    for (u32 i = first; i < layer.positions - start; i++) visit(slot * PATCH_PITCH<T> + sizeof(T) * i, lane_row * row_stride + i);
}

INLINE void load_rows(const Arguments& a, const Member& own, int lane_row, u32 start) {
  using T = ResidualElement;
  const T* residual = a.operands.residual + start;
  char* rows = own.patch + RESIDUAL_AT + own.warp * WARP_ROWS * PATCH_PITCH<T>;
  const u32 base = shared_address(rows);
  for_each_piece(a.layer, a.operands.residual, lane_row, a.layer.residual.channel, start,
                 [&](int offset, Piece<T>* place, bool exists) { Piece<T>::start_copy_if(exists, base + offset, place); });
  for_each_leftover<T>(a.layer, lane_row, a.layer.residual.channel, start,
                       [&](int offset, i64 place) { *(T*)(rows + offset) = residual[place]; });
}

// A residual of more than 16 MB has left L2 by the time it is read.
INLINE bool is_cold(const Arguments& a) {
  return a.operands.residual && (u64)(u32)a.by_groups.value * (u32)a.layer.positions > (1 << 24) / LENGTH / sizeof(ResidualElement);
}

// Asks L2 for the rows of the residual that a warp will load next.
INLINE void prefetch_rows(const Arguments& a, int lane_row, u32 start) {
  const u32 n = threadIdx.x % 32 / WARP_ROWS * 128 / sizeof(ResidualElement);
  if (n < WIDTH && start + n < a.layer.positions)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.operands.residual + lane_row * a.layer.residual.channel + start + n));
}

INLINE void store_rows(const Arguments& a, const Member& own, int lane_row, u32 start) {
  using T = YElement;
  T* y = a.operands.y + start;
  const char* rows = own.patch + own.warp * WARP_ROWS * PATCH_PITCH<T>;
  for_each_piece(a.layer, a.operands.y, lane_row, a.layer.y.channel, start, [&](int offset, Piece<T>* place, bool exists) {
    const Piece<T> piece = *(const Piece<T>*)(rows + offset);
    piece.store_if(exists, place);
  });
  for_each_leftover<T>(a.layer, lane_row, a.layer.y.channel, start,
                       [&](int offset, i64 place) { y[place] = *(const T*)(rows + offset); });
}

INLINE void consume(const Arguments& a, u32 stages, u32 full, u32 empty, char* patches) {
  const int lane = threadIdx.x % 32, team = warp_index() / 4 - 1;
  const Member own = {warp_index() % 4, team, team % ROW_TEAMS, team / ROW_TEAMS, patches + team * PATCH_BYTES};
  const int slot = own.row_team * TEAM_ROWS + own.warp * WARP_ROWS + lane % WARP_ROWS;
  const bool has_rows = TEAM_ROWS >= 64 || own.warp * WARP_ROWS < TEAM_ROWS;
  auto row_of = [&](const Tile& tile) { return slot < LENGTH ? __ldg(a.rows + tile.group * LENGTH + slot) : -1; };

  Tile tile = tile_in_round(a, 0);
  Span next_span = span_of(a, tile.group);
  int next_row = row_of(tile);
  await_previous_kernel_after((next_span.count + 1) | next_row);
  Ring<STAGES> ring;
  for (u32 round = 1; tile.exists; round++) {
    const int steps = steps_of(next_span), lane_row = next_row;
    const u32 start = tile.start + own.column_team * OUT_WIDTH;
    auto look_ahead = [&] { tile = tile_in_round(a, round), next_span = span_of(a, tile.group), next_row = row_of(tile); };
    if (!IN_BYTES) look_ahead();

    if (!POOLS && a.operands.residual && has_rows) load_rows(a, own, lane_row, start);
    Product product;
    product.load_terms(a, max(0, lane_row));
#if HAS_SCALES
    look_ahead();  // It waits for its loads, so it follows the others. In half precision that order spills.
    u32 previous;
    auto release = [&] {
      if (lane == 0) barrier_arrive(empty + 8 * previous);
    };
    auto take_stage = [&](int step) {
      await_stage(full + 8 * ring.stage, ring.parity);
      product.add_stage(own, stages + ring.stage * STAGE_BYTES, step, release);
      previous = ring.stage;
      ring.advance();
    };
    take_stage(0);  // On its own, it shows the assembler that old sums are dead, which frees their registers.
#pragma unroll 1
    for (int step = 1; step < steps; step++) take_stage(step);
    if (is_cold(a) && tile.exists && next_row >= 0) prefetch_rows(a, next_row, tile.start + own.column_team * WIDTH);
    products_await<0>();
    release();
#else
    for (int step = 0; step < steps; step++) {
      await_stage(full + 8 * ring.stage, ring.parity);
      product.add_stage(own, stages + ring.stage * STAGE_BYTES, step);
      if (lane == 0) barrier_arrive(empty + 8 * ring.stage);
      ring.advance();
    }
#endif
    product.finish(a, own, start);
    if (has_rows) store_rows(a, own, lane_row, start);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(128 + CONSUMERS * 128, BLOCKS)
    kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  char* patches = shared + STAGES * STAGE_BYTES;
  const u32 stages = __shfl_sync(ALL_LANES, shared_address(shared), 0);  // Or it is rebuilt in every step.
  const u32 full = stages + STAGES * STAGE_BYTES + CONSUMERS * PATCH_BYTES, empty = full + 8 * STAGES;
  if (threadIdx.x < STAGES) {
    barrier_init(full + 8 * threadIdx.x, 128);
    barrier_init(empty + 8 * threadIdx.x, 4 * CONSUMERS);
  }
  __syncthreads();
  if (warp_index() < 4) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(a, stages, full, empty);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(a, stages, full, empty, patches);
  }
}
