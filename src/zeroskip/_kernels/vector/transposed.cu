// The product of short vectors (V = 2 to 32), after CLASP: it is computed transposed, with positions as
// the long side of mma.sync and a group's rows as the short one. For sm_80 and newer, and for
// feature-major tensors in whole 16-byte runs.
//
// Short vectors reuse too little of x to gather it from L2. So a block streams all of x for its positions
// through a ring in shared memory, DEPTH columns a stage, and each warp gathers from there for SHARE groups.
//
// A round takes the next 16 vectors of each of the warp's groups. Rounds run until none is left in the
// oldest stage, and may reach into the stage after it, so few are short and the mask needs no balance.
//
// Constants: LENGTH (V), SHARE, WARPS, PANELS (of 64 positions), DEPTH.
#include "groups.cuh"
#include "warp.cuh"

constexpr int THREADS = 32 * WARPS, TILE = 64 * PANELS, PIECES = TILE / 8, ROW_BYTES = 2 * TILE;
constexpr int RING_COLUMNS = 4 * DEPTH, ZERO_ROW = RING_COLUMNS * ROW_BYTES;
constexpr int OCTETS = (LENGTH + 7) / 8;  // Products for each 16 positions. Lane g has rows g OCTETS onwards.
constexpr int PATCH_PITCH = TILE + 4, NO_COLUMN = 0x7fffffff;

typedef float Sums[OCTETS][TILE / 16][4];

// A group's next 16 vectors, as they come from memory.
struct Cursor {
  int next, last;
  int column;  // The one whose row of x this lane points to.
  u32 weights[4][(OCTETS + 1) / 2] = {};

  __device__ void load(const Arguments& a) {
    const int lane = threadIdx.x % 32, g = lane / 4, own = lane / 16 * 8 + lane % 8;
    column = NO_COLUMN;
    if (next + own < last) column = __ldg(a.columns + next + own);
    const int first = next + lane % 4 * 2;
    const Element* values = a.values + first * LENGTH + g * OCTETS % LENGTH;
#pragma unroll
    for (int i = 0; i < 4; i++)
      load_or_keep<OCTETS>(weights[i], values + (i / 2 * 8 + i % 2) * LENGTH, i / 2 * 8 + i % 2 < last - first);
  }
};

INLINE void load_stage(const Arguments& a, const Window& window, int first_channel, u32 ring, int stage) {
  const Layer& layer = a.layer;
  const int end = min((stage + 1) * DEPTH, layer.group_channels * layer.filter_height * layer.filter_width);
  const Element* corner = a.operands.x + window.corner;
#pragma unroll 2
  for (int column = stage * DEPTH + threadIdx.x / PIECES; column < end; column += THREADS / PIECES) {
    const Tap tap = tap_of<int>(layer, column, first_channel);
    copy_async(ring + (u32)column % RING_COLUMNS * ROW_BYTES + threadIdx.x % PIECES * 16, corner + tap.offset,
               tap.bits & ~window.inside ? 0 : 16);
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

INLINE void swap_if(bool wanted, u32& a, u32& b) {
  const u32 first = wanted ? b : a;
  b = wanted ? a : b, a = first;
}

// Gathers 16 rows by 64 positions: inputs[h][p] has rows 8 h onwards of the positions 8 p onwards.
//
// Eight arbitrary rows would fight over banks. So row r reads piece p ^ r in place of p, which no other row
// does at that moment, and the registers are put back in order afterwards.
INLINE void gather(u32 (&inputs)[2][8], u32 row_address) {
  const u32 lane = threadIdx.x % 32, address = row_address + (lane / 8 % 2 ^ lane % 8) * 16;
#pragma unroll
  for (int p = 0; p < 8; p += 2)
    load_transposed(inputs[0][p], inputs[0][p + 1], inputs[1][p], inputs[1][p + 1], address ^ p * 16);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    u32(&x)[8] = inputs[h];
#pragma unroll
    for (int p = 0; p < 8; p += 2) {
      const u32 even = __byte_perm(x[p], x[p + 1], 0x7610);
      x[p + 1] = __byte_perm(x[p + 1], x[p], 0x7610), x[p] = even;
    }
#pragma unroll
    for (int p = 0; p < 4; p++) swap_if(lane & 1, x[p / 2 * 4 + p % 2], x[p / 2 * 4 + p % 2 + 2]);
#pragma unroll
    for (int p = 0; p < 4; p++) swap_if(lane & 2, x[p], x[p + 4]);
  }
}

// Multiplies the vectors of each cursor whose columns lie below `limit`, and fetches the next ones.
INLINE void run_round(const Arguments& a, Cursor (&cursors)[SHARE], Sums (&sums)[SHARE], u32 ring, int limit) {
  u32 weights[SHARE][OCTETS][2], rows[SHARE];
#pragma unroll
  for (int s = 0; s < SHARE; s++) {
    Cursor& cursor = cursors[s];
#pragma unroll
    for (int o = 0; o < OCTETS; o++)
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const u32 even = cursor.weights[2 * h][o / 2], odd = cursor.weights[2 * h + 1][o / 2];
        weights[s][o][h] = o % 2 ? both_highs(even, odd) : both_lows(even, odd);
      }
    const bool taken = cursor.column < limit;
    rows[s] = ring + (taken ? (u32)cursor.column % RING_COLUMNS * ROW_BYTES : ZERO_ROW);
    cursor.next += __popc(__ballot_sync(ALL_LANES, taken)) / 2;
  }
#pragma unroll
  for (int s = 0; s < SHARE; s++) cursors[s].load(a);
#pragma unroll
  for (int s = 0; s < SHARE; s++)
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      u32 x[2][8];
      gather(x, rows[s] + panel * 128);
#pragma unroll
      for (int m = 0; m < 4; m++)
#pragma unroll
        for (int o = 0; o < OCTETS; o++)
          multiply(sums[s][o][panel * 4 + m], {x[0][2 * m], x[0][2 * m + 1], x[1][2 * m], x[1][2 * m + 1]},
                   weights[s][o][0], weights[s][o][1]);
    }
}

// Turns eight rows of sums through the warp's patch, and stores them in runs. Lane i holds the output row
// and the affine of the group's row i.
INLINE void store_octet(const Arguments& a, const float (&sums)[TILE / 16][4], int octet, float* patch,
                        int lane_row, const Affine& lane_affine, int start) {
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int m = 0; m < TILE / 16; m++)
#pragma unroll
    for (int i = 0; i < 4; i++) patch[(lane % 4 * 2 + i % 2) * PATCH_PITCH + m * 16 + i / 2 * 8 + lane / 4] = sums[m][i];
  __syncwarp();
#pragma unroll
  for (int base = 0; base < (LENGTH < 8 ? LENGTH : 8); base += 32 / PIECES) {
    const int line = base + lane / PIECES, slot = line * OCTETS + octet, n = start + lane % PIECES * 8;
    const int row = __shfl_sync(ALL_LANES, lane_row, slot);
    const Affine affine = {__shfl_sync(ALL_LANES, lane_affine.scale, slot), __shfl_sync(ALL_LANES, lane_affine.bias, slot)};
    if (row < 0 || n >= layer.positions) continue;
    alignas(16) u32 pairs[4] = {};
    if (a.operands.residual) *(uint4*)pairs = *(const uint4*)(a.operands.residual + row * (int)layer.residual.channel + n);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 two = ((const float2*)(patch + line * PATCH_PITCH + lane % PIECES * 8))[i];
      pairs[i] = to_pair(activate(affine(two.x) + low_of(pairs[i]), layer.activation),
                         activate(affine(two.y) + high_of(pairs[i]), layer.activation));
    }
    *(uint4*)(a.operands.y + row * (int)layer.y.channel + n) = *(const uint4*)pairs;
  }
}

// The grid is [strips of positions, conv groups, blocks of one conv group].
extern "C" __global__ void __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(256) char shared[];
  const Layer& layer = a.layer;
  const u32 ring = __shfl_sync(ALL_LANES, shared_address(shared), 0), lane = threadIdx.x % 32, warp = warp_index();
  const u32 members = a.groups_in_conv_group, blocks = (members + WARPS * SHARE - 1) / (WARPS * SHARE);
  const Quotient strip = a.by_groups.divide(blockIdx.x / blocks * members);
  const u32 first_member = (blockIdx.x % blocks * WARPS + warp) * SHARE;
  const int start = strip.whole * TILE, first_channel = span_of(a, strip.rest).first_channel;

  Cursor cursors[SHARE];
#pragma unroll
  for (int s = 0; s < SHARE; s++) {
    const Span span = span_of(a, strip.rest + min(first_member + s, members - 1));
    cursors[s].next = span.first, cursors[s].last = span.first + (first_member + s < members ? span.count : 0);
  }
#pragma unroll
  for (int s = 0; s < SHARE; s++) cursors[s].load(a);
  if (threadIdx.x < PIECES) ((uint4*)(shared + ZERO_ROW))[threadIdx.x] = {};
  const Window window = window_of<int>(layer, start + threadIdx.x % PIECES * 8);

  await_previous_kernel_after(cursors[0].last + 1);
#pragma unroll 1
  for (int stage = 0; stage < 3; stage++) load_stage(a, window, first_channel, ring, stage);
  Sums sums[SHARE] = {};
  for (int stage = 0; stage * DEPTH < layer.group_channels * layer.filter_height * layer.filter_width; stage++) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    load_stage(a, window, first_channel, ring, stage + 3);
    while (true) {
      int lowest = NO_COLUMN;
#pragma unroll
      for (int s = 0; s < SHARE; s++) lowest = min(lowest, cursors[s].column);
      if (!__any_sync(ALL_LANES, lowest < (stage + 1) * DEPTH)) break;
      run_round(a, cursors, sums, ring, (stage + 2) * DEPTH);
    }
  }

  int rows[SHARE];
  LoadedAffine affines[SHARE];
#pragma unroll
  for (int s = 0; s < SHARE; s++) {
    const bool exists = lane < LENGTH && first_member + s < members;
    rows[s] = exists ? __ldg(a.rows + (strip.rest + first_member + s) * LENGTH + lane) : -1;
  }
#pragma unroll
  for (int s = 0; s < SHARE; s++) affines[s] = load_affine(a.operands, layer.bias_is_float, max(0, rows[s]));
  __syncthreads();  // The ring becomes the patches.
#pragma unroll
  for (int s = 0; s < SHARE; s++)
#pragma unroll
    for (int o = 0; o < OCTETS; o++)
      store_octet(a, sums[s][o], o, (float*)shared + warp * 8 * PATCH_PITCH, rows[s],
                  affines[s].widened(layer.bias_is_float), start);
}
