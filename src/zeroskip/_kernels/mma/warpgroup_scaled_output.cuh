// The epilogue of warpgroup.cu for a weight in eight bits. y and the residual are channels-last.
//
// A team's results leave as panels of 64 channels by PANEL_WIDTH positions, one in each round, through a ring
// of SLOTS. A short product hides no latency, so the residual is requested rounds ahead, into the slot itself.
// The weight's rows are interleaved, which gives a thread two adjacent channels of each of its positions.
#pragma once
#include "scaling.cuh"
#include "warpgroup_plan.cuh"

constexpr int RESIDUALS_AHEAD = SLOTS > 1 ? SLOTS - 1 : 1;

// A thread's numbers among 16 positions of a panel: its two channels, at positions 2 q, 2 q + 1, 2 q + 8 and 2 q + 9.
// Bytes lie in rows of 64 under that swizzle, and anything wider in boxes with rows of 128.
template <int TYPE>
struct Patch {
  static constexpr int SIZE = SIZE_OF<TYPE>, ROW_BYTES = SIZE == 1 ? 64 : 128, BOXES = 64 * SIZE / ROW_BYTES;
  static constexpr int BOX_BYTES = PANEL_WIDTH * ROW_BYTES;
  u32 addresses[SIZE == 1 ? 1 : 4];

  // `row` is where position lane % 16 lies, if a sliding input moves it.
  __device__ Patch(u32 panel, int first, u32 row, u32 warp, u32 lane) {
    const u32 skipped = INPUT == SLIDING ? 0 : first * ROW_BYTES;
    if (INPUT != SLIDING) row = lane % 16;
    if constexpr (SIZE == 1) {
      addresses[0] = panel + row * 64 + ((warp ^ row / 2) & 3) * 16 + skipped;
    } else {
      // The panel starts on 1024 bytes, so the swizzle is one XOR on the address.
      auto swizzled = [&](u32 row) { return panel + warp * 16 * SIZE / 128 * BOX_BYTES + row * 128 + row % 8 * 16; };
      const u32 byte = (warp * 16 + lane / 4 * 2) * SIZE % 128;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 near = lane % 4 * 2 + i % 2, far = i / 2 * 8;
        addresses[i] = INPUT == SLIDING ? __shfl_sync(ALL_LANES, swizzled(row), near + far) ^ byte : (swizzled(near) ^ byte) + far * 128 + skipped;
      }
    }
  }

  __device__ Eight<TYPE> load() const {
    Eight<TYPE> eight;
    u32* w = eight.words;
    if constexpr (SIZE == 1)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(addresses[0]) : "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (SIZE == 2) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[i]) : "r"(addresses[i]) : "memory");
      if constexpr (SIZE == 4)
        asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(w[2 * i]), "=r"(w[2 * i + 1]) : "r"(addresses[i]) : "memory");
    }
    return eight;
  }

  __device__ void store(const Eight<TYPE>& eight) const {
    const u32* w = eight.words;
    if constexpr (SIZE == 1)
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};" ::"r"(addresses[0]), "r"(w[0]), "r"(w[1]) : "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (SIZE == 2) asm volatile("st.shared.u32 [%0], %1;" ::"r"(addresses[i]), "r"(w[i]) : "memory");
      if constexpr (SIZE == 4)
        asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(addresses[i]), "r"(w[2 * i]), "r"(w[2 * i + 1]) : "memory");
    }
  }
};

using YPatch = Patch<Y_TYPE>;
using ResidualPatch = Patch<RESIDUAL_TYPE>;

struct Output {
  const Arguments& a;
  const Shared shared;
  const int team, warp;
  Ring<SLOTS> slots;

  __device__ bool leads() const { return warp == 0 && is_elected(); }
  __device__ u32 y_panel(u32 slot) const { return shared.panel(team) + slot * SLOT_BYTES; }
  __device__ u32 landed(u32 slot) const { return shared.residual_landed(team * SLOTS + slot); }

  __device__ Tile corner_of(Tile tile, int round) const {
    return {tile.row + first_row_of(team) + round / PARTS * 64, tile.start + round % PARTS * PANEL_WIDTH};
  }

  // Rounds count on into the team's later tiles.
  __device__ void request_residual(u32 unit, int round, u32 slot) const {
    unit += round / ROUNDS * team_stride();
    if (unit >= a.units) return;
    const Tile corner = corner_of(tile_of(a, unit), round % ROUNDS);
    barrier_expect(landed(slot), (INPUT == SLIDING ? a.tile_positions : PANEL_WIDTH) * 64 * ResidualPatch::SIZE);
#pragma unroll
    for (int i = 0; i < ResidualPatch::BOXES; i++)
      load_box(y_panel(slot) + RESIDUAL_AT + i * ResidualPatch::BOX_BYTES, a.residual_map, landed(slot), corner.row + 32 * i, corner.start);
  }

  __device__ void start() const {
    if (!HAS_RESIDUAL || !leads()) return;
#pragma unroll
    for (int round = 0; round < RESIDUALS_AHEAD; round++) request_residual(first_unit_of(team), round, round);
  }

  // Which of a panel's positions a sum is. What falls in the gap after a line goes to a row that is not stored.
  __device__ u32 row_of(Tile tile, u32 sum) const {
    if (INPUT != SLIDING) return sum;
    const Quotient line = a.by_line.divide(a.layer.by_out_width.divide(tile.start).rest + sum);
    return line.rest == a.layer.width ? PANEL_WIDTH - 1 : sum - line.whole;
  }

  // Each lane loads the terms of one of its warp's rows.
  __device__ LoadedTerms begin(Tile tile) const {
#pragma unroll
    for (int first = 0; first < (SAMPLE_SCALES ? WIDTH : 0); first += 128) {
      const u32 sum = first + threadIdx.x % 128;
      const int sample = position_of(a.layer, min(tile.start + row_of(tile, sum), a.layer.positions - 1)).sample;
      if (sum < WIDTH)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared.samples(team) + 4 * sum),
                     "l"(a.operands.sample_scale + sample)
                     : "memory");
    }
    const int row = tile.row + first_row_of(team) + threadIdx.x / 16 % STACK * 64 + warp * 16 + threadIdx.x % 16;
    return {a.operands, a.layer.bias_is_float != 0, min(row, a.weight.rows - 1)};
  }

  __device__ void fill(Tile tile, const Sum (&sums)[WIDTH / 2], const Terms (&terms)[2], int part) const {
    constexpr int PATCHES = PANEL_WIDTH / 16;
    constexpr bool LOADS_AHEAD = INPUT != SLIDING && STACK * WIDTH <= 256;
    const u32 panel = y_panel(slots.stage);
    u32 lane = threadIdx.x % 32;
    Eight<RESIDUAL_TYPE> residual = {};
#pragma unroll
    for (int j = 0; j < PATCHES; j++) {
      // The shuffle changes nothing. It keeps the assembler from working out all offsets ahead, and spilling.
      if (j == 0 || (INPUT == SLIDING && j % 2 == 0)) lane = __shfl_sync(ALL_LANES, lane, lane);
      const u32 row = row_of(tile, 16 * j + lane % 16), first = part * PANEL_WIDTH + 16 * j;
      auto residual_of = [&](int patch) { return ResidualPatch(panel + RESIDUAL_AT, 16 * patch, row, warp, lane).load(); };
      float added[8], samples[4] = {}, results[8];
      if (HAS_RESIDUAL && (j == 0 || !LOADS_AHEAD)) residual = residual_of(j);
      widen(added, residual);
      if (HAS_RESIDUAL && LOADS_AHEAD && j + 1 < PATCHES) residual = residual_of(j + 1);
      if (SAMPLE_SCALES)
        asm volatile("ld.shared.v2.f32 {%0,%1}, [%4]; ld.shared.v2.f32 {%2,%3}, [%4 + 32];"
                     : "=&f"(samples[0]), "=&f"(samples[1]), "=&f"(samples[2]), "=&f"(samples[3])
                     : "r"(shared.samples(team) + 4 * first + lane % 4 * 8)
                     : "memory");
#pragma unroll
      for (int i = 0; i < 8; i++)
        results[i] = terms[i % 2](sums[first / 2 + i / 4 * 4 + i % 2 * 2 + i / 2 % 2], samples[i / 2], HAS_RESIDUAL, added[i]);
      YPatch(panel, 16 * j, row, warp, lane).store(rounded(results, a.layer.activation));
    }
  }

  __device__ void write(u32 unit, Tile tile, const Sum (&sums)[STACK][WIDTH / 2], const LoadedTerms& loaded) {
    const Terms own = loaded.folded(a.layer.bias_is_float);
    if (SAMPLE_SCALES) await_copies(), team_sync<TEAMS>(team);
    Terms terms[2];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++, slots.advance()) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (round % PARTS) continue;
        auto of_row = [&](float term) { return __shfl_sync(ALL_LANES, term, round / PARTS * 16 + threadIdx.x % 32 / 4 * 2 + i); };
        terms[i] = {of_row(own.product), of_row(own.bias), HAS_RESIDUAL ? of_row(own.residual) : 0.f,
                    SMOOTH_ACTIVATION && Y_TYPE >= INT8 ? of_row(own.output) : 1.f};
      }
      if (HAS_RESIDUAL) {
        barrier_wait_or_fault(landed(slots.stage), slots.parity);
      } else if (SLOTS == 1) {
        if (leads()) stores_await_read();
        team_sync<TEAMS>(team);
      }
      fill(tile, sums[round / PARTS], terms, round % PARTS);
      publish_to_tma();
      if constexpr (!HAS_RESIDUAL && SLOTS > 1)  // The next slot is free once the team has met.
        if (leads()) stores_await_read<SLOTS - 2>();
      team_sync<TEAMS>(team);
      if (!leads()) continue;
      const Tile corner = corner_of(tile, round);
#pragma unroll
      for (int i = 0; i < YPatch::BOXES; i++)
        store_box(a.y_map, y_panel(slots.stage) + i * YPatch::BOX_BYTES, corner.row + 32 * i, corner.start);
      stores_commit();
      if (HAS_RESIDUAL) {
        stores_await_read<SLOTS - RESIDUALS_AHEAD>();
        request_residual(unit, round + RESIDUALS_AHEAD, (slots.stage + RESIDUALS_AHEAD) % SLOTS);
      }
    }
  }
};
