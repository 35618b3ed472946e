// Skips zero activations by a bit mask, for 3 x 3 filters at stride 1 and 1 x 1 ones (sm_75 and newer).
//
// A list costs one load of a weight for each multiply, which caps it at a quarter of the chip's rate. Here
// a warp holds the weights of CHANNELS channels in registers, with RUN filters a lane, and the sums of
// ROWS x COLUMNS pixels. A ballot compacts those channels' patches into a mask. The code for them is
// unrolled, and the whole warp branches around each zero, so a nonzero feeds its multiplies with no load.
//
// A block is `teams` such tiles side by side, times `splits` warps that take the channels in turn.
//
// Constants: SIDE (of the filter), CHANNELS (which divides a group's), ROWS, COLUMNS, RUN, WARPS (the most
// on a multiprocessor), and GROUP (4 if one more branch skips four pixels together, or 1).
#include "weight.cuh"

constexpr int TAPS = SIDE * SIDE, FILTERS = 32 * RUN;
constexpr int PART = RUN < 4 ? RUN : 4, PARTS = RUN / PART;  // A lane's filters come in adjacent parts.
constexpr int PATCH_COLUMNS = COLUMNS + SIDE - 1, PATCH = (ROWS + SIDE - 1) * PATCH_COLUMNS;
constexpr int VALUES = CHANNELS * PATCH, WORDS = (VALUES + 31) / 32, QUADS = (VALUES + 3) / 4;
constexpr int AHEAD = 2;  // quads that are on their way from shared memory

typedef Floats<PART> Sums[ROWS][COLUMNS][PARTS];
typedef float Weights[CHANNELS * TAPS][RUN];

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

INLINE void add_value(Sums& sums, const Weights& weights, int index, float value) {
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const int row = index % PATCH / PATCH_COLUMNS - tap / SIDE, column = index % PATCH_COLUMNS - tap % SIDE;
    if (is_below(row, ROWS) && is_below(column, COLUMNS))
#pragma unroll
      for (int f = 0; f < RUN; f++) {
        float& sum = sums[row][column][f / PART].values[f % PART];
        sum = fmaf(value, weights[index / PATCH * TAPS + tap][f], sum);
      }
  }
}

INLINE void add_patch(Sums& sums, const Weights& weights, const u32 (&masks)[WORDS], u32 patch) {
  Floats<4> quads[QUADS];
#pragma unroll
  for (int q = 0; q < AHEAD; q++) quads[q] = load_quad(patch + 16 * q);
#pragma unroll
  for (int q = 0; q < QUADS; q++) {
    if (q + AHEAD < QUADS) quads[q + AHEAD] = load_quad(patch + 16 * (q + AHEAD));
    if (GROUP == 1 || masks[q / 8] & 15u << q % 8 * 4)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (4 * q + i < VALUES && masks[q / 8] & 1u << q % 8 * 4 + i) add_value(sums, weights, 4 * q + i, quads[q].values[i]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) kernel(const __grid_constant__ Arguments a) {
  // Patches [warps, 32 WORDS], and then the partial sums in their place.
  extern __shared__ __align__(16) float memory[];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warp = warp_index();
  const Quotient split = a.by_teams.divide(warp), team = a.by_team_columns.divide(split.rest);
  const Tile tile = tile_of(a.tiling);
  const int step = a.splits * a.tiling.by_cluster.value * CHANNELS;
  int channel = (tile.rank * a.splits + split.whole) * CHANNELS;

  int offsets[WORDS];  // Negative outside the image.
#pragma unroll
  for (int w = 0; w < WORDS; w++) {
    const int index = 32 * w + lane;
    const int row = tile.row + team.whole * ROWS + index % PATCH / PATCH_COLUMNS;
    const int column = tile.column + team.rest * COLUMNS + index % PATCH_COLUMNS;
    const Position place = {tile.sample, row * layer.stride_rows - layer.padding_rows, column * layer.stride_columns - layer.padding_columns};
    const bool is_inside = index < VALUES && is_below(place.row, layer.height) && is_below(place.column, layer.width);
    offsets[w] = is_inside ? place.offset<int>(layer.x) + index / PATCH * (int)layer.x.channel : -1;
  }
  const int first_channel = tile.group * layer.group_channels;

  WeightRun<PART> next_weights[CHANNELS * TAPS][PARTS];
  Element next_values[WORDS];
  auto load_weights = [&] {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      // Lanes past the last filter repeat others' work, and nothing reads their sums.
      const int filter = min(tile.filter_tile * FILTERS + (32 * part + lane) * PART, a.pitch - PART);
      const Element* rows = a.weight + ((first_channel + channel) * TAPS * a.pitch + filter);
#pragma unroll
      for (int row = 0; row < CHANNELS * TAPS; row++) next_weights[row][part] = WeightRun<PART>::at(rows + row * a.pitch);
    }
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

  Sums sums = {};
  float* patch = memory + warp * 32 * WORDS;
#pragma unroll 1
  while (channel < layer.group_channels) {
    u32 masks[WORDS];
    Weights weights;
    __syncwarp();
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const float value = patch[32 * w + lane] = to_float(next_values[w]);
      masks[w] = __ballot_sync(ALL_LANES, value != 0.f);
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < CHANNELS * TAPS; row++)
#pragma unroll
      for (int f = 0; f < RUN; f++) weights[row][f] = next_weights[row][f / PART][f % PART];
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
#pragma unroll
      for (int part = 0; part < PARTS; part++)
        ((Floats<PART>*)(corner + (row * a.tiling.columns + column) * PITCH))[32 * part + lane] = sums[row][column][part];
  write_tile(a.operands, layer, a.tiling, tile, {memory, a.splits, copy_size, FILTERS, PITCH});
}
