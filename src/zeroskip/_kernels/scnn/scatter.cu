// Sparse weights times sparse activations (sm_75 and newer).
//
// Inside one channel every nonzero activation meets every nonzero weight. A stride splits a channel into
// phases, each of which is a convolution at stride 1; a *plane* is one phase of one channel. A block lists
// the nonzeros of a chunk of planes around its tile. A warp then takes a plane, puts its weights across the
// lanes, and for each activation scatters the products into sums in shared memory. Those have a margin
// that nothing reads, so a product that falls outside the tile needs no test.
//
// Shared memory adds integers atomically, but not floats. So a chunk is summed in 32-bit fixed point,
// scaled by its largest activation and by a bound for each filter, and the order of the sums does not
// matter. A chunk whose values are too far apart for that, or not finite, is summed in floats by one warp.
//
// Constant: WORDS, the most pixels of a plane's patch in units of 32.
#include "output_tile.cuh"

constexpr int MOST_THREADS = 1024, ROUNDS = 4, MOST_PHASES = 16, PLANES_AT_ONCE = WORDS <= 3 ? 4 : 2;
// Biased exponents between which fixed point's scales are normal floats.
constexpr int LOWEST_EXPONENT = 40, HIGHEST_EXPONENT = 220;
// How far the largest activation's exponent may lie above the mean.
constexpr int WIDEST_SPREAD = 8;

// The weight is described in lists.py.
struct Arguments {
  Operands operands;
  const float* values;
  const u16* codes;
  const int* starts;
  const float* units;
  Layer layer;
  Tiling tiling;
  int filter_shift, planes, block_planes, chunk, list_size, suits_fixed_point, prefetched_entries;
  int patch, patch_top, patch_left;  // the pixels of a plane that a tile reads, and the first inside the image
  int reach_rows, reach_columns;
  int sums_row, sums_size;  // in words
  Divisor by_patch_columns, by_phases, by_phase_columns;
};

struct alignas(8) Nonzero {
  float value;
  int offset;  // of its pixel among the sums, in bytes
};

// Of a chunk's nonzeros.
struct Exponents {
  int count, sum, highest;
};

struct Memory {
  int* sums;             // a chunk's: [rows + 2 reach, columns + reach, filters], and `reach` pixels more
  float* totals;         // [rows, columns, filters + SUMS_PADDING]
  float* units;          // [filters]
  Nonzero* lists;        // [chunk, list_size]
  int *counts, *starts;  // [chunk] and [chunk + 1]
  Exponents* exponents;

  __device__ Memory(const Arguments& a, int* memory, int totals_size) {
    sums = memory, totals = (float*)sums + a.sums_size, units = totals + totals_size;
    lists = (Nonzero*)(units + (1 << a.filter_shift));
    counts = (int*)(lists + a.chunk * a.list_size), starts = counts + a.chunk;
    exponents = (Exponents*)(starts + a.chunk + 1);
  }
};

INLINE float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

// One bit for each phase p with 0 <= start + p < size.
INLINE u32 phases_inside(int start, int size) {
  return (1u << min(max(size - start, 0), MOST_PHASES)) - (1u << min(max(-start, 0), MOST_PHASES));
}

// A lane's pixels of the patch, which are the same in every plane.
struct Patch {
  int x_offsets[WORDS], sums_offsets[WORDS];
  u32 phases[WORDS];  // inside the image: their rows, and above them their columns

  __device__ Patch(const Arguments& a, const Tile& tile) {
    const Layer& layer = a.layer;
    const int top = max(a.patch_top - tile.row, 0), left = max(a.patch_left - tile.column, 0);
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const int index = 32 * w + threadIdx.x % 32;
      const Quotient pixel = a.by_patch_columns.divide(index);
      const int down = top + pixel.whole, across = left + pixel.rest;
      const int row = (tile.row + down) * layer.stride_rows - layer.padding_rows;
      const int column = (tile.column + across) * layer.stride_columns - layer.padding_columns;
      const bool is_read = (index < a.patch) & (down < a.tiling.rows + a.reach_rows) & (across < a.tiling.columns + a.reach_columns);
      x_offsets[w] = Position{tile.sample, row, column}.offset<int>(layer.x);
      sums_offsets[w] = 4 * (down * a.sums_row + (across << a.filter_shift));
      phases[w] = is_read ? phases_inside(row, layer.height) | phases_inside(column, layer.width) << MOST_PHASES : 0;
    }
  }
};

INLINE void add_exponents(Exponents* total, Exponents own) {
#if __CUDA_ARCH__ >= 800
  own.sum = __reduce_add_sync(ALL_LANES, own.sum), own.highest = __reduce_max_sync(ALL_LANES, own.highest);
#else
  for (int distance = 16; distance; distance /= 2) {
    own.sum += __shfl_xor_sync(ALL_LANES, own.sum, distance);
    own.highest = max(own.highest, __shfl_xor_sync(ALL_LANES, own.highest, distance));
  }
#endif
  if (threadIdx.x % 32 == 0) atomicAdd(&total->count, own.count), atomicAdd(&total->sum, own.sum), atomicMax(&total->highest, own.highest);
}

// Lists this warp's planes of the chunk [first, first + planes).
INLINE void list_nonzeros(const Arguments& a, const Tile& tile, const Patch& patch, const Memory& memory, int first, int planes) {
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  Exponents seen = {};
  for (int base = warp_index(); base < planes; base += PLANES_AT_ONCE * warps) {
    // Each lane works out where one plane is.
    const Quotient channel = a.by_phases.divide(first + base + lane * warps), phase = a.by_phase_columns.divide(channel.rest);
    const int own_offset = (tile.group * layer.group_channels + channel.whole) * (int)layer.x.channel +
                           Position{0, phase.whole, phase.rest}.offset<int>(layer.x);
    const u32 own_phase = 1u << phase.whole | 1u << MOST_PHASES << phase.rest;
    Element values[PLANES_AT_ONCE][WORDS] = {};
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (base + i * warps >= planes) break;
      const int offset = __shfl_sync(ALL_LANES, own_offset, i);
      const u32 bits = __shfl_sync(ALL_LANES, own_phase, i);
#pragma unroll
      for (int w = 0; w < WORDS; w++)
        if (!(bits & ~patch.phases[w])) values[i][w] = a.operands.x[offset + patch.x_offsets[w]];
    }
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (base + i * warps >= planes) break;
      Nonzero* list = memory.lists + (base + i * warps) * a.list_size;
      int count = 0;
#pragma unroll
      for (int w = 0; w < WORDS; w++) {
        const float value = to_float(values[i][w]);
        const u32 kept = __ballot_sync(ALL_LANES, value != 0.f), exponent = __float_as_uint(value) << 1 >> 24;
        if (value != 0.f) list[count + __popc(kept & (1u << lane) - 1)] = {value, patch.sums_offsets[w]};
        count += __popc(kept);
        seen.sum += exponent, seen.highest = max(seen.highest, (int)exponent);
      }
      if (lane == 0) memory.counts[base + i * warps] = count;
      seen.count += count;
    }
  }
  add_exponents(memory.exponents, seen);
}

// A lane's weights of up to ROUNDS rounds, as they come from memory.
struct Weights {
  float values[ROUNDS];
  u32 codes[ROUNDS];

  __device__ void load(const Arguments& a, int round, int end) {
    const u32 at = 32 * round + threadIdx.x % 32;
    const float* own_values = opaque(a.values + at);
    const u16* own_codes = opaque(a.codes + at);
#pragma unroll
    for (int i = 0; i < ROUNDS; i++)
      if (round + i < end) values[i] = __ldg(own_values + 32 * i), codes[i] = __ldg(own_codes + 32 * i);
  }

  // The sum that it sends the first pixel of the plane to.
  __device__ char* target(const Arguments& a, int* sums, int i) const {
    return (char*)(sums + (int)(codes[i] + (codes[i] >> 12) * (a.sums_row - 4096)));
  }
};

// The upper half of a product, rounded. Written this way it is one instruction.
INLINE int upper_half(int a, int b) {
  int high;
  asm("{.reg .b32 low; mad.lo.cc.s32 low, %1, %2, 0x80000000; madc.hi.s32 %0, %1, %2, 0;}" : "=r"(high) : "r"(a), "r"(b));
  return high;
}

// Scaled activations fill 31 bits, and the sum of a filter's weights 32, so no sum overflows.
template <int COUNT>
INLINE void scatter(const Arguments& a, const Weights& weights, const Nonzero* list, int count, float scale, int* sums) {
  int values[COUNT];
  char* targets[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = __float2int_rn(weights.values[i]), targets[i] = weights.target(a, sums, i);
  auto add = [&](int value_bits, int offset) {
    const int input = __float2int_rn(__int_as_float(value_bits) * scale);
#pragma unroll
    for (int i = 0; i < COUNT; i++) atomicAdd((int*)(targets[i] + offset), upper_half(input, values[i]));
  };
  int4 next = *(const int4*)list;
#pragma unroll 1
  for (int i = 2; i <= count; i += 2) {
    const int4 two = next;
    next = *(const int4*)(list + i);
    add(two.x, two.y), add(two.z, two.w);
  }
  if (count & 1) add(next.x, next.y);
}

// Takes the chunk's planes in turn with the other warps. `next` holds the first weights of its first.
INLINE void sum_in_fixed_point(const Arguments& a, const Memory& memory, Weights next, int planes, float scale) {
  int plane = warp_index();
  if (plane >= planes) return;
  int round = memory.starts[plane], end = memory.starts[plane + 1];
#pragma unroll 1
  while (plane < planes) {
    const Weights weights = next;
    const Nonzero* list = memory.lists + plane * a.list_size;
    const int rounds = end - round, count = memory.counts[plane];
    round += ROUNDS;
    if (round >= end && (plane += blockDim.x / 32) < planes) round = memory.starts[plane], end = memory.starts[plane + 1];
    next.load(a, round, end);
    if (count == 0) continue;
    if (rounds >= ROUNDS) scatter<ROUNDS>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 3) scatter<3>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 2) scatter<2>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 1) scatter<1>(a, weights, list, count, scale, memory.sums);
  }
}

// For one warp. The products of one activation all go to different sums.
INLINE void sum_in_floats(const Arguments& a, const Memory& memory, int planes) {
#pragma unroll 1
  for (int plane = 0; plane < planes; plane++)
#pragma unroll 1
    for (int round = memory.starts[plane]; round < memory.starts[plane + 1]; round++) {
      Weights weights;
      weights.load(a, round, round + 1);
      const float weight = weights.values[0] * memory.units[weights.codes[0] & (1 << a.filter_shift) - 1];
#pragma unroll 1
      for (int i = 0; i < memory.counts[plane]; i++) {
        const Nonzero input = memory.lists[plane * a.list_size + i];
        float* sum = (float*)(weights.target(a, memory.sums, 0) + input.offset);
        if (weight != 0.f) *sum = fmaf(input.value, weight, *sum);
        __syncwarp();
      }
    }
}

// Calls `visit` with four of the tile's sums, their totals, and their first filter.
template <typename Visit>
INLINE void for_each_quad(const Arguments& a, const Memory& memory, Visit visit) {
  const int filters = 1 << a.filter_shift, filter = 4 * threadIdx.x & filters - 1;
  int* corner = memory.sums + a.reach_rows * a.sums_row + a.reach_columns * filters + filter;
#pragma unroll 1
  for (int pixel = 4 * threadIdx.x >> a.filter_shift; pixel < a.tiling.rows * a.tiling.columns; pixel += 4 * blockDim.x >> a.filter_shift) {
    const Quotient place = a.tiling.by_columns.divide(pixel);
    visit(*(int4*)(corner + place.whole * a.sums_row + place.rest * filters),
          *(float4*)(memory.totals + pixel * (filters + SUMS_PADDING) + filter), filter);
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) int shared[];
  const int filters = 1 << a.filter_shift, pitch = filters + SUMS_PADDING, warp = warp_index();
  const int totals_size = a.tiling.rows * a.tiling.columns * pitch;
  const Memory memory(a, shared, totals_size);
  const Tile tile = tile_of(a.tiling);
  const int strip = tile.group * a.tiling.by_filter_tiles.value + tile.filter_tile;
  const int first = tile.rank * a.block_planes, end = min(a.planes, first + a.block_planes);

  prefetch_weight(a.values, a.prefetched_entries * sizeof(float));
  prefetch_weight(a.codes, a.prefetched_entries * sizeof(u16));
  const float unit = __ldg(a.units + strip * filters + (threadIdx.x & filters - 1));
  for_each_quad(a, memory, [](int4& sums, float4& totals, int) { sums = {}, totals = {}; });
  const Patch patch(a, tile);

  for (int start = first; start < end || start == first; start += a.chunk) {
    const int planes = min(a.chunk, end - start);
    if ((int)threadIdx.x <= planes) memory.starts[threadIdx.x] = __ldg(a.starts + strip * a.planes + start + threadIdx.x);
    if (threadIdx.x == 0) *memory.exponents = {};
    if (threadIdx.x < filters && start == first) memory.units[threadIdx.x] = unit;
    __syncthreads();
    Weights weights = {};
    if (warp < planes) weights.load(a, memory.starts[warp], memory.starts[warp + 1]);
    if (start == first) await_previous_kernel();
    list_nonzeros(a, tile, patch, memory, start, planes);
    __syncthreads();

    const Exponents seen = *memory.exponents;
    const bool is_fixed = a.suits_fixed_point && LOWEST_EXPONENT <= seen.highest && seen.highest <= HIGHEST_EXPONENT &&
                          (seen.highest - WIDEST_SPREAD) * seen.count <= seen.sum;
    if (is_fixed) sum_in_fixed_point(a, memory, weights, planes, power_of_two(127 + 157 - seen.highest));
    else if (warp == 0 && seen.count) sum_in_floats(a, memory, planes);
    __syncthreads();

    const float scale = power_of_two(127 + 32 - 157 + seen.highest);
    for_each_quad(a, memory, [&](int4& sums, float4& totals, int filter) {
      const float4 units = *(const float4*)(memory.units + filter);
      const int4 own = sums;
      float4 total = totals;
      auto value = [&](int sum, float unit) { return is_fixed ? sum * unit * scale : __int_as_float(sum); };
      add_to(total, {value(own.x, units.x), value(own.y, units.y), value(own.z, units.z), value(own.w, units.w)});
      totals = total, sums = {};
    });
  }
  write_tile(a.operands, a.layer, a.tiling, tile, {memory.totals, 1, totals_size, filters, pitch});
}
