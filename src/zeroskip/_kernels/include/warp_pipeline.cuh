// The main loop of a large tile on mma.sync, and the copies of its input (sm_80 and newer).
//
// Every warp both copies and multiplies. Its operands are loaded from shared memory a few products ahead, across
// the ends of steps too, so the tensor cores have work while the block meets at its one barrier in a step.
// A tile has WIDTH positions. Every tensor has fewer than 2^30 elements.
#pragma once
#include "copies.cuh"
#include "hopper.cuh"
#include "layer.cuh"
#include "warp.cuh"

// A Product has
//
//   aim(step)                    prepares the copies of a step,
//   copy(i, step, stage)         and starts number i of its COPIES. Past the last step they write zeros.
//   load_weights(slice, stage)   A step is SLICES slices of the columns,
//   load_inputs(part, stage)     and each of those is PARTS parts of the warp's positions.
//   multiply(part, step)         The last parts of a step follow the next one's first loads, so they start as zeros.
template <int STAGE_BYTES, int SLICES, int PARTS, typename Product>
struct Pipeline {
  static constexpr int AHEAD = (PARTS + 1) / 2, ALL_PARTS = SLICES * PARTS;
  static_assert(STAGES >= 2 && STAGE_BYTES % 128 == 0);
  Product& product;
  const u32 ring;

  __device__ void fill() {
    await_previous_kernel();
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++) {
      product.aim(step);
#pragma unroll
      for (int i = 0; i < Product::COPIES; i++) product.copy(i, step, ring + step * STAGE_BYTES);
      close_copy_group();
    }
  }

  __device__ void run(int steps) {
    // Copies in one burst would hold up the warp's products. With two stages they must start early.
    constexpr int COPYING_PARTS = (ALL_PARTS * (STAGES > 2 ? 3 : 1) + 3) / 4;
    u32 stage = ring, spare = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      product.aim(step + STAGES - 1);
      await_copy_groups<STAGES - 2>();
      __syncthreads();
#pragma unroll
      for (int part = 0; part < ALL_PARTS; part++) {
        if (SLICES > 1 ? part % PARTS == 0 : part == AHEAD) product.load_weights(part / PARTS, stage);
        product.load_inputs(part, stage);
        product.multiply((part + ALL_PARTS - AHEAD) % ALL_PARTS, step);
#pragma unroll
        for (int i = 0; i < Product::COPIES; i++)
          if (i * COPYING_PARTS / Product::COPIES == part) product.copy(i, step + STAGES - 1, spare);
      }
      close_copy_group();
      spare = stage;
      stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
    }
#pragma unroll
    for (int part = ALL_PARTS - AHEAD; part < ALL_PARTS; part++) product.multiply(part, steps);
    await_copies();
  }
};

constexpr int X_RUN = 16 / sizeof(XElement);

// One thread's share of the copies of x. Eight threads copy a line of 128 bytes, which lands under the swizzle.
//
// With IN_ROWS, x is feature-major, and a line is 64 positions of one of a step's COLUMNS. Otherwise it is
// channels-last, and a line is all the columns of a position.
template <bool IN_ROWS, int THREADS, int COLUMNS>
struct InputCopies {
  static constexpr int LINES = THREADS / 8, TAPS = IN_ROWS ? COLUMNS / LINES : 1, WINDOWS = WIDTH / (IN_ROWS ? 64 : LINES);
  static_assert(LINES % 8 == 0 && TAPS <= 8);
  static_assert(IN_ROWS ? COLUMNS % LINES == 0 && WIDTH % 64 == 0 : WIDTH % LINES == 0 && COLUMNS == 8 * X_RUN);
  static constexpr int COPIES = TAPS * WINDOWS;
  // Loads queue behind the copies. So the threads of a line share out the columns of this many steps, and ask early.
  static constexpr int BATCH = IN_ROWS ? 8 / TAPS : 1;
  int corners[WINDOWS], offsets[TAPS], first_channel, column, own_offset;
  u32 outside[WINDOWS], bits[TAPS], own_bits;

  // `column_at` gives the weight's column for a place in its product, or -1 for none.
  template <typename ColumnAt>
  __device__ void start(const Layer& layer, int first_position, int channel, ColumnAt column_at) {
    column = column_at(place_in(0)), first_channel = channel;
    const int first = first_position + (IN_ROWS ? threadIdx.x % 8 * 8 : threadIdx.x / 8);
#pragma unroll
    for (int i = 0; i < WINDOWS; i++) {
      const Window window = window_of<int>(layer, first + i * (IN_ROWS ? 64 : LINES));
      corners[i] = window.corner, outside[i] = ~window.inside;
    }
  }

  INLINE int place_in(int step) { return step * COLUMNS + (IN_ROWS ? threadIdx.x % 8 * LINES + threadIdx.x / 8 : threadIdx.x % 8 * X_RUN); }

  template <typename ColumnAt>
  __device__ void aim(const Layer& layer, u32 step, ColumnAt column_at) {
    if (step % BATCH == 0) {
      const Tap tap = tap_of<int>(layer, column, first_channel);
      own_offset = tap.offset, own_bits = tap.bits;
      column = column_at(place_in(step + BATCH));
    }
#pragma unroll
    for (int t = 0; t < TAPS; t++) {
      offsets[t] = IN_ROWS ? __shfl_sync(ALL_LANES, own_offset, step % BATCH * TAPS + t, 8) : own_offset;
      bits[t] = IN_ROWS ? __shfl_sync(ALL_LANES, own_bits, step % BATCH * TAPS + t, 8) : own_bits;
    }
  }

  // A short run of positions is read whole: it is aligned, and its extra sums are not stored.
  __device__ void copy(const Operands& operands, int number, u32 x) const {
    const int t = number / WINDOWS, i = number % WINDOWS;
    copy_async(x + swizzled_offset(threadIdx.x / 8, threadIdx.x % 8, 0) + (IN_ROWS ? i * COLUMNS + t * LINES : i * LINES) * 128,
               operands.x + (corners[i] + offsets[t]), bits[t] & outside[i] ? 0 : 16);
  }
};
