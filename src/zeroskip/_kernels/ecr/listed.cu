// Skips zero activations by listing the others: any convolution, and linear layers (sm_75 and newer).
//
// A block copies a chunk of its pixels' windows into shared memory. Each warp then lists the columns at
// which one of its PIXELS pixels is nonzero, and reads the weight rows of those columns only, 16 bytes a
// lane. LANES lanes cover the block's filters, so a warp works on 32 / LANES entries at once.
//
// A block is `teams` sets of pixels, times `splits` warps that share out the chunk. Both are powers of two.
//
// Constants: PIXELS, LANES.
#include "weight.cuh"

constexpr int RUN = 16 / sizeof(Element), FILTERS = LANES * RUN, WAYS = 32 / LANES;
constexpr int DEPTH = WAYS < 4 && PIXELS * RUN < 64 ? 8 : 4;  // loads that a lane has in flight
constexpr int MOST_THREADS = 512, LOADS = 8;

struct Arguments {
  Operands operands;
  const Element* weight;
  Layer layer;
  Tiling tiling;
  int pitch, prefetched_bytes, team_shift, splits;
  int columns, block_columns, warp_columns;  // of a group, of a block, and of a warp in one chunk
  int team_size, list_size;                  // in shared memory
  Divisor by_taps;
};

// One thread's part in copying windows. Eight pixels by four columns a warp suits every layout of x.
struct Gatherer {
  const Element* corner;
  int top, left, first, step, slot;
  bool exists;

  __device__ Gatherer(const Arguments& a, const Tile& tile) {
    const Layer& layer = a.layer;
    const int shift = a.team_shift + __ffs(PIXELS) - 1, lane_shift = min(shift, 3), warp_shift = shift - lane_shift;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int pixel = (lane & (1 << lane_shift) - 1) + ((warp & (1 << warp_shift) - 1) << lane_shift);
    first = (lane + (warp >> warp_shift) * 32) >> lane_shift;
    step = blockDim.x >> shift;
    slot = pixel / PIXELS * a.team_size + pixel % PIXELS;
    const Quotient place = a.tiling.by_columns.divide(pixel);
    const int row = tile.row + place.whole, column = tile.column + place.rest;
    exists = place.whole < a.tiling.rows && is_below(row, layer.out_height) && is_below(column, layer.out_width);
    top = row * layer.stride_rows - layer.padding_rows, left = column * layer.stride_columns - layer.padding_columns;
    const i64 first_channel = tile.group * layer.group_channels;
    corner = opaque(a.operands.x + Position{tile.sample, top, left}.offset(layer.x) + first_channel * layer.x.channel);
  }

  template <bool HAS_TAPS>
  __device__ void copy(const Arguments& a, float* windows, int start, int count) const {
    const Layer& layer = a.layer;
    for (int base = first; base < count; base += LOADS * step) {
      Element values[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        const int k = base + i * step;
        const Quotient channel = HAS_TAPS ? a.by_taps.divide(start + k) : Quotient{start + k, 0};
        const Quotient tap = HAS_TAPS ? layer.by_filter_width.divide(channel.rest) : Quotient{0, 0};
        const Position place = {0, tap.whole * layer.dilation_rows, tap.rest * layer.dilation_columns};
        const bool is_inside = is_below(top + place.row, layer.height) & is_below(left + place.column, layer.width);
        const u32 offset = channel.whole * (int)layer.x.channel + place.offset<int>(layer.x);
        values[i] = exists & is_inside & (k < count) ? __ldca(corner + offset) : 0;
      }
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (const int k = base + i * step; k < count) windows[slot + k * PIXELS] = to_float(values[i]);
    }
  }
};

// Lists the columns in [first, end) that hold anything but zero, and counts them.
INLINE int list_nonzeros(int* list, const Floats<PIXELS>* windows, int first, int end) {
  const int lane = threadIdx.x % 32;
  int count = 0;
#pragma unroll 2
  for (int base = first; base < end; base += 32) {
    const Floats<PIXELS> column = windows[min(base + lane, end - 1)];
    u32 bits = 0;
#pragma unroll
    for (int p = 0; p < PIXELS; p++) bits |= __float_as_uint(column.values[p]);
    const bool is_kept = (bits << 1 != 0) & (base + lane < end);
    const u32 kept = __ballot_sync(ALL_LANES, is_kept);
    if (is_kept) list[count + __popc(kept & (1u << lane) - 1)] = base + lane;
    count += __popc(kept);
  }
  __syncwarp();
  return count;
}

// Takes DEPTH entries, or the `remaining` ones.
template <bool IS_FULL>
INLINE void accumulate(Floats<RUN> (&sums)[PIXELS], const int* entries, int remaining, const Floats<PIXELS>* windows,
                       const Element* weight, u32 pitch) {
  int columns[DEPTH];
  WeightRun<RUN> weights[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; i += 4) {
    const int4 four = *(const int4*)(entries + i);
    columns[i] = four.x, columns[i + 1] = four.y, columns[i + 2] = four.z, columns[i + 3] = four.w;
  }
#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    const char* row = (const char*)weight + (u64)(u32)columns[i] * (pitch * (u32)sizeof(Element));
    weights[i] = IS_FULL || i < remaining ? WeightRun<RUN>::at((const Element*)row) : WeightRun<RUN>{};
  }
#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    const Floats<PIXELS> column = IS_FULL || i < remaining ? windows[columns[i]] : Floats<PIXELS>{};
#pragma unroll
    for (int p = 0; p < PIXELS; p++)
#pragma unroll
      for (int f = 0; f < RUN; f++) sums[p].values[f] = fmaf(column.values[p], weights[i][f], sums[p].values[f]);
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, PIXELS * RUN <= 8 ? 2 : 1)
    kernel(const __grid_constant__ Arguments a) {
  // Windows [teams, team_size] and lists [warps, list_size], and then the partial sums in their place.
  extern __shared__ __align__(16) float memory[];
  const Tile tile = tile_of(a.tiling);
  const int lane = threadIdx.x % 32, warp = warp_index(), way = lane / LANES;
  const int team = warp & (1 << a.team_shift) - 1, split = warp >> a.team_shift;
  const Floats<PIXELS>* windows = (const Floats<PIXELS>*)(memory + team * a.team_size);
  int* list = (int*)memory + (a.team_size << a.team_shift) + warp * a.list_size;
  // Lanes past the last filter repeat others' work, and nothing reads their sums.
  const int filter = min(tile.filter_tile * FILTERS + lane % LANES * RUN, a.pitch - RUN);
  const Element* weight = a.weight + (tile.group * a.columns * a.pitch + filter);
  const Gatherer gatherer(a, tile);
  prefetch_weight(a.weight, a.prefetched_bytes);
  await_previous_kernel_after(gatherer.step | gatherer.exists | gatherer.slot | filter);

  Floats<RUN> sums[PIXELS] = {};
  const int chunk = a.splits * a.warp_columns, end = min(a.columns, (tile.rank + 1) * a.block_columns);
  for (int start = tile.rank * a.block_columns; start < end; start += chunk) {
    const int columns = min(chunk, end - start);
    a.by_taps.value > 1 ? gatherer.copy<true>(a, memory, start, columns) : gatherer.copy<false>(a, memory, start, columns);
    __syncthreads();
    const int count = list_nonzeros(list, windows, split * a.warp_columns, min(columns, (split + 1) * a.warp_columns));
    const Element* rows = opaque(weight + start * a.pitch);
    int done = 0;
#pragma unroll 1
    for (; done + WAYS * DEPTH <= count; done += WAYS * DEPTH)
      accumulate<true>(sums, list + done + way * DEPTH, DEPTH, windows, rows, a.pitch);
    if (done < count) accumulate<false>(sums, list + done + way * DEPTH, count - done - way * DEPTH, windows, rows, a.pitch);
    __syncthreads();
  }

  constexpr int PITCH = FILTERS + SUMS_PADDING;
  const int copy_size = (PIXELS << a.team_shift) * PITCH;
#pragma unroll
  for (int p = 0; p < PIXELS; p++) {
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2)
#pragma unroll
      for (int f = 0; f < RUN; f++) sums[p].values[f] += __shfl_xor_sync(ALL_LANES, sums[p].values[f], distance);
    if (way == 0) *(Floats<RUN>*)(memory + split * copy_size + (team * PIXELS + p) * PITCH + lane * RUN) = sums[p];
  }
  write_tile(a.operands, a.layer, a.tiling, tile, {memory, a.splits, copy_size, FILTERS, PITCH});
}
