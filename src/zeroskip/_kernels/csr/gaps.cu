// A linear layer on one token, from rows of values and the gaps between their columns. It is bound by
// reading them: 4 or 8 bits of index for each nonzero, straight into registers.
//
// A warp takes a row at a time, and each lane a stretch of adjacent nonzeros, eight at a step. x lies in
// shared memory as floats, with each 32nd of its columns in one bank, so that lanes seldom meet:
//
//     address = column % depth * 128 + column / depth * 4
//
// Constants: GAP_BITS, and STEPS, which a lane loads at once.
#include "unstructured.cuh"

// An octet is eight nonzeros. Octet i of a row belongs to lane i % 32.
struct Arguments {
  Operands operands;
  const uint4* values;
  const u32* gaps;     // from the column before, and zero for a lane's first
  const u16* origins;  // [rows, 32]: the address of each lane's first input, over 4
  const int* starts;   // [rows + 1], in octets
  Layer layer;
  int rows, depth, x_is_in_runs;
};

constexpr int VALUE_RUNS = 8 / RUN, GAP_WORDS = GAP_BITS / 4;

// Up to STEPS steps of one row.
struct Batch {
  uint4 values[STEPS][VALUE_RUNS];
  u32 gaps[STEPS][GAP_WORDS];
  u32 origin;
  int turn, octets;  // the warp's row, and what was left of it
  bool opens_row;
};

INLINE void stage_input(const Arguments& a, float* inputs) {
  const int columns = a.layer.group_channels;
  for (int i = threadIdx.x; i < a.depth / RUN * 32; i += blockDim.x) {
    const int column = i % 32 * a.depth + i / 32 * RUN;
    float run[RUN] = {};
    if (a.x_is_in_runs) {
      if (column < columns) widen(run, *(const uint4*)(a.operands.x + column));
    } else {
#pragma unroll
      for (int j = 0; j < RUN; j++)
        run[j] = from_bits(bits_or_zero(a.operands.x + (column + j) * a.layer.x.channel, column + j >= columns));
    }
#pragma unroll
    for (int j = 0; j < RUN; j++) inputs[(i / 32 * RUN + j) * 32 + i % 32] = run[j];
  }
}

extern "C" __global__ void __launch_bounds__(512, 2) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) float inputs[];
  const int lane = threadIdx.x % 32, all_warps = gridDim.x * (blockDim.x / 32);
  const int first_row = warp_index() * gridDim.x + blockIdx.x;
  // Lane i looks after the warp's row number i.
  const int own_row = first_row + lane * all_warps;
  const int own_start = __ldg(a.starts + min(own_row, a.rows)), own_end = __ldg(a.starts + min(own_row + 1, a.rows));
  const int turns = __popc(__ballot_sync(ALL_LANES, own_row < a.rows));

  int turn = -1, next = 0, end = 0;
  auto load = [&](Batch& batch) {
    batch.opens_row = next >= end;
    if (batch.opens_row) {
      turn++;
      next = __shfl_sync(ALL_LANES, own_start, turn), end = turn < turns ? __shfl_sync(ALL_LANES, own_end, turn) : next;
    }
    batch.turn = turn, batch.octets = end - next;
    batch.origin = __ldg(a.origins + min(first_row + turn * all_warps, a.rows - 1) * 32ll + lane);
    const uint4* const values = a.values + (i64)(next + lane) * VALUE_RUNS;
    const u32* const gaps = a.gaps + (i64)(next + lane) * GAP_WORDS;
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      if (32 * step + lane < batch.octets) {
#pragma unroll
        for (int i = 0; i < VALUE_RUNS; i++) batch.values[step][i] = __ldcs(values + 32 * step * VALUE_RUNS + i);
#if GAP_BITS == 4
        batch.gaps[step][0] = __ldcs(gaps + 32 * step);
#else
        const uint2 both = __ldcs((const uint2*)gaps + 32 * step);
        batch.gaps[step][0] = both.x, batch.gaps[step][1] = both.y;
#endif
      }
    next += 32 * STEPS;
  };

  const u32 base = shared_address(inputs), limit = base + 128 * a.depth, wrap = 128 * a.depth - 4;
  u32 address = base;
  float sums[2] = {}, own_sum = 0.f;
  auto multiply = [&](const Batch& batch) {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      if (32 * step + lane < batch.octets) {
        float weights[VALUE_RUNS][RUN];
#pragma unroll
        for (int i = 0; i < VALUE_RUNS; i++) widen(weights[i], batch.values[step][i]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const u32 gaps = GAP_BITS == 4 ? batch.gaps[step][0] >> i % 2 * 4 & 0x0f0f0f0f : batch.gaps[step][i / 4 % GAP_WORDS];
          asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(address) : "r"(gaps), "r"(128u << 8 * (GAP_BITS == 4 ? i / 2 : i % 4)));
          if (address >= limit) address -= wrap;
          float input;
          asm volatile("ld.shared.f32 %0, [%1];" : "=f"(input) : "r"(address));
          sums[i % 2] = fmaf(weights[i / RUN][i % RUN], input, sums[i % 2]);
        }
      }
    if (batch.octets > 32 * STEPS) return;
    float sum = sums[0] + sums[1];
#pragma unroll
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane == batch.turn) own_sum = sum;
    sums[0] = sums[1] = 0.f;
  };

  Batch batch = {};
  load(batch);
  await_previous_kernel();
  stage_input(a, inputs);
  __syncthreads();
  while (batch.turn < turns) {
    if (batch.opens_row) address = base + 4 * batch.origin;
    multiply(batch);
    load(batch);
  }
  if (own_row < a.rows) write_one(a.operands, a.layer, {0, 0, 0}, own_row, own_sum);
}
