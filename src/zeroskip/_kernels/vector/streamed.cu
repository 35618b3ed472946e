// The product of short vectors (V = 2 to 32) on Hopper, for feature-major tensors in whole 16-byte runs.
//
// Short vectors reuse too little of x to gather it from L2 for each group. So a band of GROUPS groups shares
// one pass of x through shared memory, and each gathers from there. The product is transposed, as in CLASP:
// positions are its long side. schedule.py has ordered the columns so that every group does PRODUCTS
// products in every stage, and no gather meets a bank conflict.
//
// band_loads.cuh fills the stages. A stage's weights are followed by the rows to gather. Each of the TEAMS warpgroups of
// consumers has 64 positions by all the band's rows of sums.
//
// Other constants: LENGTH (V, at least 8), BLOCKS (resident on a multiprocessor).
#include "band_loads.cuh"
#include "plain_matrix.cuh"
#include "warp.cuh"

constexpr int ROWS = GROUPS * LENGTH, ROW_BYTES = 2 * TILE;
constexpr int GATHERS = GROUPS * PRODUCTS, BATCH = GATHERS > 16 ? 8 : GATHERS / 2;
constexpr int X_BYTES = (DEPTH + 8) * ROW_BYTES;  // The last eight rows stay zero.
constexpr int VALUE_BYTES = GATHERS * LENGTH * 32, WEIGHT_BYTES = VALUE_BYTES + 16 * GATHERS;
// A row of a patch has the first four sums of each run, a gap, and the last four. No access then has a conflict.
constexpr int SECOND_HALVES = 32 + 4, PATCH_PITCH = SECOND_HALVES + 32, PATCH_BYTES = 32 * PATCH_PITCH * 4;
constexpr int STAGE_BYTES = X_BYTES + WEIGHT_BYTES, PATCHES_AT = STAGES * STAGE_BYTES;
constexpr int FULL_AT = PATCHES_AT + TEAMS * PATCH_BYTES, EMPTY_AT = FULL_AT + 8 * STAGES;
constexpr bool MOVES_REGISTERS = TEAMS == 2 && ROWS > 128;
static_assert(STAGE_BYTES % 128 == 0 && DEPTH <= 128 && GATHERS % 8 == 0);

struct Stages {
  static constexpr int BYTES = STAGE_BYTES, WEIGHTS = X_BYTES, FULL = FULL_AT, EMPTY = EMPTY_AT;
  static constexpr bool CLEARS_UNUSED = false;
  INLINE u32 offset(u32 row, u32 piece) { return row * ROW_BYTES + (piece ^ row % 8) * 16; }
};

// sums[64, N] += x[64, 16] weights[16, N], with x in registers.
#define DEFINE_TRANSPOSED_MULTIPLY(N, COUNT, X, WEIGHTS)                                                  \
  INLINE void multiply(float (&sums)[COUNT], const u32 (&x)[4], u64 weights) {                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." PTX_TYPE "." PTX_TYPE " {" SUMS_##COUNT \
                 "}, {" X "}, " WEIGHTS ", 1, 1, 1, 0;"                                                   \
                 : BIND_##COUNT(sums)                                                                     \
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "l"(weights));                             \
  }
DEFINE_TRANSPOSED_MULTIPLY(8, 4, "%4,%5,%6,%7", "%8")
DEFINE_TRANSPOSED_MULTIPLY(16, 8, "%8,%9,%10,%11", "%12")
DEFINE_TRANSPOSED_MULTIPLY(32, 16, "%16,%17,%18,%19", "%20")

typedef float Sums[GROUPS][LENGTH / 2];

// One batch is gathered while the one before it is multiplied.
INLINE void multiply_tile(Sums& sums, const Tile& tile, char* memory, u32 shared, Ring<STAGES>& ring) {
  const u32 lane = threadIdx.x % 32, piece = 2 * warp_index() + lane / 8 % 2;
  u32 own_piece = shared + lane % 8 * ROW_BYTES + (piece ^ lane % 8) * 16;
  asm("" : "+r"(own_piece));  // Or each gather puts it together again.
  const u32 own_rows = X_BYTES + VALUE_BYTES + (lane / 16 * 8 + lane % 8) * GATHERS;
  u32 x[2][BATCH][4], previous = 0;
#pragma unroll 1
  for (int stage = 0; stage < tile.stages; stage++, previous = ring.stage, ring.advance()) {
    const u32 at = ring.stage * STAGE_BYTES;
    barrier_wait_or_fault(shared + FULL_AT + 8 * ring.stage, ring.parity);
    struct alignas(GATHERS % 16 ? 8 : 16) Rows {
      u32 words[GATHERS / 4];
    };
    const Rows rows = *(const Rows*)(memory + at + own_rows);
    const u64 weights = plain_matrix(shared + at + X_BYTES);
#pragma unroll
    for (int first = 0; first < GATHERS; first += BATCH) {
      u32(&batch)[BATCH][4] = x[first / BATCH % 2];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const u32 row = __byte_perm(rows.words[(first + i) / 4], 0, 0x4440 + (first + i) % 4);
        load_transposed(batch[i], own_piece + at + row * ROW_BYTES);
      }
      products_begin();
#pragma unroll
      for (int i = 0; i < BATCH; i++) multiply(sums[(first + i) % GROUPS], batch[i], weights + (first + i) * LENGTH * 2);
      products_commit();
      products_await<1>();
      if (first == 0 && stage > 0) barrier_arrive(shared + EMPTY_AT + 8 * previous);
    }
  }
  products_await<0>();
  barrier_arrive(shared + EMPTY_AT + 8 * previous);
#pragma unroll
  for (int g = 0; g < GROUPS; g++) pin(sums[g]);
}

// A team turns its sums through a patch, 32 rows at a time. In each pass a warp then stores 4 rows of 16.
struct Output {
  static constexpr int PASSES = ROWS / 16, HELD = (PASSES + 7) / 8;
  int rows[HELD];  // Each lane holds some of its warp's rows.
  LoadedAffine affines[HELD];

  __device__ Output(const Arguments& a, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int slot = (i * 8 + threadIdx.x % 32 / 4) * 16 + warp_index() % 4 * 4 + threadIdx.x % 4;
      rows[i] = __ldg(a.rows + tile.band * ROWS + slot % ROWS);
    }
  }

  __device__ void load_affines(const Arguments& a) {
#pragma unroll
    for (int i = 0; i < HELD; i++) affines[i] = load_affine(a.operands, a.layer.bias_is_float, max(0, rows[i]));
  }

  template <typename T>
  __device__ T in_pass(int pass, T held) const {
    return __shfl_sync(ALL_LANES, held, pass % 8 * 4 + threadIdx.x % 32 / 8);
  }

  __device__ void write(const Arguments& a, const Sums& sums, float* patch, int start) const {
    const Layer& layer = a.layer;
    const int lane = threadIdx.x % 32, team = warp_index() / 4, warp = warp_index() % 4, n = start + team * 64 + lane % 8 * 8;
#pragma unroll
    for (int first = 0; first < PASSES; first += 2) {
      int pass_rows[2];
      alignas(16) u32 pairs[2][4] = {};
#pragma unroll
      for (int p = 0; p < 2; p++) {
        pass_rows[p] = in_pass(first + p, rows[first / 8]) | (n < layer.positions ? 0 : -1);
        if (a.operands.residual && pass_rows[p] >= 0)
          *(uint4*)pairs[p] = *(const uint4*)(a.operands.residual + pass_rows[p] * (int)layer.residual.channel + n);
      }
      team_sync<TEAMS>(team);
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const int sum = first * 8 + i, row = i / 4 * 8 + lane % 4 * 2 + i % 2;
        const int place = lane / 16 * SECOND_HALVES + (2 * warp + i / 2 % 2) * 4 + lane / 4 % 4;
        patch[row * PATCH_PITCH + place] = sums[sum / (LENGTH / 2)][sum % (LENGTH / 2)];
      }
      team_sync<TEAMS>(team);
      const Affine own = affines[first / 8].widened(layer.bias_is_float);
#pragma unroll
      for (int p = 0; p < 2; p++) {
        const Affine affine = {in_pass(first + p, own.scale), in_pass(first + p, own.bias)};
        const float4* line = (const float4*)(patch + (p * 16 + warp * 4 + lane / 8) * PATCH_PITCH) + lane % 8;
        const float4 low = line[0], high = line[SECOND_HALVES / 4];
        const float run[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
          pairs[p][i] = activated_pair(affine(run[2 * i]) + low_of(pairs[p][i]),
                                       affine(run[2 * i + 1]) + high_of(pairs[p][i]), layer.activation);
        if (pass_rows[p] >= 0) *(uint4*)(a.operands.y + pass_rows[p] * (int)layer.y.channel + n) = *(const uint4*)pairs[p];
      }
    }
  }
};

INLINE void consume(const Arguments& a, char* memory, u32 shared) {
  Ring<STAGES> ring;
  Tile tile = tile_in_round(a, 0);
  for (u32 round = 1; tile.stages; tile = tile_in_round(a, round++)) {
    Output output(a, tile);
    if (round == 1) await_previous_kernel();
    output.load_affines(a);
    Sums sums = {};
    multiply_tile(sums, tile, memory, shared, ring);
    output.write(a, sums, (float*)(memory + PATCHES_AT + warp_index() / 4 * PATCH_BYTES), tile.start);
  }
}

extern "C" __global__ void __launch_bounds__(128 * (TEAMS + PRODUCERS), BLOCKS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  const u32 shared = __shfl_sync(ALL_LANES, shared_address(memory), 0);
  if (threadIdx.x < STAGES) {
    barrier_init(shared + FULL_AT + 8 * threadIdx.x, 129);
    barrier_init(shared + EMPTY_AT + 8 * threadIdx.x, 128 * TEAMS);
    publish_to_tma();
  }
  if (threadIdx.x < 8 * PIECES)
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) ((uint4*)(memory + stage * STAGE_BYTES + DEPTH * ROW_BYTES))[threadIdx.x] = {};
  __syncthreads();
  if (warp_index() < 4 * TEAMS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(PRODUCERS == 1 ? 232 : 208));
    consume(a, memory, shared);
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCERS == 1 ? 40 : 48));
    produce<Stages>(a, shared);
  }
}
