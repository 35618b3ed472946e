// Skips every zero activation of a pointwise layer, from weights that stay in shared memory (sm_75 and newer).
//
// listed.cu reads its weights from L2, so pixels must share a list, and their zeros count only where they agree.
// Here a block first copies the weights of a few filters, on Hopper while the kernel before it still runs. Each
// pixel can then afford a list of its own. Eight lanes cover the filters, so a warp takes four entries at once.
//
// The block's pixels lie in one row. Each is cut into `splits` ranges of channels, which the warps take in turn.
//
// Constants: RUNS (of 16 bytes, that a lane reads for each entry).
#include "copies.cuh"
#include "weight.cuh"

constexpr int PIECES = 8 * RUNS, FILTERS = PIECES * RUN, ROW_BYTES = 16 * PIECES, SUMS_PITCH = FILTERS + SUMS_PADDING;
constexpr int CHUNK = 256, STEP = 8, LOADS = 8;

struct Arguments {
  Operands operands;
  const Element* weight;
  Layer layer;
  Tiling tiling;
  int pitch, splits, block_channels, split_channels, input_pitch, list_size;
};

struct Entry {
  u32 row;  // its address
  float value;
};

INLINE void copy_weights(const Arguments& a, const Tile& tile, char* rows, int first_channel, int channels) {
  // Lanes past the last filter repeat others' work, and nothing reads their sums.
  const int filter = min(tile.filter_tile * FILTERS + (int)threadIdx.x % PIECES * RUN, a.pitch - RUN);
  const Element* source = a.weight + ((first_channel + (int)threadIdx.x / PIECES) * a.pitch + filter);
  const u32 jump = blockDim.x / PIECES * a.pitch;
#pragma unroll 4
  for (int at = 16 * threadIdx.x; at < channels * ROW_BYTES; at += 16 * blockDim.x, source += jump) start_copy(rows + at, source);
}

// Turns the block's inputs into [pixels, input_pitch]. A thread keeps to one pixel.
INLINE void copy_inputs(const Arguments& a, const Tile& tile, float* inputs, int first_channel, int channels) {
  const Layer& layer = a.layer;
  const Quotient own = a.tiling.by_columns.divide(threadIdx.x);
  const int step = a.tiling.by_columns.divide(blockDim.x).whole;
  const int column = min(tile.column + own.rest, layer.width - 1);
  const Element* x = opaque(a.operands.x + (Position{tile.sample, 0, column}.offset<int>(layer.x) + first_channel * (int)layer.x.channel));
  inputs += own.rest * a.input_pitch;
  await_previous_kernel_after(step);
#if DTYPE == 2 && __CUDA_ARCH__ >= 800
  const u32 jump = step * (int)layer.x.channel;
  x += own.whole * (int)layer.x.channel;
#pragma unroll 4
  for (int channel = own.whole < step ? own.whole : channels; channel < channels; channel += step, x += jump)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(inputs + channel)), "l"(x) : "memory");
#else
  for (int base = own.whole < step ? own.whole : channels; base < channels; base += LOADS * step) {
    Element values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (base + i * step < channels) values[i] = __ldca(x + (u32)((base + i * step) * (int)layer.x.channel));
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (base + i * step < channels) inputs[base + i * step] = to_float(values[i]);
  }
#endif
}

// Lists the nonzeros of [first, end) and counts them. Entries for the row of zeros fill up the last step.
INLINE int list_nonzeros(Entry* list, const float* inputs, int first, int end, u32 rows, u32 zero_row) {
  const int lane = threadIdx.x % 32;
  int count = 0;
#pragma unroll 4
  for (int base = first; base < end; base += 32) {
    const float value = base + lane < end ? inputs[base + lane] : 0.f;
    const u32 kept = __ballot_sync(ALL_LANES, value != 0.f);
    if (value != 0.f) *(uint2*)(list + count + __popc(kept & (1u << lane) - 1)) = {rows + (base + lane) * ROW_BYTES, __float_as_uint(value)};
    count += __popc(kept);
  }
  if (lane < STEP) *(uint2*)(list + count + lane) = {zero_row, 0};
  return count;
}

INLINE void add_entry(Floats<RUN> (&sums)[RUNS], u32 own_piece, u32 row, u32 value) {
#pragma unroll
  for (int r = 0; r < RUNS; r++) {
    float weights[RUN];
    widen(weights, load_run(own_piece + row + 128 * r));
#pragma unroll
    for (int f = 0; f < RUN; f++) sums[r].values[f] = fmaf(__uint_as_float(value), weights[f], sums[r].values[f]);
  }
}

extern "C" __global__ void __launch_bounds__(512, RUNS * RUN > 8 ? 1 : 2) kernel(const __grid_constant__ Arguments a) {
  // A row of zeros, weights [block_channels, FILTERS], lists [warps, list_size], partial sums, and inputs.
  extern __shared__ __align__(128) char memory[];
  const Tile tile = tile_of(a.tiling);
  const int lane = threadIdx.x % 32, warp = warp_index(), warps = blockDim.x / 32, pixels = a.tiling.columns;
  Entry* const lists = (Entry*)(memory + (1 + a.block_channels) * ROW_BYTES);
  float* const partial_sums = (float*)(lists + warps * a.list_size);
  float* const inputs = partial_sums + a.splits * pixels * SUMS_PITCH;
  const int done = tile.rank * a.block_channels, first_channel = tile.group * a.layer.group_channels + done;
  const int channels = min(a.block_channels, a.layer.group_channels - done);

  if (threadIdx.x < PIECES) ((uint4*)memory)[threadIdx.x] = {};
  copy_weights(a, tile, memory + ROW_BYTES, first_channel, channels);
  copy_inputs(a, tile, inputs, first_channel, channels);
  close_copy_group();
  await_copy_groups<0>();
  __syncthreads();

  Entry* const list = lists + warp * a.list_size;
  const u32 own_piece = shared_address(memory) + lane % 8 * 16;
  for (int item = warp; item < a.splits * pixels; item += warps) {
    const Quotient split = a.tiling.by_columns.divide(item);
    const int end = min(channels, (split.whole + 1) * a.split_channels);
    Floats<RUN> sums[RUNS] = {};
    for (int first = split.whole * a.split_channels; first < end; first += CHUNK) {
      const int count = list_nonzeros(list, inputs + split.rest * a.input_pitch, first, min(end, first + CHUNK), ROW_BYTES, 0);
      __syncwarp();
      uint4 ahead = *(const uint4*)(list + lane / 8 * 2);
#pragma unroll 2
      for (int i = 0; i < count; i += STEP) {
        const uint4 two = ahead;
        ahead = *(const uint4*)(list + i + STEP + lane / 8 * 2);
        add_entry(sums, own_piece, two.x, two.y);
        add_entry(sums, own_piece, two.z, two.w);
      }
      __syncwarp();
    }
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
#pragma unroll
      for (int distance = 8; distance < 32; distance *= 2)
#pragma unroll
        for (int f = 0; f < RUN; f++) sums[r].values[f] += __shfl_xor_sync(ALL_LANES, sums[r].values[f], distance);
      if (lane < 8) ((Floats<RUN>*)(partial_sums + item * SUMS_PITCH))[8 * r + lane] = sums[r];
    }
  }
  write_tile(a.operands, a.layer, a.tiling, tile, {partial_sums, a.splits, pixels * SUMS_PITCH, FILTERS, SUMS_PITCH});
}
