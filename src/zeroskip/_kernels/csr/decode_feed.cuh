// Brings the units of decode.cu into a ring in shared memory, STAGES - 1 ahead of their use.
//
// A stage has a line for each of 16 rows, which starts at the 16 bytes that hold the row's first value.
// With BULK, Hopper's TMA fills it, and adds the unit's masks and starts. Otherwise the threads
// copy the values, and read the rest into registers one unit ahead.
#pragma once
#include "unstructured.cuh"

struct Arguments {
  Operands operands;
  Bitmask weight;
  Layer layer;
  int row_blocks, chunks;
  int pitch, stage_bytes;  // The first is in elements, between lines.
};

struct Unit {
  int tile, chunk;
};

// A block's tiles of rows. It runs them all on one chunk of columns before the next.
struct Walk {
  int first_tile, end_tile, chunk_segments;
  __device__ Unit first() const { return {first_tile, 0}; }
  __device__ Unit after(Unit unit) const {
    return unit.tile + 1 < end_tile ? Unit{unit.tile + 1, unit.chunk} : Unit{first_tile, unit.chunk + 1};
  }
};

// What a lane needs to walk a unit, for rows g and g + 8.
struct Masks {
  u32 words[WORDS][2];
  int2 starts[WORDS], row_starts;
};

#if BULK
struct Feed {
  const Arguments& a;
  const Walk walk;
  char* const ring;
  u64* const barriers;  // [STAGES], then the rows' bounds as [chunks + 1, tiles, 16]
  const int warp;
  Unit ahead;
  Ring<STAGES> at;

  __device__ int* bounds(Unit unit) const {
    return (int*)(barriers + STAGES) + (unit.chunk * (walk.end_tile - walk.first_tile) + unit.tile - walk.first_tile) * 16;
  }
  __device__ int mask_pitch() const { return walk.chunk_segments * 16 | 16; }
  __device__ char* masks_in(int stage) const { return ring + stage * a.stage_bytes + 16 * a.pitch * sizeof(Element); }

  __device__ void fill(int stage) {
    const Bitmask& weight = a.weight;
    // The last warps, since the first ones add up the unit before. A warp starts its copies one by one.
    const int fillers = (blockDim.x + 32) / 64, rank = blockDim.x / 32 - 1 - warp, line = rank + threadIdx.x % 32 * fillers;
    if (ahead.chunk < a.chunks && rank < fillers && line < 16) {
      const int first_segment = ahead.chunk * walk.chunk_segments;
      const int mask_bytes = 16 * min(walk.chunk_segments, weight.segments - first_segment);
      const u32 barrier = shared_address(barriers + stage), masks = shared_address(masks_in(stage));
      const int row = ahead.tile * 16 + line, first = bounds(ahead)[line] & -RUN;
      const int end = bounds({ahead.tile, ahead.chunk + 1})[line], copied = min(end + RUN - 1, weight.count) & -RUN;
      Element* const values = (Element*)(ring + stage * a.stage_bytes) + line * a.pitch;
#pragma unroll 1
      for (int i = copied; i < end; i++) values[i - first] = weight.values[i];  // The weight's last run is short.
      const int bytes = (copied - first) * sizeof(Element);
      barrier_expect(barrier, bytes + (row < weight.rows ? mask_bytes : 0) + (line == 0 ? 4 * mask_bytes : 0));
      if (bytes) load_bytes(shared_address(values), weight.values + first, bytes, barrier);
      if (row < weight.rows)
        load_bytes(masks + line * mask_pitch(), weight.bits + row * weight.pitch + 16 * first_segment, mask_bytes, barrier);
      if (line == 0) load_bytes(masks + 16 * mask_pitch(), weight.starts_of(ahead.tile, first_segment), 4 * mask_bytes, barrier);
    }
    __syncwarp();
    ahead = walk.after(ahead);
  }

  __device__ void start() {
    const int tiles = walk.end_tile - walk.first_tile;
    for (int i = threadIdx.x; i < (a.chunks + 1) * tiles * 16; i += blockDim.x)
      bounds(walk.first())[i] = a.weight.start(walk.first_tile + i / 16 % tiles, i % 16, i / 16 / tiles * walk.chunk_segments);
    if (threadIdx.x < STAGES) barrier_init(shared_address(barriers + threadIdx.x), 16);
    publish_to_tma();
    __syncthreads();
    ahead = walk.first();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) fill(stage);
  }

  // Waits for the unit and for the whole block, and refills the stage that this frees.
  __device__ Masks take(Unit unit, const Element*& values) {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    __syncthreads();
    fill(at.stage ? at.stage - 1 : STAGES - 1);
    barrier_wait(shared_address(barriers + at.stage), at.parity);
    const char* const bits = masks_in(at.stage);
    const int2* const starts = (const int2*)(bits + 16 * mask_pitch()) + g;
    Masks masks;
    masks.row_starts = *starts;
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const int segment = warp * WORDS + w;
      masks.starts[w] = starts[8 * segment];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const u32 word = *(const u32*)(bits + (8 * half + g) * mask_pitch() + 16 * segment + 4 * q);
        const bool is_row = unit.tile * 16 + 8 * half + g < a.weight.rows;
        masks.words[w][half] = is_row && unit.chunk * walk.chunk_segments + segment < a.weight.segments ? word : 0;
      }
    }
    values = (const Element*)(ring + at.stage * a.stage_bytes);
    at.advance();
    return masks;
  }
};
#else
struct Feed {
  const Arguments& a;
  const Walk walk;
  char* const ring;
  u64* const unused;
  const int warp;
  Unit ahead;
  int stage, bound;
  Masks next;

  // Lane i gets the first value of row i, and lane 16 + i its end. Past the last unit they are equal.
  __device__ int load_bound() {
    const int lane = threadIdx.x % 32;
    const int found = a.weight.start(ahead.tile, lane % 16, (ahead.chunk + lane / 16) * walk.chunk_segments);
    ahead = walk.after(ahead);
    return found;
  }

  __device__ void fill(int into, int bounds) const {
    const Bitmask& weight = a.weight;
    const int lane = threadIdx.x % 32;
    for (int line = warp; line < 16; line += blockDim.x / 32) {
      const int first = __shfl_sync(ALL_LANES, bounds, line), end = __shfl_sync(ALL_LANES, bounds, 16 + line);
      Element* destination = (Element*)(ring + into * a.stage_bytes) + line * a.pitch + lane * RUN;
#pragma unroll 1
      for (int i = (first & -RUN) + lane * RUN; i < end; i += 32 * RUN, destination += 32 * RUN)
        start_copy(destination, weight.values + i, min(RUN, weight.count - i));
    }
    close_copy_group();
  }

  __device__ void load_masks(Unit unit) {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4, first_segment = unit.chunk * walk.chunk_segments;
    next.row_starts = __ldg((const int2*)a.weight.starts_of(unit.tile, first_segment) + g);
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const int segment = first_segment + warp * WORDS + w;
      next.starts[w] = __ldg((const int2*)a.weight.starts_of(unit.tile, segment) + g);
#pragma unroll
      for (int half = 0; half < 2; half++)
        next.words[w][half] = a.weight.word(unit.tile * 16 + half * 8 + g, 4 * segment + q, ALIGNED);
    }
  }

  __device__ void start() {
    int bounds[STAGES];
    ahead = walk.first();
#pragma unroll
    for (int i = 0; i < STAGES; i++) bounds[i] = load_bound();
    load_masks(walk.first());
#pragma unroll
    for (int i = 0; i < STAGES - 1; i++) fill(i, bounds[i]);
    bound = bounds[STAGES - 1];
  }

  // Waits for the unit and for the whole block, and refills the stage that this frees.
  __device__ Masks take(Unit unit, const Element*& values) {
    const Masks masks = next;
    bound = __shfl_sync(ALL_LANES, bound, threadIdx.x % 32);  // Waits for the old loads before the new ones start.
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    fill(stage ? stage - 1 : STAGES - 1, bound);
    bound = load_bound();
    load_masks(walk.after(unit));
    values = (const Element*)(ring + stage * a.stage_bytes);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
    return masks;
  }
};
#endif
