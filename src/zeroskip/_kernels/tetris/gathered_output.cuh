// How gathered.cu adds up its partial sums, in a fixed order, and writes a y of any strides.
//
// Stores to another block of a cluster are slow. So a block first adds up its warps' sums. It keeps one share of
// the tile, and sends each other share to its owner in whole lines. The owner's barrier counts the bytes.
#pragma once
#include "gathered_plan.cuh"

// A run is the adjacent filters whose sums a lane has. An item is a run at one output pixel.
constexpr int RUN = 2 * ROW_TILES, RUNS = FILTERS / RUN, PLACES = PATCHES * PIXELS, ITEMS = RUNS * PLACES;
constexpr int SHARE = (ITEMS + 8 * CLUSTER - 1) / (8 * CLUSTER) * 8, OWN_ITEMS = (SHARE + THREADS - 1) / THREADS;
// In floats. The padding spreads patches and pixels over the banks.
constexpr int PATCH_PITCH = FILTERS + 4;
constexpr int PIXEL_PITCH = PATCHES * PATCH_PITCH + 4 * (PATCH_WIDTH == 2 ? 4 : PATCH_WIDTH == 4 ? 2 : PATCH_WIDTH % 8 | 1);

struct alignas(4 * RUN) Run {
  float values[RUN];
  __device__ void add(const Run other) {
#pragma unroll
    for (int f = 0; f < RUN; f++) values[f] += other.values[f];
  }
};

// `Gathered.shared_bytes` counts it.
struct alignas(128) Totals {
  Run received[CLUSTER > 1 ? (CLUSTER - 1) * SHARE : 8];
  float sums[SPLITS][PIXELS * PIXEL_PITCH], scales[FILTERS], biases[FILTERS];
  int2 places[PLACES];  // A pixel's offsets in y, or -1, and in the residual.
  u64 barrier;
};

// Neighbouring items are neighbours in y.
struct Item {
  u32 place, filter;

  __device__ Item() {}
  __device__ explicit Item(u32 number)
      : place(FILTERS_RUN_FASTEST ? number / RUNS : number % PLACES),
        filter(RUN * (FILTERS_RUN_FASTEST ? number % RUNS : number / PLACES)) {}
  __device__ u32 patch() const { return (SAMPLES_RUN_FASTEST ? place : place / PATCH_WIDTH) % PATCHES; }
  __device__ u32 row() const { return place / (PATCH_WIDTH * PATCHES); }
  __device__ u32 column() const { return (SAMPLES_RUN_FASTEST ? place / PATCHES : place) % PATCH_WIDTH; }

  __device__ Run sum_of_splits(const Totals& totals) const {
    const u32 at = (row() * PATCH_WIDTH + column()) * PIXEL_PITCH + patch() * PATCH_PITCH + filter;
    Run sum = *(const Run*)(totals.sums[0] + at);
#pragma unroll
    for (int split = 1; split < SPLITS; split++) sum.add(*(const Run*)(totals.sums[split] + at));
    return sum;
  }
};

// The other blocks may send once `await_cluster` has returned in them.
INLINE void expect_sums(Totals& totals) {
#if CLUSTER > 1
  if (threadIdx.x == 0) {
    const u32 barrier = shared_address(&totals.barrier);
    barrier_init(barrier, 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(sizeof(totals.received)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

INLINE void await_cluster() {
  if (CLUSTER > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
}

INLINE void find_places(const Arguments& a, const Block& block, Totals& totals) {
  static_assert(PLACES <= THREADS && FILTERS <= THREADS);
  Item item;
  if ((item.place = THREADS - 1 - threadIdx.x) >= PLACES) return;
  const Position corner = corner_of(a, block.first_patch + item.patch());
  const Position place = {corner.sample, corner.row + (int)item.row(), corner.column + (int)item.column()};
  const bool exists = place.sample < a.layer.batch && place.row < a.layer.out_height && place.column < a.layer.out_width;
  totals.places[item.place] = exists ? int2{place.offset<int>(a.layer.y), place.offset<int>(a.layer.residual)} : int2{-1, 0};
}

// A lane has the sums of patches 2 q and 2 q + 1.
INLINE void store_sums(const Warp& warp, const float (&sums)[COLUMN_TILES][ROW_TILES][4], Totals& totals) {
  const u32 lane = threadIdx.x % 32;
  float* first = totals.sums[warp.split] + warp.pixel * PIXEL_PITCH + lane % 4 * 2 * PATCH_PITCH + (8 * warp.row + lane / 4) * RUN;
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; j++)
    if ((COLUMN_WARPS - 1) * COLUMN_TILES + j < PIXELS || warp.pixel + j < PIXELS)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        Run run;
#pragma unroll
        for (int f = 0; f < RUN; f++) run.values[f] = sums[j][f / 2][f % 2 * 2 + half];
        *(Run*)(first + j * PIXEL_PITCH + half * PATCH_PITCH) = run;
      }
}

INLINE void send_shares(const Block& block, Totals& totals) {
#if CLUSTER > 1
  constexpr int SENT = (CLUSTER - 1) * SHARE, TURNS = (SENT + THREADS - 1) / THREADS;
  auto owner_of = [&](u32 slot) { return (block.rank + 1 + slot / SHARE) % CLUSTER; };
  Run runs[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const u32 slot = turn * THREADS + threadIdx.x;
    runs[turn] = Item(min(owner_of(slot) * SHARE + slot % SHARE, ITEMS - 1u)).sum_of_splits(totals);
  }
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const u32 slot = turn * THREADS + threadIdx.x;
    const float* values = runs[turn].values;
    if (slot < SENT)
      asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
                   "st.async.shared::cluster.mbarrier::complete_tx::bytes"
#if ROW_TILES == 2
                   ".v4.f32 [a], {%3,%4,%5,%6}, [b];}"
#else
                   ".v2.f32 [a], {%3,%4}, [b];}"
#endif
                   ::"r"(owner_of(slot)), "r"(shared_address(totals.received + slot)), "r"(shared_address(&totals.barrier)),
                   "f"(values[0]), "f"(values[1]), "f"(values[RUN - 2]), "f"(values[RUN - 1])
                   : "memory");
  }
#endif
}

// One of the items that a thread writes.
struct Output {
  Item item;
  int slot, count, y_offset;  // `count` filters exist from its first on.
  Element residuals[RUN] = {};
  Run sum, scales, biases;

  __device__ void locate(const Arguments& a, const Block& block, const Totals& totals, u32 own) {
    const u32 number = block.rank * SHARE + own;
    slot = min(own, SHARE - 1u), item = Item(min(number, ITEMS - 1u));
    const int2 place = totals.places[item.place];
    const u32 in_group = block.filter_block * FILTERS + item.filter, filter = block.group * a.group_filters + in_group;
    count = own < SHARE && number < ITEMS && place.x >= 0 ? a.group_filters - in_group : 0;
    y_offset = place.x + filter * (u32)a.layer.y.channel;
    if (a.operands.residual)
#pragma unroll
      for (int f = 0; f < RUN; f++)
        if (f < count) residuals[f] = a.operands.residual[place.y + (filter + f) * (u32)a.layer.residual.channel];
  }

  __device__ void gather(const Totals& totals) {
    sum = item.sum_of_splits(totals);
    scales = *(const Run*)(totals.scales + item.filter), biases = *(const Run*)(totals.biases + item.filter);
  }

  __device__ void write(const Arguments& a, const Totals& totals) {
#pragma unroll
    for (int other = 0; other < CLUSTER - 1; other++) sum.add(totals.received[other * SHARE + slot]);
    auto value = [&](int f) { return fmaf(sum.values[f], scales.values[f], biases.values[f]) + to_float(residuals[f]); };
    struct alignas(2 * RUN) Pairs {
      u32 words[RUN / 2];
    } pairs;
#pragma unroll
    for (int f = 0; f < RUN; f += 2) pairs.words[f / 2] = activated_pair(value(f), value(f + 1), a.layer.activation);
    if (FILTERS_RUN_FASTEST && a.stores_runs) {
      if (count > 0) *(Pairs*)(a.operands.y + y_offset) = pairs;
      return;
    }
#pragma unroll
    for (int f = 0; f < RUN; f++)
      asm volatile("{.reg .pred p; setp.gt.s32 p, %2, %3; @p st.global.u16 [%0], %1;}" ::
                   "l"(a.operands.y + (y_offset + f * (int)a.layer.y.channel)),
                   "h"((Element)(pairs.words[f / 2] >> f % 2 * 16)), "r"(count), "r"(f));
  }
};

// Every thread calls it, last.
INLINE void write_tile(const Arguments& a, const Block& block, const Warp& warp, const float (&sums)[COLUMN_TILES][ROW_TILES][4],
                       Totals& totals) {
  store_sums(warp, sums, totals);
  constexpr int AT_ONCE = OWN_ITEMS < 4 ? OWN_ITEMS : 4;
  Output outputs[AT_ONCE];
  auto locate = [&] {
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) outputs[i].locate(a, block, totals, i * THREADS + threadIdx.x);
  };
  if (CLUSTER == 1) locate();
  __syncthreads();
  send_shares(block, totals);
  if (CLUSTER > 1) locate();
#pragma unroll
  for (Output& output : outputs) output.gather(totals);
  if (CLUSTER > 1) barrier_wait(shared_address(&totals.barrier), 0);
#pragma unroll
  for (Output& output : outputs) output.write(a, totals);
#pragma unroll 2
  for (int i = AT_ONCE; i < OWN_ITEMS; i++) {
    Output output;
    output.locate(a, block, totals, i * THREADS + threadIdx.x);
    output.gather(totals);
    output.write(a, totals);
  }
}
