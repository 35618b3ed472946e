// Direct sparse convolution on the CUDA cores, from input tiles in shared memory.
//
// A block takes a set of filters and a tile of outputs. It walks the input channels in stages, and loads
// the next stage while it works on this one. A stage holds one plane of cells for each channel, and the
// block's lists of nonzeros. A cell is one input, or with VECTOR 16 bytes of adjacent samples.
//
// A warp walks 32 / LANES lists in step, and then the next such set, PASSES times. A nonzero carries its
// offset into the stage, and each of a list's lanes applies it to LOADS cells. With LANES = 1 that is the
// mapping of Tetris. The `splits` lists of one filter are added up at the end.
//
// With two buffers the block meets after each stage. With three, on Hopper, a warp waits only for the copies
// that fill its next stage, so the warps with short lists in one stage may run ahead of the others.
//
// All geometry comes in tables from tiles.py, and lists.py describes the lists.
//
// Constants: VECTOR, LANES, LOADS, PASSES.
#include "tiled_loads.cuh"
#include "tiled_output.cuh"

// A value of zero only pads a list. It is skipped, so that it costs no load and meets no NaN.
INLINE void apply(float (&sums)[LOADS][WIDE], const u32 (&slots)[LOADS], u32 offset, float value) {
  if (value == 0.f) return;
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    float inputs[WIDE];
#if VECTOR
    widen(inputs, load_run(slots[i] + offset));
#else
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(inputs[0]) : "r"(slots[i] + offset));
#endif
#pragma unroll
    for (int j = 0; j < WIDE; j++) sums[i][j] = fmaf(value, inputs[j], sums[i][j]);
  }
}

// Applies the steps from `next` to `end`. The one at `next` is in `ahead` already, before and after.
INLINE void walk(float (&sums)[LOADS][WIDE], const u32 (&slots)[LOADS], u32& next, u32 end, uint4& ahead) {
#pragma unroll 1
  do {
    const u32 words[] = {ahead.x, ahead.y, ahead.z, ahead.w};
    next += LISTS * 16, ahead = load_run(next);
#pragma unroll
    for (int i = 0; i < NONZEROS; i++) {
#if DTYPE == 2
      apply(sums, slots, words[2 * i], __uint_as_float(words[2 * i + 1]));
#else
      apply(sums, slots, (words[i] >> 16) * CELL_BYTES, low_of(words[i]));
#endif
    }
  } while (next < end);
}

// In float32 one long chain of additions would round three times worse than cuDNN, so it is cut into short
// ones. Where each lane has a list of its own, a filter is split into short lists anyway.
INLINE void add_lists(float (&sums)[LOADS][WIDE], const u32 (&slots)[LOADS], u32& next, u32 end, uint4& ahead) {
#if DTYPE == 2 && LANES > 1
  constexpr int CHAIN_STEPS = 24;
#pragma unroll 1
  while (next < end) {
    float chain[LOADS][WIDE] = {};
    walk(chain, slots, next, min(end, next + CHAIN_STEPS * LISTS * 16), ahead);
#pragma unroll
    for (int i = 0; i < LOADS * WIDE; i++) sums[i / WIDE][i % WIDE] += chain[i / WIDE][i % WIDE];
  }
#else
  if (next < end) walk(sums, slots, next, end, ahead);
#endif
}

extern "C" __global__ void __launch_bounds__(512, HELD <= 16 ? 2 : 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) float4 filters[];  // Scale, bias and row.
  const int lane = threadIdx.x % 32, warp = warp_index(), warps = blockDim.x / 32;
  const int filter_count = warps * PASSES * LISTS / a.splits, place_count = a.by_cells.value + a.by_outputs.value;
  u64* const barriers = (u64*)(filters + filter_count);
  Place* const places = (Place*)(barriers + 4);
  int* const list_starts = (int*)(places + place_count);
  char* const buffers = (char*)filters + (16 * filter_count + 32 + 8 * place_count + 4 * (a.stages + 1) + 127) / 128 * 128;
  const Tables tables = {barriers, places, list_starts, buffers};
  const Quotient block = a.by_filter_blocks.divide(blockIdx.x), samples = a.by_sample_tiles.divide(block.whole);
  const Quotient pixels = a.by_column_tiles.divide(samples.whole);
  const Position corner = {samples.rest * a.tile_samples, pixels.whole * a.tile_height, pixels.rest * a.tile_width};
  const int first_channel = a.by_group_blocks.divide(block.rest).whole * a.channels;

  u32 slots[LOADS];  // as addresses in the stage at hand
#pragma unroll
  for (int i = 0; i < LOADS; i++) slots[i] = __ldg(a.slots + i * LANES + lane % LANES);
  const int own_row = threadIdx.x < filter_count ? __ldg(a.rows + block.rest * filter_count + threadIdx.x) : -1;
#pragma unroll 1
  for (int i = threadIdx.x; i < max(place_count, a.stages + 1); i += blockDim.x) {
    const u64 place = __ldg((const u64*)a.places + min(i, place_count - 1));
    const int start = __ldg(a.list_starts + block.rest * a.stages + min(i, a.stages));
    if (i < place_count) ((u64*)places)[i] = place;
    if (i <= a.stages) list_starts[i] = start;
  }
#pragma unroll
  for (int i = 0; i < LOADS; i++) slots[i] = shared_address(buffers) + slots[i] * CELL_BYTES;
#if IS_HOPPER
  if (threadIdx.x < 3) barrier_init(shared_address(barriers + threadIdx.x), blockDim.x * (1 + STORES_PLANES) + 1);
  publish_to_tma();
#endif
#if HAS_TMA
  if (threadIdx.x == 0 && a.loads_boxes) prefetch_map(a.x_map);
#endif
  __syncthreads();

  float sums[PASSES][LOADS][WIDE] = {};
  for (int stage = -1, buffer = -1, parity = 0; stage < a.stages; stage++) {
    const int next_buffer = buffer + 1 < a.buffers ? buffer + 1 : 0;
    if (stage >= 0) await_stage(a, barriers + buffer, parity);
    if (stage + 1 < a.stages) load_stage(a, tables, stage + 1, next_buffer, corner, first_channel);
    if (stage < 0) {
      if (threadIdx.x < filter_count) {
        const Affine affine = affine_of(a.operands, a.layer.bias_is_float, max(own_row, 0));
        filters[threadIdx.x] = {affine.scale, affine.bias, __int_as_float(own_row), 0.f};
      }
      buffer = 0;
      continue;
    }
    const int* const header = (const int*)(buffers + buffer * a.stage_bytes + plane_bytes(a));
    const u32 lists = shared_address(header);
    u32 next = lists + (header[warp * PASSES] + lane / LANES) * 16;
    uint4 ahead = load_run(next);  // After the last list comes a spare step.
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const u32 end = lists + header[warp * PASSES + pass + 1] * 16;
      add_lists(sums[pass], slots, next, end, ahead);
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) slots[i] += (next_buffer - buffer) * a.stage_bytes;
    parity ^= next_buffer == 0, buffer = next_buffer;
  }

  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++)
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int list = (pass * warps + warp) * LISTS + lane / LANES;
      float* const destination = (float*)buffers + list * SUM_PITCH + (i * LANES + lane % LANES) * WIDE;
      const float* const own = sums[pass][i];
#if VECTOR
#pragma unroll
      for (int j = 0; j < WIDE; j += 4) *(float4*)(destination + j) = {own[j], own[j + 1], own[j + 2], own[j + 3]};
#else
      *destination = own[0];
#endif
    }
  __syncthreads();
  const Place* const outputs = places + a.by_cells.value;
  if (VECTOR && a.stores_cells)
    store_outputs<WIDE>(a, outputs, (const float*)buffers, filters, filter_count, corner);
  else
    store_outputs<1>(a, outputs, (const float*)buffers, filters, filter_count, corner);
}
