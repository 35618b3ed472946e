// A step of cached attention in float16 or bfloat16, for heads of whole 16-byte runs (sm_80).
//
// Its time is mostly latency, so keys and values go straight to registers, and no warp waits for another
// until the end. A unit is one token and up to ROWS query heads of one key head. A team is a cluster of
// CLUSTER blocks. Tiles of 16 positions are counted back from the new one, and dealt out to the warps of as
// many of the unit's teams as are worth it. Lane (g, q) has query g. What it has summed is a *piece*: its
// highest score, the sum of its weights, and features 64 j + 16 q to 64 j + 16 q + 15 of each j.
//   1. Lane (g, q) of each warp sends its piece to block q % CLUSTER of the team, which merges them.
//   2. If there are several teams, each block writes what it merged, and the last to arrive merges again.
//
// Constants: KEYS, GROUP, SIZE, HAS_SOFTCAP, ROTATED, ROWS, WARPS, CLUSTER, and
// WIDE_ANGLES if cos and sin are in float32.
#include "warp.cuh"
#if CLUSTER > 1
#include "tma.cuh"
#endif

#define UNROLL _Pragma("unroll")

constexpr int THREADS = 32 * WARPS, TEAM_WARPS = WARPS * CLUSTER, PARTS = (GROUP + ROWS - 1) / ROWS;
constexpr int TILE = 16, SPANS = (SIZE + 63) / 64, WIDTH = 64 * SPANS;
// In float4. A piece ends with its two numbers. A record is what one warp or team has for one block.
constexpr int QUADS = WIDTH / 16, PIECES = ROWS * 4 / CLUSTER, RECORD = PIECES * (QUADS + 1) | 1;
// Finite, so that a warp that has seen no key gives no NaN.
constexpr float LOWEST = -1e38f, LOG2_E = 1.44269504f;

struct Input {
  const void* data;
  i64 head, token, feature;  // Strides.
};

struct Arguments {
  Element* out;
  Input q, k, v, cos, sin;
  const i64* positions;
  i64 position_stride;
  const i64* places;  // See kernels.py.
  i64 offset;
  float4* records;  // [units][CLUSTER][teams][RECORD]
  u32* arrivals;    // [units][CLUSTER], zero between launches.
  float scale, softcap;
  int window, sequences, teams;
  int least_tiles;       // Of each warp, before another team joins in.
  int prefetched_tiles;  // Of each warp.
};

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Publishes the block's writes, and sees those of the others. The last arrival resets the counter.
INLINE bool is_last_of(u32* counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before == count - 1;
}

INLINE float angle(Input x, int token, int feature) {
  const i64 index = token * x.token + feature * x.feature;
  if (WIDE_ANGLES) return ((const float*)x.data)[index];
  return to_float(((const Element*)x.data)[index]);
}

// How many positions the token sees, and how many teams share them. An idle token sees none.
struct Share {
  i64 position;
  int seen, teams;
};

INLINE Share share_at(i64 position, i64 length, const Arguments& a) {
  const int seen = position >= 0 && position < length ? min((int)position + 1, a.window) : 0;
  return {position, seen, min(a.teams, 1 + max(seen - 1, 0) / (TILE * TEAM_WARPS * a.least_tiles))};
}

// `row` points to the tile's newest entry, and `count` entries exist from there back. The others keep their
// old values, which get no weight.
INLINE void load_keys(uint4 (&keys)[2][2 * SPANS], const Element* row, int count, int g, int q) {
  UNROLL for (int half = 0; half < 2; half++)
    UNROLL for (int j = 0; j < 2 * SPANS; j++)
      if (8 * half + g < count && (32 * j + 32 <= SIZE || 32 * j + 8 * q < SIZE))
        keys[half][j] = __ldcg((const uint4*)(row + (8 * q - g * SIZE) + (32 * j - 8 * half * SIZE)));
}

INLINE void load_values(uint4 (&values)[4][SPANS], const Element* row, int count, int g, int q) {
  UNROLL for (int i = 0; i < 4; i++)
    UNROLL for (int j = 0; j < SPANS; j++)
      if (i / 2 * 8 + i % 2 + 2 * q < count && (64 * j + 64 <= SIZE || 64 * j + 8 * g < SIZE))
        values[i][j] = __ldcg((const uint4*)(row + (8 * g - 2 * q * SIZE) + (64 * j - (i / 2 * 8 + i % 2) * SIZE)));
}

INLINE u32 word(uint4 run, int i) { return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w; }

// Calls `use(piece, quad, highest, total, sums)` for each quad of the merged records. SPREAD adjacent
// lanes share the records.
template <bool IS_GLOBAL, typename Use>
INLINE void merge(const float4* records, int count, Use use) {
  constexpr int ITEMS = PIECES * QUADS, SPREAD = THREADS >= 8 * ITEMS ? 8 : THREADS >= 4 * ITEMS ? 4 : THREADS >= 2 * ITEMS ? 2 : 1;
  constexpr int AT_ONCE = IS_GLOBAL ? (SPREAD == 8 ? 4 : 8) : TEAM_WARPS < 8 * SPREAD ? (TEAM_WARPS + SPREAD - 1) / SPREAD : 8;
  for (int first = 0; first < ITEMS; first += THREADS / SPREAD) {
    const int item = first + threadIdx.x / SPREAD, piece = min(item, ITEMS - 1) / QUADS, quad = item % QUADS;
    float highest = LOWEST, total = 0, sums[4] = {};
    for (int start = 0; start < count; start += AT_ONCE * SPREAD) {
      float4 parts[AT_ONCE];
      float2 numbers[AT_ONCE];
      float higher = highest;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int record = start + i * SPREAD + threadIdx.x % SPREAD;
        const float4* from = records + min(record, count - 1) * RECORD + piece * (QUADS + 1);
        parts[i] = IS_GLOBAL ? __ldcg(from + quad) : from[quad];
        numbers[i] = IS_GLOBAL ? __ldcg((const float2*)(from + QUADS)) : *(const float2*)(from + QUADS);
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) higher = fmaxf(higher, numbers[i].x);
      UNROLL for (int lane = 1; lane < SPREAD; lane *= 2) higher = fmaxf(higher, __shfl_xor_sync(ALL_LANES, higher, lane));
      const float decay = power_of_two(highest - higher);
      highest = higher, total *= decay;
      UNROLL for (float& sum : sums) sum *= decay;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float weight = start + i * SPREAD + threadIdx.x % SPREAD < count ? power_of_two(numbers[i].x - highest) : 0;
        total += weight * numbers[i].y;
        sums[0] += weight * parts[i].x, sums[1] += weight * parts[i].y;
        sums[2] += weight * parts[i].z, sums[3] += weight * parts[i].w;
      }
    }
    UNROLL for (int lane = 1; lane < SPREAD; lane *= 2) {
      total += __shfl_xor_sync(ALL_LANES, total, lane);
      UNROLL for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, lane);
    }
    if (item < ITEMS && threadIdx.x % SPREAD == 0) use(piece, quad, highest, total, float4{sums[0], sums[1], sums[2], sums[3]});
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(const __grid_constant__ Arguments a) {
  // The queries, then the new key and value. The padding spreads the rows over the banks.
  __shared__ __align__(16) Element fresh[ROWS + 2][WIDTH + 32];
  __shared__ float4 mailbox[TEAM_WARPS][RECORD];
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int rank = blockIdx.x % CLUSTER, team = blockIdx.x / CLUSTER % a.teams, unit = blockIdx.x / CLUSTER / a.teams;
  const int token = unit / (PARTS * KEYS), head = unit / PARTS % KEYS, first_row = unit % PARTS * ROWS;
  // Adjacent tiles go to different blocks.
  const int member = warp_index() * CLUSTER + rank, first_tile = team * TEAM_WARPS + member;

  // Only copies write the table, and no kernel starts before the copies ahead of it have ended.
  const bool is_reserved = token < a.sequences;
  const i64 slots = a.places[1], slot = is_reserved ? a.places[2 + 2 * token] : 0, length = is_reserved ? a.places[3 + 2 * token] : 0;
  Element* const first_key = (Element*)a.places[0] + slots * (a.offset + head * SIZE) + slot * SIZE;
  const i64 to_values = slots * (KEYS * SIZE);
  // The position may yet change, so it is only a guess. So may the entries, but L2 is coherent.
  const volatile i64* const position = a.positions + token * a.position_stride;
  Share share = share_at(*position, length, a);
#if __CUDA_ARCH__ >= 900
  if (const int back = (first_tile + lane / 2 * share.teams * TEAM_WARPS) * TILE;
      team < share.teams && lane / 2 < a.prefetched_tiles && back < share.seen) {
    const int count = min(share.seen - back, TILE);
    const Element* oldest = first_key + lane % 2 * to_values + (share.position - back - count + 1) * SIZE;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(oldest), "r"(count * SIZE * 2));
  }
#endif
#if CLUSTER > 1
  __shared__ u64 barrier;
  if (threadIdx.x == 0) {
    barrier_init(shared_address(&barrier), 1);
    barrier_expect(shared_address(&barrier), TEAM_WARPS * PIECES * (QUADS + 1) * sizeof(float4));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif

  // Each thread has one feature of some of the fresh rows.
  constexpr int LINES = THREADS / WIDTH, OWN = (ROWS + 2 + LINES - 1) / LINES;
  const int feature = threadIdx.x % WIDTH, line = threadIdx.x / WIDTH;
  const bool turns = feature < ROTATED, is_low = feature < ROTATED / 2;
  const Element *sources[OWN], *partners[OWN];
  UNROLL for (int i = 0; i < OWN; i++) {
    const int row = min(line + i * LINES, ROWS + 1);
    const Input x = row < ROWS ? a.q : row == ROWS ? a.k : a.v;
    const int own_head = row < ROWS ? head * GROUP + min(first_row + row, GROUP - 1) : head;
    sources[i] = (const Element*)x.data + own_head * x.head + token * x.token + min(feature, SIZE - 1) * x.feature;
    partners[i] = sources[i] + (!turns ? 0 : is_low ? ROTATED / 2 : -ROTATED / 2) * x.feature;
  }
  uint4 keys[2][2 * SPANS], values[4][SPANS];
  Element* tile;
  int count;
  auto start_tiles = [&] {
    tile = first_key + (share.position - first_tile * TILE) * SIZE;
    count = team < share.teams ? share.seen - first_tile * TILE : 0;
    memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
    load_keys(keys, tile, count, g, q), load_values(values, tile + to_values, count, g, q);
  };
  if (share.teams) await_previous_kernel_only();  // Always. The assembler would otherwise wait before the set-up.

  // None of these loads waits for another.
  Element own[OWN], others[OWN];
  UNROLL for (int i = 0; i < OWN; i++) own[i] = __ldcg(sources[i]), others[i] = ROTATED ? __ldcg(partners[i]) : 0;
  const float cosine = turns ? angle(a.cos, token, feature) : 1, sine = turns ? angle(a.sin, token, feature) : 0;
  const i64 final_position = *position;
  start_tiles();
  UNROLL for (int i = 0; i < OWN; i++) {
    const int row = line + i * LINES;
    const Element turned = to_element(to_float(own[i]) * cosine + to_float(others[i]) * (is_low ? -sine : sine));
    // A query's four pairs of each run lie as a product takes them: 0, 2, 1, 3.
    const int place = row < ROWS ? (feature & ~6) | (feature & 2) << 1 | (feature & 4) >> 1 : feature;
    if (line < LINES && row < ROWS + 2) fresh[row][place] = feature >= SIZE ? 0 : turns && row <= ROWS ? turned : own[i];
  }
  if (final_position != share.position) share = share_at(final_position, length, a), start_tiles();
  if (team >= share.teams) return;
  __syncthreads();

  if (first_tile == 0 && count > 0) {
    UNROLL for (int j = 0; j < 2 * SPANS; j++)
      if (const int at = 32 * j + 8 * q; g == 0 && at < SIZE) *(uint4*)(tile + at) = keys[0][j] = *(const uint4*)&fresh[ROWS][at];
    UNROLL for (int j = 0; j < SPANS; j++)
      if (const int at = 64 * j + 8 * g; q == 0 && at < SIZE)
        *(uint4*)(tile + to_values + at) = values[0][j] = *(const uint4*)&fresh[ROWS + 1][at];
  }

  // A product has 16 rows, and there are at most 8 queries. The upper rows serve other features.
  float highest = LOWEST, total = 0, sums[SPANS][4][4] = {};
  const int step = share.teams * TEAM_WARPS * TILE;
  while (count > 0) {
    float lower[2][4] = {}, upper[2][4] = {}, scores[4];
    UNROLL for (int j = 0; j < 2 * SPANS; j++) {
      const uint4 run = *(const uint4*)&fresh[min(g, ROWS - 1)][32 * j + 8 * q];
      const u32 query[4] = {run.x, run.y, run.z, run.w};
      UNROLL for (int half = 0; half < 2; half++) {
        multiply(lower[half], query, keys[half][j].x, keys[half][j].y);
        multiply(upper[half], query, keys[half][j].z, keys[half][j].w);
      }
    }
    tile -= (i64)step * SIZE;
    load_keys(keys, tile, count - step, g, q);

    float higher = highest;
    UNROLL for (int i = 0; i < 4; i++) {
      float score = (lower[i / 2][i % 2] + upper[i / 2][2 + i % 2]) * (a.scale * LOG2_E);
      if (HAS_SOFTCAP) score = (a.softcap * LOG2_E) * (1 - __fdividef(2, power_of_two(score * (2 / a.softcap)) + 1));
      scores[i] = i / 2 * 8 + i % 2 + 2 * q < count ? score : MINUS_INFINITY;
      higher = fmaxf(higher, scores[i]);
    }
    UNROLL for (int other = 1; other < 4; other *= 2) higher = fmaxf(higher, __shfl_xor_sync(ALL_LANES, higher, other));
    const float decay = power_of_two(highest - higher);
    highest = higher, total *= decay;
    UNROLL for (float& score : scores) total += score = power_of_two(score - highest);
    const u32 newer = to_pair(scores[0], scores[1]), older = to_pair(scores[2], scores[3]);
    const u32 for_even[4] = {newer, 0, older, 0}, for_odd[4] = {0, newer, 0, older};
    UNROLL for (int j = 0; j < SPANS; j++)
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (float& sum : sums[j][i]) sum *= decay;
        const u32 v0 = word(values[0][j], i), v1 = word(values[1][j], i), v2 = word(values[2][j], i), v3 = word(values[3][j], i);
        multiply(sums[j][i], for_even, both_lows(v0, v1), both_lows(v2, v3));
        multiply(sums[j][i], for_odd, both_highs(v0, v1), both_highs(v2, v3));
      }
    count -= step;
    load_values(values, tile + to_values, count, g, q);
  }

  UNROLL for (int other = 1; other < 4; other *= 2) total += __shfl_xor_sync(ALL_LANES, total, other);
  auto send = [&](int quad, float x, float y, float z, float w) {
    float4* to = &mailbox[member][lane / CLUSTER * (QUADS + 1) + quad];
#if CLUSTER > 1
    const float four[] = {x, y, z, w};
    send_four(q % CLUSTER, shared_address(to), four, shared_address(&barrier));
#else
    *to = {x, y, z, w};
#endif
  };
  if (g < ROWS) {
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      const float(&first)[4] = sums[quad / 4][quad % 2 * 2], (&second)[4] = sums[quad / 4][quad % 2 * 2 + 1];
      const int column = quad / 2 % 2;
      send(quad, first[column], first[2 + column], second[column], second[2 + column]);
    }
    send(QUADS, highest, total, 0, 0);
  }
#if CLUSTER > 1
  barrier_wait(shared_address(&barrier), 0);
#else
  __syncthreads();
#endif

  auto finish = [&](int piece, int quad, float, float total, float4 sums) {
    const int sender = piece * CLUSTER + rank, row = first_row + sender / 4;
    const int at = quad / 4 * 64 + sender % 4 * 16 + quad % 4 * 4;
    const float inverse = share.seen ? __fdividef(1, total) : 0;
    if (row < GROUP && at < SIZE)
      *(uint2*)(a.out + (((i64)token * KEYS + head) * GROUP + row) * SIZE + at) = {
          to_pair(sums.x * inverse, sums.y * inverse), to_pair(sums.z * inverse, sums.w * inverse)};
  };
  float4* const records = a.records + (unit * CLUSTER + rank) * a.teams * RECORD;
  merge<false>(mailbox[0], TEAM_WARPS, [&](int piece, int quad, float highest, float total, float4 sums) {
    if (share.teams == 1) return finish(piece, quad, highest, total, sums);
    float4* to = records + team * RECORD + piece * (QUADS + 1);
    to[quad] = sums;
    if (quad == 0) to[QUADS] = {highest, total};
  });
  if (share.teams == 1) return;
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 && is_last_of(a.arrivals + unit * CLUSTER + rank, share.teams)))
    merge<true>(records, share.teams, finish);
}
