// Sparse weights times sparse activations (sm_75 and newer).
//
// Inside one channel every nonzero activation meets every nonzero weight. A stride splits a channel into
// phases, each of which is a convolution at stride 1; a *plane* is one phase of one channel. A block lists
// the nonzeros of a chunk of planes around its tile. A warp then takes a plane, puts its weights across the
// lanes, and for each activation scatters the products into the tile's sums in shared memory.
//
// Shared memory adds integers atomically, but not floats. So a chunk is summed in 32-bit fixed point,
// scaled by its largest activation and by a bound for each filter, and the order of the sums does not
// matter. A chunk whose values are too far apart for that, or not finite, is summed in floats, by `copies`
// warps that each have sums of their own.
//
// Constant: WORDS, the most pixels of a plane's patch in units of 32.
#include "output_tile.cuh"

constexpr int MOST_THREADS = 1024, ROUNDS = 4, PLANES_AT_ONCE = WORDS <= 3 ? 4 : 2;

// An activation's place: bits 0-9 are the pixel that tap (0, 0) sends it to, and above them are the filter
// rows and columns that would send it outside the tile. A weight has the two bits of its own tap.
constexpr int ROW_BITS = 10, COLUMN_BITS = 20, MOST_TAPS = 10, MOST_PHASES = 16;
constexpr u32 PIXEL_MASK = (1u << ROW_BITS) - 1, ABSENT = 1u << 31;

// Biased exponents between which fixed point's scales are normal floats.
constexpr int LOWEST_EXPONENT = 40, HIGHEST_EXPONENT = 220;
// How far the largest activation's exponent may lie above the mean.
constexpr int WIDEST_SPREAD = 8;

// The weight is described in lists.py.
struct Arguments {
  Operands operands;
  const Element* values;
  const u16* codes;
  const int* starts;
  const float* bounds;
  Layer layer;
  Tiling tiling;
  int filter_shift, planes, block_planes, chunk, patch, list_size, copies, is_fixed_point;
  int prefetched_entries;
  Divisor by_patch_columns, by_phases, by_phase_columns;
};

struct alignas(8) Nonzero {
  float value;
  u32 place;
};

// Of a chunk's nonzeros.
struct Exponents {
  int count, sum, highest;
};

struct Memory {
  float* totals;  // [copies, pixels, filters]
  int* fixed;     // [pixels, filters], with `is_fixed_point`
  float* bounds;  // [filters]
  int* spare;     // [32]
  Nonzero* lists;  // [chunk, list_size]
  int *counts, *starts;  // [chunk] and [chunk + 1]
  Exponents* exponents;

  __device__ Memory(const Arguments& a, float* memory, int size) {
    totals = memory, fixed = (int*)memory + a.copies * size;
    bounds = (float*)fixed + a.is_fixed_point * size;
    spare = (int*)bounds + (1 << a.filter_shift);
    lists = (Nonzero*)(spare + 32);
    counts = (int*)(lists + a.chunk * a.list_size), starts = counts + a.chunk;
    exponents = (Exponents*)(starts + a.chunk + 1);
  }
};

INLINE float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

// Bits `first` to `end` - 1, of those below `most`.
INLINE u32 bit_range(int first, int end, int most) {
  return (1u << min(max(end, 0), most)) - (1u << min(max(first, 0), most));
}

// A lane's pixels of the patch, which are the same in every plane.
struct Patch {
  int offsets[WORDS];  // in x, at phase (0, 0)
  u32 phases[WORDS];   // that lie inside the image: one bit for each row of them, and above, each column
  u32 places[WORDS];

  __device__ Patch(const Arguments& a, const Tile& tile) {
    const Layer& layer = a.layer;
    constexpr u32 ALL_TAPS = (1u << 2 * MOST_TAPS) - 1;
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const int index = 32 * w + threadIdx.x % 32;
      const auto [down, across] = a.by_patch_columns.divide(index);
      const int row = (tile.row + down) * layer.stride_rows - layer.padding_rows;
      const int column = (tile.column + across) * layer.stride_columns - layer.padding_columns;
      offsets[w] = Position{tile.sample, row, column}.offset<int>(layer.x);
      phases[w] = bit_range(-row, layer.height - row, MOST_PHASES) | bit_range(-column, layer.width - column, MOST_PHASES) << MOST_PHASES;
      phases[w] = index < a.patch ? phases[w] : 0;
      const u32 inside = bit_range(down + 1 - a.tiling.rows, down + 1, MOST_TAPS) |
                         bit_range(across + 1 - a.tiling.columns, across + 1, MOST_TAPS) << MOST_TAPS;
      places[w] = down * a.tiling.columns + across | (inside ^ ALL_TAPS) << ROW_BITS | ABSENT;
    }
  }
};

// Lists this warp's planes of the chunk [first, first + planes).
INLINE void list_nonzeros(const Arguments& a, const Tile& tile, const Patch& patch, const Memory& memory, int first, int planes) {
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  Exponents seen = {};
  for (int base = warp_index(); base < planes; base += PLANES_AT_ONCE * warps) {
    Element values[PLANES_AT_ONCE][WORDS] = {};
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (base + i * warps >= planes) break;
      const Quotient channel = a.by_phases.divide(first + base + i * warps), phase = a.by_phase_columns.divide(channel.rest);
      const int plane = (tile.group * layer.group_channels + channel.whole) * (int)layer.x.channel +
                        Position{0, phase.whole, phase.rest}.offset<int>(layer.x);
      const u32 bits = 1u << phase.whole | 1u << MOST_PHASES << phase.rest;
#pragma unroll
      for (int w = 0; w < WORDS; w++)
        if (!(bits & ~patch.phases[w])) values[i][w] = a.operands.x[plane + patch.offsets[w]];
    }
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (base + i * warps >= planes) break;
      Nonzero* list = memory.lists + (base + i * warps) * a.list_size;
      int count = 0;
#pragma unroll
      for (int w = 0; w < WORDS; w++) {
        const float value = to_float(values[i][w]);
        const u32 kept = __ballot_sync(ALL_LANES, value != 0.f);
        if (value != 0.f) list[count + __popc(kept & (1u << lane) - 1)] = {value, patch.places[w]};
        count += __popc(kept);
        const int exponent = __float_as_uint(value) >> 23 & 255;
        seen.sum += exponent, seen.highest = max(seen.highest, exponent);
      }
      // Lists are read two entries at a time.
      if (lane == 0) list[count] = {0.f, ~PIXEL_MASK}, memory.counts[base + i * warps] = count;
      seen.count += count;
    }
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    seen.sum += __shfl_xor_sync(ALL_LANES, seen.sum, distance);
    seen.highest = max(seen.highest, __shfl_xor_sync(ALL_LANES, seen.highest, distance));
  }
  if (lane == 0) {
    atomicAdd(&memory.exponents->count, seen.count), atomicAdd(&memory.exponents->sum, seen.sum);
    atomicMax(&memory.exponents->highest, seen.highest);
  }
}

// A lane's share of up to ROUNDS x 32 weights, as they come from memory.
struct Weights {
  Element values[ROUNDS];
  u32 codes[ROUNDS];
  int rounds;  // that the list has left
};

// A list is in order of banks, so giving each lane a run of it spreads every round over all the banks.
INLINE Weights load_weights(const Arguments& a, int start, int end, int first_round) {
  const int rounds = (end - start + 31) / 32;
  Weights weights = {{}, {}, rounds - first_round};
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    const int at = start + threadIdx.x % 32 * rounds + first_round + i;
    const bool exists = (i < weights.rounds) & (at < end);
    weights.values[i] = exists ? __ldg(a.values + at) : 0;
    weights.codes[i] = exists ? __ldg(a.codes + at) : ABSENT;
  }
  return weights;
}

// The upper half of a product, rounded. Written this way it is one instruction.
INLINE int upper_half(int a, int b) {
  int high;
  asm("{.reg .b32 low; mad.lo.cc.s32 low, %1, %2, 0x80000000; madc.hi.s32 %0, %1, %2, 0;}" : "=r"(high) : "r"(a), "r"(b));
  return high;
}

// Adds the products of COUNT rounds of weights with a whole list. One activation's all go to different sums.
template <bool IS_FIXED, int COUNT>
INLINE void scatter(const Arguments& a, const Weights& weights, const Nonzero* list, int count, const Memory& memory,
                    float input_scale, void* sums) {
  float values[COUNT];
  int integers[COUNT], offsets[COUNT];
  u32 taps[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const u32 code = weights.codes[i], filter = code & 255, row = code >> 8 & 15, column = code >> 12 & 15;
    offsets[i] = 4 * (filter - ((row * a.tiling.columns + column) << a.filter_shift));
    taps[i] = code & ABSENT | 1u << ROW_BITS << row | 1u << COLUMN_BITS << column;
    values[i] = to_float(weights.values[i]);
    if (IS_FIXED) integers[i] = __float2int_rn(values[i] * power_of_two(2 * 127 + 32 - (__float_as_uint(memory.bounds[filter]) >> 23)));
  }
  auto add = [&](float value, u32 place) {
    char* pixel = (char*)sums + ((place & PIXEL_MASK) << a.filter_shift + 2);
    if constexpr (IS_FIXED) {
      const int input = __float2int_rn(value * input_scale);
#pragma unroll
      for (int i = 0; i < COUNT; i++)  // An atomic cannot be predicated, so unwanted products go to a spare word.
        atomicAdd(place & taps[i] ? memory.spare + threadIdx.x % 32 : (int*)(pixel + offsets[i]), upper_half(input, integers[i]));
    } else {
      float before[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; i++) before[i] = place & taps[i] ? 0.f : *(float*)(pixel + offsets[i]);
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        if (!(place & taps[i])) *(float*)(pixel + offsets[i]) = fmaf(value, values[i], before[i]);
      __syncwarp();
    }
  };
#pragma unroll 1
  for (int i = 0; i < count; i += 2) {
    const uint4 two = *(const uint4*)(list + i);
    add(__uint_as_float(two.x), two.y), add(__uint_as_float(two.z), two.w);
  }
}

// Takes every `step`th plane of the chunk from this warp's own on, with `next` the weights of the first.
template <bool IS_FIXED>
INLINE void scatter_planes(const Arguments& a, const Memory& memory, Weights next, int planes, int step, float input_scale, void* sums) {
#pragma unroll 1
  for (int plane = warp_index(); plane < planes; plane += step) {
    Weights weights = next;
    if (plane + step < planes) next = load_weights(a, memory.starts[plane + step], memory.starts[plane + step + 1], 0);
    const Nonzero* list = memory.lists + plane * a.list_size;
    const int count = __shfl_sync(ALL_LANES, memory.counts[plane], 0);  // So that the loops are known to be uniform.
    for (int done = 0, left = __shfl_sync(ALL_LANES, weights.rounds, 0); count && left > 0; done += ROUNDS, left -= ROUNDS) {
      if (done) weights = load_weights(a, memory.starts[plane], memory.starts[plane + 1], done);
      if (left == 1) scatter<IS_FIXED, 1>(a, weights, list, count, memory, input_scale, sums);
      else if (left == 2) scatter<IS_FIXED, 2>(a, weights, list, count, memory, input_scale, sums);
      else scatter<IS_FIXED, ROUNDS>(a, weights, list, count, memory, input_scale, sums);
    }
  }
}

// Moves the fixed-point sums into the totals.
INLINE void flush(const Arguments& a, const Memory& memory, int size, float scale) {
  for (int at = 4 * threadIdx.x; at < size; at += 4 * blockDim.x) {
    const int4 sum = *(int4*)(memory.fixed + at);
    const float4 bound = *(float4*)(memory.bounds + (at & (1 << a.filter_shift) - 1));
    add_to(*(float4*)(memory.totals + at),
           {sum.x * scale * bound.x, sum.y * scale * bound.y, sum.z * scale * bound.z, sum.w * scale * bound.w});
    *(int4*)(memory.fixed + at) = {};
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) float shared[];
  const int filters = 1 << a.filter_shift, size = a.tiling.rows * a.tiling.columns * filters, warp = warp_index();
  const Memory memory(a, shared, size);
  const Tile tile = tile_of(a.tiling);
  const int strip = tile.group * a.tiling.by_filter_tiles.value + tile.filter_tile;
  const int* starts = a.starts + strip * a.planes;
  const int first = tile.rank * a.block_planes, end = min(a.planes, first + a.block_planes);

  prefetch_weight(a.values, a.prefetched_entries * sizeof(Element));
  prefetch_weight(a.codes, a.prefetched_entries * sizeof(u16));
  for (int at = 4 * threadIdx.x; at < (a.copies + a.is_fixed_point) * size; at += 4 * blockDim.x) *(float4*)(shared + at) = {};
  for (int f = threadIdx.x; f < filters; f += blockDim.x) memory.bounds[f] = __ldg(a.bounds + strip * filters + f);
  const Patch patch(a, tile);

  for (int start = first; start < end || start == first; start += a.chunk) {
    const int planes = min(a.chunk, end - start);
    if (threadIdx.x == 0) *memory.exponents = {};
    for (int i = threadIdx.x; i <= planes; i += blockDim.x) memory.starts[i] = __ldg(starts + start + i);
    __syncthreads();
    const Weights weights = warp < planes ? load_weights(a, memory.starts[warp], memory.starts[warp + 1], 0) : Weights{};
    if (start == first) await_previous_kernel_after(patch.places[WORDS - 1] | patch.phases[WORDS - 1]);
    list_nonzeros(a, tile, patch, memory, start, planes);
    __syncthreads();

    const Exponents seen = *memory.exponents;
    const bool is_fixed = a.is_fixed_point && LOWEST_EXPONENT <= seen.highest && seen.highest <= HIGHEST_EXPONENT &&
                          (seen.highest - WIDEST_SPREAD) * seen.count <= seen.sum;
    // Activations fill 31 bits, and a filter's weights sum to less than 32. A product keeps its upper half.
    if (__any_sync(ALL_LANES, is_fixed))
      scatter_planes<true>(a, memory, weights, planes, blockDim.x / 32, power_of_two(127 + 157 - seen.highest), memory.fixed);
    else if (warp < a.copies && __any_sync(ALL_LANES, seen.count))
      scatter_planes<false>(a, memory, weights, planes, a.copies, 1.f, memory.totals + warp * size);
    __syncthreads();
    if (is_fixed) flush(a, memory, size, power_of_two(127 - 157 + seen.highest));
  }
  finish_tile(a.operands, a.layer, a.tiling, tile, {memory.totals, a.copies, size, filters, filters});
}
