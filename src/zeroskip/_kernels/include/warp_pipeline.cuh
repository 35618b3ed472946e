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
#ifndef COPY_EARLY
#define COPY_EARLY 0
#endif
#ifndef ABLATE
#define ABLATE 0
#endif

// A Product has
//
//   look_up(step)                the column of x that this thread copies, asked for a step ahead
//   copy(step, column, stage)    starts the copies of a step, or of zeros past the last
//   load_weights(slice, stage)   a step is SLICES slices of the columns,
//   load_inputs(part, stage)     and each of those is PARTS parts of the warp's positions
//   multiply(part, step)
template <int RING_STAGES, int STAGE_BYTES, int SLICES, int PARTS, typename Product>
struct Pipeline {
  static constexpr int AHEAD = (PARTS + 1) / 2;
  static_assert(RING_STAGES >= 2 && SLICES >= 2 && STAGE_BYTES % 128 == 0);
  Product& product;
  const u32 ring;
  int column;

  __device__ void fill() {
    int first[RING_STAGES];
#pragma unroll
    for (int step = 0; step < RING_STAGES; step++) first[step] = product.look_up(step);
    column = product.look_up(RING_STAGES);
    await_previous_kernel();
#pragma unroll
    for (int step = 0; step < RING_STAGES; step++) product.copy(step, first[step], ring + step * STAGE_BYTES), close_copy_group();
  }

  __device__ void run(int steps) {
    await_copy_groups<RING_STAGES - 1>();
    __syncthreads();
    u32 stage = ring;
    product.load_weights(0, stage);
#pragma unroll
    for (int part = 0; part < AHEAD; part++) product.load_inputs(part, stage);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const u32 spent = stage;
#pragma unroll
      for (int part = 0; part < SLICES * PARTS; part++) {
        const int ahead = (part + AHEAD) % (SLICES * PARTS);
        if (ahead == 0) {
          await_copy_groups<RING_STAGES - 2>();
          __syncthreads();
          stage = stage == ring + (RING_STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
        }
        if (ahead % PARTS == 0) product.load_weights(ahead / PARTS, stage);
        product.load_inputs(ahead, stage);
        if (!(ABLATE & 2) || part == 0) product.multiply(part, step);
        if (ahead == (COPY_EARLY ? 0 : AHEAD - 1)) {
          if (!(ABLATE & 1)) product.copy(step + RING_STAGES, column, spent);
          close_copy_group();
          column = product.look_up(step + RING_STAGES + 1);
        }
      }
    }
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
  int corners[WINDOWS], first_channel;
  u32 outside[WINDOWS];

  __device__ InputCopies(const Layer& layer, int start, int first_channel) : first_channel(first_channel) {
    const int first = start + (IN_ROWS ? threadIdx.x % 8 * 8 : threadIdx.x / 8);
#pragma unroll
    for (int i = 0; i < WINDOWS; i++) {
      const Window window = window_of<int>(layer, first + i * (IN_ROWS ? 64 : LINES));
      corners[i] = window.corner, outside[i] = ~window.inside;
    }
  }

  // The place in the product whose column this thread looks up. The threads of a line share out its taps.
  INLINE int place_in(int step) {
    return step * COLUMNS + (IN_ROWS ? threadIdx.x % TAPS * LINES + threadIdx.x / 8 : threadIdx.x % 8 * X_RUN);
  }

  // `column` is -1 for none. A short run of positions is read whole: it is aligned, and its extra sums are not stored.
  __device__ void copy(const Operands& operands, const Layer& layer, int column, u32 x) const {
    const u32 line = x + swizzled_offset(threadIdx.x / 8, threadIdx.x % 8, 0);
    const Tap own = tap_of<int>(layer, column, first_channel);
#pragma unroll
    for (int t = 0; t < TAPS; t++) {
      const int offset = TAPS > 1 ? __shfl_sync(ALL_LANES, (int)own.offset, t, 8) : own.offset;
      const u32 bits = TAPS > 1 ? __shfl_sync(ALL_LANES, own.bits, t, 8) : own.bits;
#pragma unroll
      for (int i = 0; i < WINDOWS; i++)
        copy_async(line + (IN_ROWS ? i * COLUMNS + t * LINES : i * LINES) * 128, operands.x + (corners[i] + offset),
                   bits & outside[i] ? 0 : 16);
    }
  }
};
