// Rounds x to eight bits, and finds a scale for each sample, which is a token or an image.
//
// A thread holds a patch of ROWS runs of 8 elements. Runs lie along RUN_AXIS, where x is fastest, and rows
// along ROW_AXIS. With TRANSPOSES that is where y is fastest. A block's patches make a tile, and `parts`
// neighbouring blocks share the tiles of the same samples. If those blocks are one cluster, `kernel` does it
// all. Otherwise they meet in memory: `clear`, `measure`, and for a dynamic range `divide`.
//
// Constants: RUN_AXIS, ROW_AXIS, ROWS, TRANSPOSES, IS_STATIC.
#include "sample_scales.cuh"

constexpr int RUN = 8, MOST_THREADS = 512, MOST_SAMPLES = 256;
constexpr int SAMPLE = 0, CHANNEL = 1;
constexpr int RESIDENT_BLOCKS = ROWS * sizeof(Element) <= 8 ? 2 : 1;
static_assert(!TRANSPOSES || ROWS == RUN);

struct Arguments {
  const Element* x;
  const float* input_scales;
  YElement* y;
  float* sample_scales;
  i64 x_strides[4], y_strides[4];
  int sizes[4], tile[4];
  int tiles, run_lanes, x_is_in_runs, y_is_in_runs;  // `tiles` of one sample. `run_lanes` is a power of two.
  Divisor by_parts, by_run_warps, by_columns, by_rows;  // The last two count tiles along axes 3 and 2.
};

// How many indices along an axis a patch spans, and which of them an element has.
template <int AXIS>
struct Along {
  static constexpr int COUNT = AXIS == RUN_AXIS ? RUN : AXIS == ROW_AXIS ? ROWS : 1;
  INLINE int of(int row, int i) { return AXIS == RUN_AXIS ? i : AXIS == ROW_AXIS ? row : 0; }
};
constexpr int SAMPLES = Along<SAMPLE>::COUNT, CHANNELS = Along<CHANNEL>::COUNT;

struct Patch {
  const Arguments& a;
  int part, first_sample, in_tile[4] = {}, row_step, corner[4], length;
  union {
    uint4 vectors[sizeof(Element) / 2];
    Element elements[RUN];
  } runs[ROWS];
  float reciprocals[CHANNELS];

  __device__ __forceinline__ Patch(const Arguments& a) : a(a) {
    const Quotient block = a.by_parts.divide(blockIdx.x), warp = a.by_run_warps.divide(threadIdx.x / 32);
    const int lane = threadIdx.x % 32, shift = __ffs(a.run_lanes) - 1;
    part = block.rest, first_sample = block.whole * a.tile[SAMPLE];
    in_tile[RUN_AXIS] = (warp.rest * a.run_lanes + (lane & a.run_lanes - 1)) * RUN;
    in_tile[ROW_AXIS] = (warp.whole * 32 + lane >> shift) * (TRANSPOSES ? ROWS : 1);
    row_step = TRANSPOSES ? 1 : a.tile[ROW_AXIS] / ROWS;  // Neighbouring lanes write neighbouring bytes.
  }

  __device__ __forceinline__ int step(int axis) const { return axis == ROW_AXIS ? row_step : 1; }
  __device__ __forceinline__ int sample(int i) const { return in_tile[SAMPLE] + i * step(SAMPLE); }
  __device__ __forceinline__ bool has_row(int row) const { return corner[ROW_AXIS] + row * row_step < a.sizes[ROW_AXIS]; }
  __device__ __forceinline__ i64 offset(const i64 (&strides)[4]) const {
    return corner[0] * strides[0] + corner[1] * strides[1] + corner[2] * strides[2] + corner[3] * strides[3];
  }
  __device__ __forceinline__ float scaled(int row, int i) const {
    return to_float(runs[row].elements[i]) * reciprocals[Along<CHANNEL>::of(row, i)];
  }

  __device__ __forceinline__ void move_to(int tile) {
    const Quotient column = a.by_columns.divide(tile), row = a.by_rows.divide(column.whole);
    corner[0] = first_sample + in_tile[0], corner[1] = row.whole * a.tile[1] + in_tile[1];
    corner[2] = row.rest * a.tile[2] + in_tile[2], corner[3] = column.rest * a.tile[3] + in_tile[3];
    length = a.sizes[RUN_AXIS] - corner[RUN_AXIS];
  }

  // What lies outside x is zero.
  __device__ __forceinline__ void load() {
    const Element* x = a.x + offset(a.x_strides);
    const i64 pitch = row_step * a.x_strides[ROW_AXIS];
    if (a.x_is_in_runs && length >= RUN) {
#pragma unroll
      for (int row = 0; row < ROWS; row++)
#pragma unroll
        for (int i = 0; i < sizeof(Element) / 2; i++) runs[row].vectors[i] = has_row(row) ? ((const uint4*)(x + row * pitch))[i] : uint4{};
    } else {
#pragma unroll
      for (int row = 0; row < ROWS; row++, x += pitch) {
        const Element* from = x;
        const int count = has_row(row) ? length : 0;
#pragma unroll
        for (int i = 0; i < RUN; i++, from += a.x_strides[RUN_AXIS]) runs[row].elements[i] = i < count ? *from : 0;
      }
    }
    const float* scales = a.input_scales + corner[CHANNEL];
    const int channels = a.sizes[CHANNEL] - corner[CHANNEL];
    if (CHANNELS == RUN && step(CHANNEL) == 1 && channels >= RUN && (u64)scales % 16 == 0) {
#pragma unroll
      for (int i = 0; i + 3 < CHANNELS; i += 4) {
        const float4 four = *(const float4*)(scales + i);
        reciprocals[i] = four.x, reciprocals[i + 1] = four.y, reciprocals[i + 2] = four.z, reciprocals[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < CHANNELS; i++) reciprocals[i] = i * step(CHANNEL) < channels ? scales[i * step(CHANNEL)] : 1.f;
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; i++) reciprocals[i] = reciprocal_of_scale(reciprocals[i]);
  }

  // `factor(i)` is the reciprocal of the scale of the patch's sample i.
  template <typename Factor>
  __device__ __forceinline__ void store(Factor factor) const {
    constexpr int Y_AXIS = TRANSPOSES ? ROW_AXIS : RUN_AXIS;
    YElement* y = a.y + offset(a.y_strides);
    const i64 pitch = TRANSPOSES ? a.y_strides[RUN_AXIS] : row_step * a.y_strides[ROW_AXIS];
    const int count = a.sizes[Y_AXIS] - corner[Y_AXIS];
    float factors[SAMPLES];
#pragma unroll
    for (int i = 0; i < SAMPLES; i++) factors[i] = factor(i);
#pragma unroll
    for (int line = 0; line < ROWS; line++, y += pitch) {
      if (TRANSPOSES ? line >= length : !has_row(line)) break;
      auto at = [&](int place) {
        const int row = TRANSPOSES ? place : line, i = TRANSPOSES ? line : place;
        return scaled(row, i) * factors[Along<SAMPLE>::of(row, i)];
      };
      const uint2 bytes = {to_bytes<Y_TYPE>(at(0), at(1), at(2), at(3)), to_bytes<Y_TYPE>(at(4), at(5), at(6), at(7))};
      if (a.y_is_in_runs && count >= RUN) {
        *(uint2*)y = bytes;
      } else {
#pragma unroll 1
        for (int i = 0; i < min(count, RUN); i++) y[i * a.y_strides[Y_AXIS]] = __byte_perm(bytes.x, bytes.y, i);
      }
    }
  }
};

// Finds the largest magnitude of each sample in this block's tiles. With a static range it also rounds them.
INLINE void scan(const Arguments& a, Patch& patch, u32 (&largest)[MOST_SAMPLES]) {
  for (int i = threadIdx.x; i < a.tile[SAMPLE]; i += blockDim.x) largest[i] = 0;
  patch.move_to(patch.part);
  // Only for the first token. Every thread of an image would ask for the same few lines.
  if (patch.corner[SAMPLE] == 0 && patch.corner[CHANNEL] < a.sizes[CHANNEL] && a.sizes[2] * a.sizes[3] == 1)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.input_scales + patch.corner[CHANNEL]));
  __syncthreads();
  await_previous_kernel();
  u32 own[SAMPLES] = {};
  for (int tile = patch.part;;) {
    patch.load();
#pragma unroll
    for (int i = 0; i < ROWS * RUN; i++) {
      u32& most = own[Along<SAMPLE>::of(i / RUN, i % RUN)];
      most = larger_magnitude(most, patch.scaled(i / RUN, i % RUN));
    }
    if (IS_STATIC) patch.store([](int) { return 1.f; });
    if ((tile += a.by_parts.value) >= a.tiles) break;
    patch.move_to(tile);
  }
  // The bits of a lane's number that do not change its samples.
  const int alike = RUN_AXIS == SAMPLE ? 32 - a.run_lanes : ROW_AXIS == SAMPLE ? a.run_lanes - 1 : 31;
  if (!IS_STATIC) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (alike & distance)
#pragma unroll
        for (int i = 0; i < SAMPLES; i++) own[i] = max(own[i], __shfl_xor_sync(ALL_LANES, own[i], distance));
  }
#pragma unroll
  for (int i = 0; i < SAMPLES; i++)
    if (IS_STATIC ? own[i] > INFINITY_BITS : (threadIdx.x & alike) == 0) atomicMax(&largest[patch.sample(i)], own[i]);
}

INLINE void synchronize(int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
}

INLINE u32 largest_in_cluster(const u32& own, int blocks) {
  u32 most = own;
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (int block = 0; block < 8; block++) {
    u32 other = 0;
    if (blocks > 1 && block < blocks)
      asm volatile("{.reg .u32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.u32 %0, [at];}"
                   : "=r"(other)
                   : "r"(shared_address(&own)), "r"(block)
                   : "memory");
    most = max(most, other);
  }
#endif
  return most;
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, RESIDENT_BLOCKS) kernel(const __grid_constant__ Arguments a) {
  __shared__ u32 largest[MOST_SAMPLES];
  __shared__ float factors[MOST_SAMPLES];
  const int parts = a.by_parts.value;
  Patch patch(a);
  scan(a, patch, largest);
  synchronize(parts);
  for (int i = threadIdx.x; i < a.tile[SAMPLE]; i += blockDim.x) {
    const float scale = scale_for(largest_in_cluster(largest[i], parts));
    if (patch.part == 0 && patch.first_sample + i < a.sizes[SAMPLE]) a.sample_scales[patch.first_sample + i] = scale;
    if (!IS_STATIC) factors[i] = reciprocal_of_scale(scale);
  }
  synchronize(parts);  // No block may leave while another reads its memory.
  if (IS_STATIC) return;
  // Backwards, since the last tile is still in registers.
  for (int tile = patch.part + a.by_parts.divide(a.tiles - 1 - patch.part).whole * parts;;) {
    patch.store([&](int i) { return factors[patch.sample(i)]; });
    if ((tile -= parts) < 0) break;
    patch.move_to(tile);
    patch.load();
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) clear(const __grid_constant__ Arguments a) {
  await_previous_kernel();
  for (int i = threadIdx.x; i < a.sizes[SAMPLE]; i += blockDim.x) a.sample_scales[i] = scale_for(0);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, RESIDENT_BLOCKS) measure(const __grid_constant__ Arguments a) {
  __shared__ u32 largest[MOST_SAMPLES];
  Patch patch(a);
  scan(a, patch, largest);
  __syncthreads();
  for (int i = threadIdx.x; i < min(a.tile[SAMPLE], a.sizes[SAMPLE] - patch.first_sample); i += blockDim.x) {
    u32* known = (u32*)a.sample_scales + patch.first_sample + i;
    const u32 scale = __float_as_uint(scale_for(largest[i]));
    if (largest[i] && scale > *(volatile u32*)known) atomicMax(known, scale);  // Atomics on one line take turns.
  }
}

#if !IS_STATIC
// A block has one tile.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, RESIDENT_BLOCKS) divide(const __grid_constant__ Arguments a) {
  Patch patch(a);
  patch.move_to(patch.part);
  await_previous_kernel();
  patch.load();
  patch.store([&](int i) { return reciprocal_of_scale(a.sample_scales[min(patch.first_sample + patch.sample(i), a.sizes[SAMPLE] - 1)]); });
}
#endif
