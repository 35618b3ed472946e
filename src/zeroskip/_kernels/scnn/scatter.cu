// Sparse weights times sparse activations (sm_75 and newer).
//
// Inside one channel every nonzero activation meets every nonzero weight. A stride splits a channel into
// phases, each of which is a convolution at stride 1; a *plane* is one phase of one channel. A block lists
// the nonzeros of a chunk of planes around its tile. A warp then takes a plane, puts its weights across the
// lanes, and for each activation scatters the products into sums in shared memory. Those have a margin
// that nothing reads, so a product that falls outside the tile needs no test. Where each sum has two copies,
// on different banks, lists.py sends each weight to the one that evens out the banks.
//
// Shared memory adds integers atomically, but not floats. So a chunk is summed in 32-bit fixed point,
// scaled by its largest activation and by a bound for each filter, and the order of the sums does not
// matter. A chunk whose values are too far apart for that, or not finite, is summed in floats by one warp.
//
// Constants: WORDS, the most pixels of a plane's patch in units of 32, and HAS_PHASES.
#include "fixed_point.cuh"
#include "output_tile.cuh"
#if __CUDA_ARCH__ >= 900
#include "inbox.cuh"
#endif

constexpr int MOST_THREADS = 1024, ROUNDS = 4, MOST_PHASES = 16, PLANES_AT_ONCE = WORDS <= 2 ? 6 : WORDS == 3 ? 4 : 2;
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
  int filter_shift, slot_shift, planes, block_planes, chunk, list_size, suits_fixed_point, prefetched_entries;
  int patch, patch_top, patch_left;  // the pixels of a plane that a tile reads, and the first inside the image
  int reach_rows, reach_columns;
  int sums_row, sums_size, inbox_size, totals_size;  // in words
  Divisor by_patch_columns, by_phases, by_phase_columns, by_octets;
};

// Of a chunk's nonzeros.
struct Exponents {
  int count, sum, highest;
};

struct Memory {
  int* sums;             // a chunk's: [rows + 2 reach, columns + reach, slots], and `reach` pixels more
  float* inbox;          // only in a cluster
  float* totals;         // [filters / 8, pixels of the tile made odd, 8], unless they go straight to the inboxes
  Nonzero* lists;        // [chunk, list_size]
  int* counts;           // [chunk]
  Exponents* exponents;

  __device__ Memory(const Arguments& a, int* memory) {
    sums = memory, inbox = (float*)sums + a.sums_size, totals = inbox + a.inbox_size, lists = (Nonzero*)(totals + a.totals_size);
    counts = (int*)(lists + a.chunk * a.list_size), exponents = (Exponents*)(counts + a.chunk);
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
      sums_offsets[w] = 4 * (down * a.sums_row + (across << a.slot_shift));
      if (HAS_PHASES) phases[w] = is_read ? phases_inside(row, layer.height) | phases_inside(column, layer.width) << MOST_PHASES : 0;
      else phases[w] = is_read & is_below(row, layer.height) & is_below(column, layer.width);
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

// Lists this warp's planes of the chunk [first, first + planes). It calls `meanwhile` once, while x is on its way.
template <typename Work>
INLINE void list_nonzeros(const Arguments& a, const Tile& tile, const Memory& memory, int first, int planes, Work meanwhile) {
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const Patch patch(a, tile);
  const Element* x = opaque(a.operands.x + tile.group * layer.group_channels * (int)layer.x.channel);
  await_previous_kernel_after(patch.phases[WORDS - 1] | patch.x_offsets[WORDS - 1] | 1);
  Exponents seen = {};
#pragma unroll 1
  for (int base = warp_index(); base < max(planes, warps); base += PLANES_AT_ONCE * warps) {
    // Each lane works out where one plane is.
    const Quotient channel = a.by_phases.divide(first + base + lane * warps), phase = a.by_phase_columns.divide(channel.rest);
    const int own_offset = channel.whole * (int)layer.x.channel + Position{0, phase.whole, phase.rest}.offset<int>(layer.x);
    const u32 own_phase = 1u << phase.whole | 1u << MOST_PHASES << phase.rest;
    Element values[PLANES_AT_ONCE][WORDS] = {};
    int own_count = 0;
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (i == PLANES_AT_ONCE / 2 && base + i * warps >= planes) break;
      const int offset = HAS_PHASES ? __shfl_sync(ALL_LANES, own_offset, i) : (first + base + i * warps) * (int)layer.x.channel;
      const u32 bits = HAS_PHASES ? __shfl_sync(ALL_LANES, own_phase, i) : 1;
#pragma unroll
      for (int w = 0; w < WORDS; w++)
        if (!(bits & ~patch.phases[w]) & (base + i * warps < planes)) values[i][w] = __ldca(x + (offset + patch.x_offsets[w]));
    }
    if (base < warps) meanwhile();
#pragma unroll
    for (int i = 0; i < PLANES_AT_ONCE; i++) {
      if (i == PLANES_AT_ONCE / 2 && base + i * warps >= planes) break;
      Nonzero* list = memory.lists + (base + i * warps) * a.list_size;
      int count = 0;
#pragma unroll
      for (int w = 0; w < WORDS; w++) {
        const float value = to_float(values[i][w]);
        const u32 kept = __ballot_sync(ALL_LANES, value != 0.f), exponent = __float_as_uint(value) << 1 >> 24;
        if (value != 0.f) list[count + __popc(kept & (1u << lane) - 1)] = Nonzero::of(value, patch.sums_offsets[w]);
        count += __popc(kept);
        seen.sum += exponent, seen.highest = max(seen.highest, (int)exponent);
      }
      if (lane == i) own_count = count;
      seen.count += count;
    }
    if (lane < PLANES_AT_ONCE && base + lane * warps < planes) memory.counts[base + lane * warps] = own_count;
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

template <int COUNT>
INLINE void scatter(const Arguments& a, const Weights& weights, const Nonzero* list, int count, float scale, int* sums) {
  Factor factors[COUNT];
  char* targets[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) factors[i] = Factor::of(weights.values[i], scale), targets[i] = weights.target(a, sums, i);
  auto add = [&](Nonzero input) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) atomicAdd((int*)(targets[i] + input.offset()), factors[i].times(input));
  };
  uint4 next = *(const uint4*)list;
#pragma unroll 2
  for (int i = 2; i <= count; i += 2) {
    const uint4 two = next;
    next = *(const uint4*)(list + i);
    add({two.x, two.y}), add({two.z, two.w});
  }
  if (count & 1) add({next.x, next.y});
}

// Lane i holds the rounds of the warp's i-th plane.
struct Rounds {
  int first, end;
};

INLINE Rounds rounds_of(const int* starts, int planes) {
  const int plane = threadIdx.x / 32 + threadIdx.x % 32 * (blockDim.x / 32);
  return plane < planes ? Rounds{__ldg(starts + plane), __ldg(starts + plane + 1)} : Rounds{};
}

// Takes the chunk's planes in turn with the other warps. `next` holds the first weights of its first.
INLINE void sum_in_fixed_point(const Arguments& a, const Memory& memory, Rounds own, Weights next, int planes, float scale) {
  const int warps = blockDim.x / 32;
  int plane = warp_index(), index = 0;
  int round = __shfl_sync(ALL_LANES, own.first, 0), end = __shfl_sync(ALL_LANES, own.end, 0);
#pragma unroll 1
  while (plane < planes) {
    const Weights weights = next;
    const Nonzero* list = memory.lists + plane * a.list_size;
    const int rounds = end - round, count = memory.counts[plane];
    round += ROUNDS;
    if (round >= end) plane += warps, index++, round = __shfl_sync(ALL_LANES, own.first, index), end = __shfl_sync(ALL_LANES, own.end, index);
    next.load(a, round, end);
    if (count == 0) continue;
    if (rounds >= ROUNDS) scatter<ROUNDS>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 3) scatter<3>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 2) scatter<2>(a, weights, list, count, scale, memory.sums);
    else if (rounds == 1) scatter<1>(a, weights, list, count, scale, memory.sums);
  }
}

// A filter's second sum lies in another quad, and one place further round in it. `second_slot` in lists.py.
INLINE int other_quad(int filter) { return filter & ~3 ^ filter >> 3 & 28; }

// For one warp. The products of one activation all go to different sums.
INLINE void sum_in_floats(const Arguments& a, const Memory& memory, const int* starts, const float* units, int planes) {
#pragma unroll 1
  for (int plane = 0; plane < planes; plane++)
#pragma unroll 1
    for (int round = starts[plane]; round < starts[plane + 1]; round++) {
      Weights weights;
      weights.load(a, round, round + 1);
      const int slot = weights.codes[0] & (1 << a.slot_shift) - 1, second = slot - (1 << a.filter_shift);
      const float weight = weights.values[0] * units[second < 0 ? slot : other_quad(second) + (second + 3) % 4];
#pragma unroll 1
      for (int i = 0; i < memory.counts[plane]; i++) {
        const Nonzero input = memory.lists[plane * a.list_size + i];
        float* sum = (float*)(weights.target(a, memory.sums, 0) + input.offset());
        if (weight != 0.f) *sum = fmaf(input.value(), weight, *sum);
        __syncwarp();
      }
    }
}

// The first of a thread's four filters. A warp takes 32 filters of four pixels at once.
INLINE int own_quad(const Arguments& a) { return (threadIdx.x & ~31 | threadIdx.x % 8 * 4) & (1 << a.filter_shift) - 1; }

// Calls `visit` with each of the thread's pixels of the tile, and that pixel's sums.
template <typename Visit>
INLINE void for_each_pixel(const Arguments& a, const Memory& memory, Visit visit) {
  int* corner = memory.sums + a.reach_rows * a.sums_row + (a.reach_columns << a.slot_shift);
#pragma unroll 1
  for (int pixel = 4 * (threadIdx.x >> a.filter_shift) + threadIdx.x / 8 % 4; pixel < a.tiling.rows * a.tiling.columns;
       pixel += 4 * blockDim.x >> a.filter_shift) {
    const Quotient place = a.tiling.by_columns.divide(pixel);
    visit(pixel, corner + place.whole * a.sums_row + (place.rest << a.slot_shift));
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) int shared[];
  const int filters = 1 << a.filter_shift, warp = warp_index(), filter = own_quad(a);
  const int octet_pitch = 8 * (a.tiling.rows * a.tiling.columns | 1);
  const bool has_copies = a.slot_shift > a.filter_shift;
  const Memory memory(a, shared);
  const Tile tile = tile_of(a.tiling);
  const int strip = tile.group * a.tiling.by_filter_tiles.value + tile.filter_tile;
  const int first = tile.rank * a.block_planes, end = min(a.planes, first + a.block_planes);

  prefetch_weight(a.values, a.prefetched_entries * sizeof(float));
  prefetch_weight(a.codes, a.prefetched_entries * sizeof(u16));
#if __CUDA_ARCH__ >= 900
  const Inbox inbox = {memory.inbox, a.by_octets.value, octet_pitch};
#endif

  for (int start = first; start < end || start == first; start += a.chunk) {
    const int planes = min(a.chunk, end - start);
    const int* starts = a.starts + strip * a.planes + start;
    Weights weights = {};
    float4 units;
    const Rounds rounds = rounds_of(starts, planes);
    list_nonzeros(a, tile, memory, start, planes, [&] {
      if (threadIdx.x == 0) *memory.exponents = {};
#if __CUDA_ARCH__ >= 900
      if (a.inbox_size && start == first) inbox.open(a.tiling, tile, filters);
#endif
      __syncthreads();
      for_each_pixel(a, memory, [&](int, int* sums) {
        *(int4*)(sums + filter) = {};
        if (has_copies) *(int4*)(sums + filters + filter) = {};
      });
      units = __ldg((const float4*)(a.units + strip * filters + filter));
      weights.load(a, __shfl_sync(ALL_LANES, rounds.first, 0), __shfl_sync(ALL_LANES, rounds.end, 0));
    });
    __syncthreads();

    const Exponents seen = *memory.exponents;
    const bool is_fixed = a.suits_fixed_point && LOWEST_EXPONENT <= seen.highest && seen.highest <= HIGHEST_EXPONENT &&
                          (seen.highest - WIDEST_SPREAD) * seen.count <= seen.sum;
    if (is_fixed) sum_in_fixed_point(a, memory, rounds, weights, planes, power_of_two(127 + 157 - seen.highest));
    else if (warp == 0 && seen.count) sum_in_floats(a, memory, starts, a.units + strip * filters, planes);
    __syncthreads();

    const float scale = power_of_two(127 + 32 - 157 + seen.highest);
#if __CUDA_ARCH__ >= 900
    const bool sends = a.tiling.by_cluster.value > 1 && start + a.chunk >= end;
    const Quotient octet = a.by_octets.divide(filter / 8);
    if (sends) inbox.await_others();
#endif
    for_each_pixel(a, memory, [&](int pixel, const int* sums) {
      float4& totals = *(float4*)(memory.totals + filter / 8 * octet_pitch + 8 * pixel + filter % 8);
      const int4 one = *(const int4*)(sums + filter), two = has_copies ? *(const int4*)(sums + filters + other_quad(filter)) : int4{};
      float4 total = start == first ? float4{} : totals;
      auto value = [&](int one, int two, float unit) {
        return is_fixed ? (one + two) * unit * scale : __int_as_float(one) + __int_as_float(two);
      };
      add_to(total, {value(one.x, two.y, units.x), value(one.y, two.z, units.y), value(one.z, two.w, units.z), value(one.w, two.x, units.w)});
#if __CUDA_ARCH__ >= 900
      if (sends) return inbox.send(tile, octet, 8 * pixel + filter % 8, total);
#endif
      totals = total;
    });
  }
#if __CUDA_ARCH__ >= 900
  if (a.tiling.by_cluster.value > 1) return inbox.write(a.operands, a.layer, a.tiling, tile, filters);
#endif
  write_tile(a.operands, a.layer, a.tiling, tile, {memory.totals, 1, a.totals_size, filters, 8, octet_pitch});
}
