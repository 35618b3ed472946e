// The producers of warpgroup.cu.
#pragma once
#include "warpgroup_plan.cuh"

// Rows of eight bits come interleaved: of each 16, the even ones first.
INLINE void load_weights(const Arguments& a, Shared shared, u32 stage, u32 barrier, int row, u32 column) {
  const u32 value = SPARSE ? column / 2 : column;
  auto load = [&](u32 destination, const TensorMap& map, auto... place) {
    if (STREAMS)
      stream_box(a.streaming.cache_policy(), destination, map, barrier, place...);
    else
      load_box<PAIR == 2>(destination, map, barrier, place...);
  };
  if (HAS_SCALES)
    load(shared.values(stage), a.values_map, value, 0, 0, (u32)row / 16);
  else
    load(shared.values(stage), a.values_map, value, row);
  if (SPARSE) load(shared.codes(stage), a.codes_map, row, column / 64);
}

// Goes through a tile's steps. A sliding input takes the taps of a filter row one after another.
struct Cursor {
  int channel = 0, r = 0, s = 0;

  __device__ Cursor(const Arguments& a) {
    if (SPLITS == 1) return;
    const u32 step = first_step(a), chunks = (a.layer.group_channels + STEP_COLUMNS - 1) / STEP_COLUMNS;
    const u32 tap = step < chunks ? 0 : step / chunks;
    const Quotient place = a.layer.by_filter_width.divide(tap);
    channel = (step - tap * chunks) * STEP_COLUMNS, r = place.whole, s = place.rest;
  }

  // A tap's last step may run on into the next tap's weights. It meets zeros there.
  __device__ int column(const Arguments& a) const {
    return (r * a.layer.filter_width + s) * a.tap_columns + channel;
  }
  __device__ bool loads_x() const { return INPUT != SLIDING || s == 0; }
  __device__ void advance(const Layer& layer) {
    if (INPUT == SLIDING) {
      if (++s == 3 && (s = 0, (channel += STEP_COLUMNS) >= layer.group_channels)) channel = 0, r++;
    } else {
      if ((channel += STEP_COLUMNS) >= layer.group_channels && (channel = 0, ++s == layer.filter_width)) s = 0, r++;
    }
  }
};

// One thread loads the weights, which need not wait for the previous kernel. The blocks of a pair take turns.
INLINE void produce_weights(const Arguments& a, Shared shared) {
  if (keeps_weights(a)) barrier_expect(shared.weights_landed(), a.weight.steps * (VALUE_BYTES + CODE_BYTES));
  Ring<STAGES> ring;
  for (u32 unit = first_unit(); unit < a.units; unit += unit_stride()) {
    const int row = tile_of(a, unit).row;
    Cursor cursor(a);
#pragma unroll 1
    for (int i = 0; i < step_count(a); i++, cursor.advance(a.layer), ring.advance()) {
      const u32 barrier = keeps_weights(a) ? shared.weights_landed() : shared.full(ring.stage);
      if (!keeps_weights(a)) {
        barrier_wait_or_fault(shared.empty(ring.stage), ring.parity ^ 1);
        barrier_expect(barrier, VALUE_BYTES + CODE_BYTES);
      }
      if ((i ^ blockIdx.x) % PAIR == 0) load_weights(a, shared, ring.stage, barrier, row, cursor.column(a));
    }
    if (keeps_weights(a)) return;
  }
}

// Another loads x, since starting a load takes a thread as long as a small product does.
INLINE void produce_x(const Arguments& a, Shared shared) {
  const Layer& layer = a.layer;
  prefetch_map(a.x_map);
  Ring<STAGES> ring;
  Ring<X_STAGES> x_ring;
  for (u32 unit = first_unit(); unit < a.units; unit += unit_stride()) {
    const Tile tile = tile_of(a, unit);
    const int first_channel = first_channel_of(a.weight, layer, tile.row);
    const Position out = position_of(layer, tile.start);
    const int column = out.column * layer.stride_columns - layer.padding_columns;
    const int row = out.row * layer.stride_rows - layer.padding_rows;
    if (unit == first_unit()) await_inputs();
    Cursor cursor(a);
#pragma unroll 1
    for (int i = 0; i < step_count(a); i++, cursor.advance(layer), ring.advance()) {
      barrier_wait_or_fault(shared.empty(ring.stage), ring.parity ^ 1);
      barrier_expect(shared.full(ring.stage), cursor.loads_x() ? a.x_rows * STEP_BYTES : 0);
      if (!cursor.loads_x()) continue;
      const u32 x = shared.x(INPUT == SLIDING ? x_ring.stage : ring.stage), full = shared.full(ring.stage);
      const int channel = first_channel + cursor.channel;
      x_ring.advance();
#pragma unroll
      for (int box = 0; box < X_BOXES; box++) {
        const int first = channel + box * 128 / X_SIZE;
        if (INPUT == BOXES && a.x_is_matrix)
          load_box(x + box * WIDTH * 128, a.x_map, full, first, tile.start);
        else
          load_windows(x + box * WIDTH * 128, a.x_map, full, first, column, row, out.sample,
                       cursor.s * layer.dilation_columns, cursor.r * layer.dilation_rows);
      }
    }
  }
}

// A warpgroup gathers the rows of a feature-major x that each step's columns name, 16 for each warp. A short run
// of positions is read whole: it is aligned, and its extra sums are not stored.
INLINE void produce_by_gathering(const Arguments& a, Shared shared) {
  constexpr int PIECES = WIDTH / 8, LANES = 8;
  constexpr int AT_ONCE = 32 / LANES, PASSES = PIECES < 8 ? 1 : PIECES / LANES;
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warp = warp_index() % 4, steps = step_count(a), first = first_step(a);
  // Loads and shuffles queue behind the copies, so both are asked for long before their use. A word serves two steps.
  constexpr int WORDS = 2;
  int found[WORDS];
  auto look_up = [&](const int* columns, int step) {
#pragma unroll
    for (int i = 0; i < WORDS; i++) found[i] = column_at(a.weight, columns, (first + step + 2 * i + lane / 16) * 64 + warp * 16 + lane % 16);
  };

  Tile tile = tile_of(a, first_unit());
  look_up(columns_of(a.weight, tile.row), 0);
  Ring<STAGES> ring;
  for (u32 unit = first_unit(); unit < a.units; unit += unit_stride()) {
    const Tile next = tile_of(a, min(unit + unit_stride(), a.units - 1));
    const int *columns = columns_of(a.weight, tile.row), *next_columns = columns_of(a.weight, next.row);
    const int first_channel = first_channel_of(a.weight, layer, tile.row);
    auto position = [&](int pass) { return tile.start + (pass * LANES + lane % LANES) * 8; };
    const uint4* corners[PASSES];
    u32 outside[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const Window window = window_of(layer, position(pass));
      corners[pass] = (const uint4*)(a.operands.x + window.corner), outside[pass] = ~window.inside;
    }
    int tap_pieces[WORDS];
    u32 tap_bits[WORDS];
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.advance()) {
      if (step % (2 * WORDS) == 0) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
          const Tap tap = tap_of(layer, found[i], first_channel);
          tap_pieces[i] = tap.offset / 8, tap_bits[i] = tap.bits;
        }
        const bool is_last = step + 2 * WORDS >= steps;
        look_up(is_last ? next_columns : columns, is_last ? 0 : step + 2 * WORDS);
      } else if (step % 2 == 0) {
#pragma unroll
        for (int i = 1; i < WORDS; i++) tap_pieces[i - 1] = tap_pieces[i], tap_bits[i - 1] = tap_bits[i];
      }
      int pieces[16 / AT_ONCE];
      u32 bits[16 / AT_ONCE];
#pragma unroll
      for (int i = 0; i < 16 / AT_ONCE; i++) {
        const int owner = step % 2 * 16 + i * AT_ONCE + lane / LANES;
        pieces[i] = __shfl_sync(ALL_LANES, tap_pieces[0], owner), bits[i] = __shfl_sync(ALL_LANES, tap_bits[0], owner);
      }
      barrier_wait_or_fault(shared.empty(ring.stage), ring.parity ^ 1);
      if (warp == step % 4 && is_elected()) {  // In turns, since it takes as long as the copies.
        barrier_expect(shared.full(ring.stage), VALUE_BYTES + CODE_BYTES);
        load_weights(a, shared, ring.stage, shared.full(ring.stage), tile.row, 64 * (first + step));
      }
      if (step == 0 && unit == first_unit()) await_previous_kernel();
#pragma unroll
      for (int i = 0; i < 16 / AT_ONCE; i++) {
        const u32 destination = shared.x(ring.stage) + warp * 16 * 128 + swizzled_offset(i * AT_ONCE + lane / LANES, lane % LANES, 8192);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
          copy_async(destination + pass * (LANES / 8) * 8192, corners[pass] + pieces[i], bits[i] & outside[pass] ? 0 : 16);
      }
      barrier_arrive_after_copies(shared.full(ring.stage));
    }
    tile = next;
  }
  await_copies();
}
