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
// All geometry comes in tables from tiles.py, and lists.py describes the lists.
//
// Constants: VECTOR, LANES, LOADS, PASSES.
#include "unstructured.cuh"

struct Place {
  int sample, row, column;  // from the corner of the tile
  int index;                // in a plane, or in a row of sums
};

struct Arguments {
  Operands operands;
  const uint4* lists;
  const int* list_starts;  // [filter blocks, stages], and the end
  const int* rows;         // [filter blocks, filters]: each one's output channel, or -1
  const int4* cells;       // Place
  const int4* outputs;     // Place
  const int* slots;        // [LOADS, LANES]: each load's cell when the offset is zero
  Layer layer;
  int tile_samples, tile_height, tile_width;
  int channels, stage_channels, stages, plane, stage_bytes, splits;
  int copy_teams, output_teams;  // sets of threads that take turns at channels, and at filters
  Divisor by_filter_blocks, by_group_blocks, by_sample_tiles, by_column_tiles, by_cells, by_outputs;
};

constexpr int WIDE = VECTOR ? RUN : 1, CELL_BYTES = VECTOR ? 16 : 4;
constexpr int LISTS = 32 / LANES, NONZEROS = RUN / 2;  // in a warp, and in 16 bytes
constexpr int SUM_PITCH = LOADS * LANES * WIDE | (LANES == 1 ? (VECTOR ? 4 : 1) : 0);
constexpr int HELD = PASSES * LOADS * WIDE;

INLINE Place load_place(const int4* table, int i) {
  const int4 place = __ldg(table + i);
  return {place.x, place.y, place.z, place.w};
}

INLINE void copy_planes(const Arguments& a, char* stage, Position corner, int first_channel, int channels) {
  const Layer& layer = a.layer;
  for (int item = threadIdx.x; item < a.by_cells.value * a.copy_teams; item += blockDim.x) {
    const Quotient team = a.by_cells.divide(item);
    const Place cell = load_place(a.cells, team.rest);
    const Position at = {corner.sample + cell.sample, corner.row * layer.stride_rows - layer.padding_rows + cell.row,
                         corner.column * layer.stride_columns - layer.padding_columns + cell.column};
    const bool inside = at.sample < layer.batch && (u32)at.row < layer.height && (u32)at.column < layer.width;
    const int count = inside ? min(WIDE, layer.batch - at.sample) : 0, jump = a.copy_teams * a.plane * CELL_BYTES;
    const i64 stride = inside ? a.copy_teams * layer.x.channel : 0;
    const Element* source = a.operands.x + (inside ? at.offset(layer.x) + (first_channel + team.whole) * layer.x.channel : 0);
    char* destination = stage + (team.whole * a.plane + cell.index) * CELL_BYTES;
#if VECTOR || (DTYPE == 2 && __CUDA_ARCH__ >= 800)
#pragma unroll 2
    for (int channel = team.whole; channel < channels; channel += a.copy_teams, source += stride, destination += jump) {
      if (VECTOR)
        start_copy(destination, source, count);
      else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)), "l"(source),
                     "r"(4 * count)
                     : "memory");
    }
#else
    constexpr int AT_ONCE = 16;
    for (int channel = team.whole; channel < channels; channel += AT_ONCE * a.copy_teams) {
      u32 inputs[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++, source += stride)
        inputs[i] = bits_or_zero(source, i * a.copy_teams >= count * (channels - channel));
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++, destination += jump)
        if (channel + i * a.copy_teams < channels) *(float*)destination = from_bits(inputs[i]);
    }
#endif
  }
}

// Pointers would be stepped in 64 bits.
INLINE uint4 load_run(u32 address) {
  uint4 run;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(run.x), "=r"(run.y), "=r"(run.z), "=r"(run.w) : "r"(address));
  return run;
}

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

INLINE void store_outputs(const Arguments& a, const float* sums, const float4* filters, int count, Position corner) {
  const Layer& layer = a.layer;
  constexpr int AT_ONCE = 4;
  for (int item = threadIdx.x; item < a.by_outputs.value * a.output_teams; item += blockDim.x) {
    const Quotient team = a.by_outputs.divide(item);
    const Place output = load_place(a.outputs, team.rest);
    const Position at = {corner.sample + output.sample, corner.row + output.row, corner.column + output.column};
    if (at.sample >= layer.batch || at.row >= layer.out_height || at.column >= layer.out_width) continue;
    const Element* residual = a.operands.residual + at.offset(layer.residual);
    Element* y = a.operands.y + at.offset(layer.y);
    for (int first = team.whole; first < count; first += AT_ONCE * a.output_teams) {
      float values[AT_ONCE];
      int rows[AT_ONCE];
      u32 residuals[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int wanted = first + i * a.output_teams, filter = min(wanted, count - 1);
        const float4 about = filters[filter];
        rows[i] = wanted < count ? __float_as_int(about.z) : -1;
        residuals[i] = bits_or_zero(residual + rows[i] * layer.residual.channel, !a.operands.residual || rows[i] < 0);
        const float* parts = sums + filter * a.splits * SUM_PITCH + output.index;
        float sum = parts[0];
#pragma unroll 1
        for (int split = 1; split < a.splits; split++) sum += parts[split * SUM_PITCH];
        values[i] = fmaf(sum, about.x, about.y);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        if (rows[i] >= 0)
          y[rows[i] * layer.y.channel] = to_element(activate(values[i] + from_bits(residuals[i]), layer.activation));
    }
  }
}

extern "C" __global__ void __launch_bounds__(512, HELD <= 16 ? 2 : 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) float4 filters[];  // Scale, bias and row. Then the stages, or the sums.
  const int lane = threadIdx.x % 32, warp = warp_index(), warps = blockDim.x / 32;
  const int filter_count = warps * PASSES * LISTS / a.splits;
  char* const buffers = (char*)(filters + filter_count);
  const Quotient block = a.by_filter_blocks.divide(blockIdx.x), samples = a.by_sample_tiles.divide(block.whole);
  const Quotient pixels = a.by_column_tiles.divide(samples.whole);
  const Position corner = {samples.rest * a.tile_samples, pixels.whole * a.tile_height, pixels.rest * a.tile_width};
  const int first_channel = a.by_group_blocks.divide(block.rest).whole * a.channels;
  const int plane_bytes = (a.stage_channels * a.plane * CELL_BYTES + 15) / 16 * 16;

  const int* const list_starts = a.list_starts + block.rest * a.stages;
  int list_start = __ldg(list_starts), list_end = __ldg(list_starts + 1);
  auto copy_lists = [&](int stage) {
    uint4* destination = (uint4*)(buffers + stage % 2 * a.stage_bytes + plane_bytes);
    for (int i = threadIdx.x; i < list_end - list_start; i += blockDim.x)
      start_copy(destination + i, a.lists + list_start + i);
    list_start = list_end, list_end = __ldg(list_starts + min(stage + 2, a.stages));
  };
  u32 slots[LOADS];  // as addresses in the stage at hand
#pragma unroll
  for (int i = 0; i < LOADS; i++) slots[i] = shared_address(buffers) + __ldg(a.slots + i * LANES + lane % LANES) * CELL_BYTES;
  const int own_row = threadIdx.x < filter_count ? __ldg(a.rows + block.rest * filter_count + threadIdx.x) : -1;
  copy_lists(0);
  await_previous_kernel();
  const LoadedAffine affine = load_affine(a.operands, a.layer.bias_is_float, max(own_row, 0));

  float sums[PASSES][LOADS][WIDE] = {};
  for (int stage = -1; stage < a.stages; stage++) {
    if (stage >= 0) {
      await_copy_groups<0>();
      __syncthreads();
    }
    if (stage + 1 < a.stages) {
      const int done = (stage + 1) * a.stage_channels;
      if (stage >= 0) copy_lists(stage + 1);
      copy_planes(a, buffers + (stage + 1) % 2 * a.stage_bytes, corner, first_channel + done,
                  min(a.stage_channels, a.channels - done));
      close_copy_group();
    }
    if (stage < 0) continue;
    const int* const header = (const int*)(buffers + stage % 2 * a.stage_bytes + plane_bytes);
    const u32 lists = shared_address(header);
    u32 next = lists + (header[warp * PASSES] + lane / LANES) * 16;
    uint4 ahead = load_run(next);  // After the last list comes a spare step.
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const u32 end = lists + header[warp * PASSES + pass + 1] * 16;
#pragma unroll 1
      while (next < end) {
        const u32 words[] = {ahead.x, ahead.y, ahead.z, ahead.w};
        next += LISTS * 16, ahead = load_run(next);
#pragma unroll
        for (int i = 0; i < NONZEROS; i++) {
#if DTYPE == 2
          apply(sums[pass], slots, words[2 * i], __uint_as_float(words[2 * i + 1]));
#else
          apply(sums[pass], slots, (words[i] >> 16) * CELL_BYTES, low_of(words[i]));
#endif
        }
      }
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) slots[i] += stage % 2 ? -a.stage_bytes : a.stage_bytes;
  }

  __syncthreads();
  if (threadIdx.x < filter_count)
    filters[threadIdx.x] = {affine.scale, affine.widened(a.layer.bias_is_float).bias, __int_as_float(own_row), 0.f};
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
  store_outputs(a, (const float*)buffers, filters, filter_count, corner);
}
