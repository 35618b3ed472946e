// Skips zero activations by a bit mask, for 3 x 3 filters at stride 1 (sm_75 and newer).
//
// A list costs one load of a weight for each multiply, which caps it at a quarter of the chip's rate. Here
// a warp holds one channel's weights in registers, with RUN filters a lane, and the sums of ROWS x COLUMNS
// pixels. A ballot compacts the channel's patch into a mask. The code for the patch is unrolled, and the
// whole warp branches around each zero, so a nonzero feeds up to 9 x 32 x RUN multiplies with no load.
//
// A block is `teams` such tiles side by side, times `splits` warps that take the channels in turn.
//
// Constants: ROWS, COLUMNS, RUN, WARPS (the most on a multiprocessor), and GROUP (pixels that one more
// branch skips together, or 1).
#include "weight.cuh"

constexpr int SIDE = 3, TAPS = SIDE * SIDE, FILTERS = 32 * RUN;
constexpr int PATCH_COLUMNS = COLUMNS + SIDE - 1, PATCH = (ROWS + SIDE - 1) * PATCH_COLUMNS;
constexpr int WORDS = (PATCH + 31) / 32, QUADS = (PATCH + 3) / 4;
constexpr int AHEAD = 2;  // quads of the patch that are on their way from shared memory

struct Arguments {
  Operands operands;
  const Element* weight;
  Layer layer;
  Tiling tiling;
  int pitch, prefetched_bytes, splits;
  Divisor by_teams, by_team_columns;
};

// Volatile, so that it stays ahead of the branches that use it.
INLINE Floats<4> load_quad(u32 address) {
  Floats<4> quad;
  asm volatile("ld.volatile.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(quad.values[0]), "=f"(quad.values[1]), "=f"(quad.values[2]), "=f"(quad.values[3])
               : "r"(address)
               : "memory");
  return quad;
}

INLINE void add_pixel(Floats<RUN> (&sums)[ROWS][COLUMNS], const float (&weights)[TAPS][RUN], int pixel, float value) {
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const int row = pixel / PATCH_COLUMNS - tap / SIDE, column = pixel % PATCH_COLUMNS - tap % SIDE;
    if (is_below(row, ROWS) && is_below(column, COLUMNS))
#pragma unroll
      for (int f = 0; f < RUN; f++) sums[row][column].values[f] = fmaf(value, weights[tap][f], sums[row][column].values[f]);
  }
}

INLINE void add_patch(Floats<RUN> (&sums)[ROWS][COLUMNS], const float (&weights)[TAPS][RUN], const u32 (&masks)[WORDS], u32 patch) {
  Floats<4> quads[QUADS];
#pragma unroll
  for (int q = 0; q < AHEAD; q++) quads[q] = load_quad(patch + 16 * q);
#pragma unroll
  for (int q = 0; q < QUADS; q++) {
    if (q + AHEAD < QUADS) quads[q + AHEAD] = load_quad(patch + 16 * (q + AHEAD));
    if (GROUP == 1 || masks[q / 8] & 15u << q % 8 * 4)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (4 * q + i < PATCH && masks[q / 8] & 1u << q % 8 * 4 + i) add_pixel(sums, weights, 4 * q + i, quads[q].values[i]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) kernel(const __grid_constant__ Arguments a) {
  // Patches [warps, 32 WORDS], and then the partial sums in their place.
  extern __shared__ __align__(16) float memory[];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warp = warp_index();
  const Quotient split = a.by_teams.divide(warp), team = a.by_team_columns.divide(split.rest);
  const Tile tile = tile_of(a.tiling);
  const int step = a.splits * a.tiling.by_cluster.value;
  int channel = tile.rank * a.splits + split.whole;

  int offsets[WORDS];  // Negative outside the image.
#pragma unroll
  for (int w = 0; w < WORDS; w++) {
    const int pixel = 32 * w + lane;
    const Position place = {tile.sample, tile.row + team.whole * ROWS + pixel / PATCH_COLUMNS - layer.padding_rows,
                            tile.column + team.rest * COLUMNS + pixel % PATCH_COLUMNS - layer.padding_columns};
    const bool is_inside = pixel < PATCH && is_below(place.row, layer.height) && is_below(place.column, layer.width);
    offsets[w] = is_inside ? place.offset<int>(layer.x) : -1;
  }
  const int first_channel = tile.group * layer.group_channels;
  // Lanes past the last filter repeat others' work, and nothing reads their sums.
  const int filter = min(tile.filter_tile * FILTERS + lane * RUN, a.pitch - RUN);

  WeightRun<RUN> next_weights[TAPS];
  Element next_values[WORDS];
  auto load_weights = [&] {
    const Element* rows = a.weight + ((first_channel + channel) * TAPS * a.pitch + filter);
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) next_weights[tap] = WeightRun<RUN>::at(rows + tap * a.pitch);
  };
  auto load_values = [&] {
    const int plane = (first_channel + channel) * (int)layer.x.channel;
#pragma unroll
    for (int w = 0; w < WORDS; w++) next_values[w] = offsets[w] >= 0 ? a.operands.x[plane + offsets[w]] : 0;
  };
  if (channel < layer.group_channels) load_weights();
  prefetch_weight(a.weight, a.prefetched_bytes);
  await_previous_kernel_after(offsets[WORDS - 1] | step);
  if (channel < layer.group_channels) load_values();

  Floats<RUN> sums[ROWS][COLUMNS] = {};
  float* patch = memory + warp * 32 * WORDS;
#pragma unroll 1
  while (channel < layer.group_channels) {
    u32 masks[WORDS];
    float weights[TAPS][RUN];
    __syncwarp();
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const float value = patch[32 * w + lane] = to_float(next_values[w]);
      masks[w] = __ballot_sync(ALL_LANES, value != 0.f);
    }
    __syncwarp();
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
#pragma unroll
      for (int f = 0; f < RUN; f++) weights[tap][f] = next_weights[tap][f];
    channel += step;
    if (channel < layer.group_channels) load_weights(), load_values();
    add_patch(sums, weights, masks, shared_address(patch));
  }
  __syncthreads();

  constexpr int PITCH = FILTERS + SUMS_PADDING;
  const int copy_size = a.tiling.rows * a.tiling.columns * PITCH;
  float* corner = memory + split.whole * copy_size + (team.whole * ROWS * a.tiling.columns + team.rest * COLUMNS) * PITCH;
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int column = 0; column < COLUMNS; column++)
      *(Floats<RUN>*)(corner + (row * a.tiling.columns + column) * PITCH + lane * RUN) = sums[row][column];
  finish_tile(a.operands, layer, a.tiling, tile, {memory, a.splits, copy_size, FILTERS, PITCH});
}
