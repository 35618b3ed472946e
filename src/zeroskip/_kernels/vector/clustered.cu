// The vector-wise product for a few tokens and long vectors, on Hopper. x, y and the residual may have any strides.
//
// Such a layer has too few groups to fill a GPU, so a cluster of blocks shares out each group's kept columns. A
// block then streams one contiguous run of the weight through a ring of STAGES, and no input is gathered twice.
// Each warp has 16 rows by 8 TILES tokens. At the end it sends its sums to the block that writes those rows.
//
// Constants: LENGTH (V), TILES, STAGES. Every tensor has fewer than 2^30 elements.
#include "groups.cuh"
#include "streaming.cuh"
#include "tma.cuh"
#include "warp.cuh"

// Written by clustered.py.
struct ClusterArguments : Arguments {
  Streaming streaming;
  int splits;  // the blocks of a cluster, which divide the warps of one
};

constexpr int WARPS = LENGTH / 16, THREADS = 32 * WARPS, WIDTH = 8 * TILES;
// A stage holds DEPTH columns. Inputs are gathered a column for each thread, which lasts for several turns.
constexpr int DEPTH = 64, GATHER_TURNS = THREADS / DEPTH;
// Eight lines spread over all banks: those of values by a swizzle, and those of x by an odd pitch.
constexpr int VALUE_PITCH = 2 * LENGTH, X_PITCH = 2 * THREADS + 16, STAGE_BYTES = DEPTH * VALUE_PITCH;
constexpr int X_AT = STAGES * STAGE_BYTES, SUMS_AT = X_AT + WIDTH * X_PITCH;
constexpr int WARP_SUM_BYTES = 16 * WIDTH * 4, BARRIER_AT = SUMS_AT + WARPS * WARP_SUM_BYTES;

INLINE void copy_values(const Element* values, int count, int turn, u32 stage, u64 policy) {
  constexpr int PIECES = LENGTH / 8;
#pragma unroll
  for (int first = 0; first < DEPTH; first += THREADS / PIECES) {
    const int line = first + threadIdx.x / PIECES, piece = threadIdx.x % PIECES, k = turn * DEPTH + line;
    if (turn * DEPTH < count)
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(stage + line * VALUE_PITCH + 16 * (piece ^ line % 8)),
                   "l"(values + k * LENGTH + 8 * piece), "r"(k < count ? 16 : 0), "l"(policy)
                   : "memory");
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

INLINE void gather(u32 (&inputs)[WIDTH], const Arguments& a, int column) {
#pragma unroll
  for (int n = 0; n < WIDTH; n++)
    inputs[n] = element_or_zero(a.operands.x, column * (int)a.layer.x.channel + n * (int)a.layer.x.batch,
                                column >= 0 && n < a.layer.positions);
}

INLINE void add_products(float (&sums)[TILES][4], u32 values, u32 x) {
  const int lane = threadIdx.x % 32, piece = (threadIdx.x / 32 * 2 + lane / 8 % 2) ^ lane % 8;
#pragma unroll
  for (int k = 0; k < DEPTH; k += 32) {
    u32 weights[2][4], inputs[4];
#pragma unroll
    for (int half = 0; half < 2; half++)
      load_transposed(weights[half], values + (k + 16 * half + lane / 16 * 8 + lane % 8) * VALUE_PITCH + 16 * piece);
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      load_matrices(inputs, x + (8 * t + lane % 8) * X_PITCH + 2 * k + lane / 8 * 16);
      multiply(sums[t], weights[0], inputs[0], inputs[1]);
      multiply(sums[t], weights[1], inputs[2], inputs[3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ ClusterArguments a) {
  extern __shared__ __align__(128) char memory[];
  const u32 stages = shared_address(memory);
  const Layer& layer = a.layer;
  const int warp = warp_index(), lane = threadIdx.x % 32, group = blockIdx.x / a.splits, split = blockIdx.x % a.splits;
  if (a.splits > 1) {
    if (threadIdx.x == 0) {
      barrier_init(stages + BARRIER_AT, 1);
      barrier_expect(stages + BARRIER_AT, (WARPS - WARPS / a.splits) * WARP_SUM_BYTES);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  const u64 policy = a.streaming.cache_policy();
  Span span = span_of(a, group);
  const int share = (span.count + a.splits - 1) / a.splits;
  span.first += split * share, span.count = max(0, min(share, span.count - split * share));
  const Element* values = a.values + span.first * LENGTH;
  const int turns = (span.count + DEPTH - 1) / DEPTH, handover = a.streaming.handover_turn(turns);
  int column = column_of(a, span, threadIdx.x), next_column = column_of(a, span, THREADS + threadIdx.x);
  const int rows[2] = {__ldg(a.rows + group * LENGTH + 16 * warp + lane / 4), __ldg(a.rows + group * LENGTH + 16 * warp + lane / 4 + 8)};
#pragma unroll
  for (int turn = 0; turn < STAGES - 1; turn++) copy_values(values, span.count, turn, stages + turn * STAGE_BYTES, policy);
  if (a.splits > 1) asm volatile("barrier.cluster.wait;" ::: "memory");  // Every block can now be sent sums.
  if (handover < 0) let_next_kernel_start();
  await_previous_kernel_only();

  u32 inputs[WIDTH], residuals[TILES][4];
  gather(inputs, a, column);
  const bool writes = warp % a.splits == split;
  auto token_of = [&](int t, int e) { return 8 * t + lane % 4 * 2 + e % 2; };
  auto exists = [&](int t, int e) { return writes && rows[e / 2] >= 0 && token_of(t, e) < layer.positions; };
  auto offset_in = [&](const Strides& strides, int t, int e) { return token_of(t, e) * (int)strides.batch + rows[e / 2] * (int)strides.channel; };
#pragma unroll
  for (int i = 0; i < 4 * TILES; i++)
    residuals[i / 4][i % 4] = element_or_zero(a.operands.residual, offset_in(layer.residual, i / 4, i % 4), a.operands.residual && exists(i / 4, i % 4));
  const LoadedAffine affines[2] = {load_affine(a.operands, layer.bias_is_float, max(rows[0], 0)),
                                   load_affine(a.operands, layer.bias_is_float, max(rows[1], 0))};

  float sums[TILES][4] = {};
  u32 spare = stages + (STAGES - 1) * STAGE_BYTES;
  Ring<STAGES> ring;
#pragma unroll 1
  for (int turn = 0; turn < turns; turn++, ring.advance()) {
    if (turn == handover) let_next_kernel_start();
    if (turn % GATHER_TURNS == 0) {
      __syncthreads();
#pragma unroll
      for (int n = 0; n < WIDTH; n++) *(Element*)(memory + X_AT + n * X_PITCH + 2 * threadIdx.x) = inputs[n];
      gather(inputs, a, next_column);
      next_column = column_of(a, span, turn * DEPTH + 2 * THREADS + threadIdx.x);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    copy_values(values, span.count, turn + STAGES - 1, spare, policy);
    spare = stages + ring.stage * STAGE_BYTES;
    add_products(sums, spare, stages + X_AT + turn % GATHER_TURNS * 2 * DEPTH);
  }

  // A block receives [its warps that write, splits, TILES, lanes] fours of sums.
  const u32 received = stages + SUMS_AT + (warp - warp % a.splits) * WARP_SUM_BYTES + 16 * lane;
  if (!writes) {
#pragma unroll
    for (int t = 0; t < TILES; t++) send_four(warp % a.splits, received + split * WARP_SUM_BYTES + 512 * t, sums[t], stages + BARRIER_AT);
    return;
  }
  if (a.splits > 1) barrier_wait(stages + BARRIER_AT, 0);
#pragma unroll 1
  for (int other = 0; other < a.splits; other++)
#pragma unroll
    for (int t = 0; t < TILES; t++)
      if (other != split) add_four(sums[t], received + other * WARP_SUM_BYTES + 512 * t);
#pragma unroll
  for (int t = 0; t < TILES; t++) {
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const float value = affines[e / 2].widened(layer.bias_is_float)(sums[t][e]) + to_float((Element)residuals[t][e]);
      if (exists(t, e)) a.operands.y[offset_in(layer.y, t, e)] = to_element(activate(value, layer.activation));
    }
  }
}
