// The 2:4 product on Hopper (wgmma.sp). Each block works through many tiles of ROWS x WIDTH sums.
//
//   producer   fills a ring of stages, each with one step of values, codes and x. It runs ahead into the
//              next tile.
//   consumers  TEAMS warpgroups, each with a STACK of 64 x WIDTH sums.
//
//   full[s]    producer -> consumers: stage s has landed
//   empty[s]   consumer warps of both blocks of a pair -> producer: stage s has been read
//
// At twice the dense rate, the product is bound by the bytes that reach and leave shared memory. So
// a PAIR of blocks can share each load of the weights, and x comes in three ways (INPUT):
//
//   BOXES      channels-last, 64 channels of one tap at a time. TMA supplies the padding.
//   SLIDING    the same for a filter three wide. Lines of the image lie end to end with one zero between
//              them, so one load serves three taps, read 0, 1 and 2 pixels along. Each line costs one sum.
//   GATHERED   feature-major, the rows that a table of columns names. This is how V:2:M skips columns.
//
// Other constants: STAGES, BLOCKS (resident on a multiprocessor), FEATURE_MAJOR_Y, PANEL_WIDTH.
#include "warpgroup_loads.cuh"
#include "warpgroup_output.cuh"

// More sums than this need the producer's registers, which only a whole warpgroup can give up.
constexpr bool MOVES_REGISTERS = STACK * WIDTH > 256;
constexpr int PRODUCER_THREADS = MOVES_REGISTERS || INPUT == GATHERED ? 128 : 32;

#define SUMS_52 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51"
#define SUMS_88 SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_100 SUMS_96 ",%96,%97,%98,%99"
#define BIND_52(d) BIND_32(d), BIND_16(d + 32), BIND_4(d + 48)
#define BIND_88(d) BIND_64(d), BIND_16(d + 64), BIND_8(d + 80)
#define BIND_100(d) BIND_96(d), BIND_4(d + 96)

// sums[64, N] (+)= values[64, 16 of 32] x[32, N], for one HALF of a step.
#define DEFINE_SPARSE_MULTIPLY(N, COUNT, VALUES, X, METADATA, ADD, SELECTOR, TRANSPOSED)                  \
  template <int HALF>                                                                                     \
  INLINE void multiply_sparse(float (&sums)[COUNT], u64 values, u64 x, u32 metadata, int add) {           \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                            \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." PTX_TYPE "." PTX_TYPE               \
                 " {" SUMS_##COUNT "}, %" #VALUES ", %" #X ", %" #METADATA ", %" #SELECTOR                \
                 ", p, 1, 1, 0, %" #TRANSPOSED ";}"                                                       \
                 : BIND_##COUNT(sums)                                                                     \
                 : "l"(values), "l"(x), "r"(metadata), "r"(add), "n"(HALF), "n"((int)(INPUT == GATHERED))); \
  }
DEFINE_SPARSE_MULTIPLY(16, 8, 8, 9, 10, 11, 12, 13)
DEFINE_SPARSE_MULTIPLY(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_SPARSE_MULTIPLY(104, 52, 52, 53, 54, 55, 56, 57)
DEFINE_SPARSE_MULTIPLY(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_SPARSE_MULTIPLY(176, 88, 88, 89, 90, 91, 92, 93)
DEFINE_SPARSE_MULTIPLY(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_SPARSE_MULTIPLY(200, 100, 100, 101, 102, 103, 104, 105)
DEFINE_SPARSE_MULTIPLY(256, 128, 128, 129, 130, 131, 132, 133)

// Rows of 64 bytes under the 64-byte swizzle.
INLINE u64 value_matrix(u32 address) { return (address & 0x3FFFF) >> 4 | 1 << 16 | (u64)(512 >> 4) << 32 | 2ull << 62; }

INLINE void release(Shared shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (lane < PAIR) PAIR > 1 ? barrier_arrive_in(lane, shared.empty(stage)) : barrier_arrive(shared.empty(stage));
}

INLINE void consume(const Arguments& a, Shared shared) {
  constexpr int HALF_OF_X = (INPUT == GATHERED ? 32 * 128 : 64) / 16;
  const int team = warp_index() / 4, warp = warp_index() % 4, first_row = team * STACK * 64;
  Output output = {a, shared, team, warp};
  if (output.leads()) prefetch_map(a.y_map);
  Tile tile = tile_of(a, first_unit());
  await_previous_kernel();

  Ring<STAGES> ring;
  Ring<X_STAGES> x_ring;
  u32 slide = 0;
  float sums[STACK][WIDTH / 2];
  for (u32 unit = first_unit(); unit < a.units; tile = tile_of(a, unit += unit_stride())) {
    if (a.operands.residual) output.request_residual(tile, 0);
    LoadedAffine affines[STACK][2];
#pragma unroll
    for (int i = 0; i < 2 * STACK; i++) {
      const int row = tile.row + first_row + i / 2 * 64 + warp * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
      affines[i / 2][i % 2] = load_affine(a.operands, a.layer.bias_is_float, min(row, a.weight.rows - 1));
    }

    auto start_step = [&](u32 (&metadata)[STACK], int add) {
      barrier_wait_or_fault(shared.full(ring.stage), ring.parity);
#pragma unroll
      for (int i = 0; i < STACK; i++)
        metadata[i] = load_metadata(shared.codes(ring.stage) + (first_row + i * 64 + warp * 16) * 8);
      const u64 values = value_matrix(shared.values(ring.stage) + first_row * 64);
      const u64 x = swizzled_matrix(shared.x(INPUT == SLIDING ? x_ring.stage : ring.stage) + slide * 128, 8192);
      products_begin();
#pragma unroll
      for (int i = 0; i < STACK; i++) multiply_sparse<0>(sums[i], values + i * 256, x, metadata[i], add);
#pragma unroll
      for (int i = 0; i < STACK; i++) multiply_sparse<1>(sums[i], values + i * 256 + 2, x + HALF_OF_X, metadata[i], 1);
      products_commit();
      if (INPUT == SLIDING && ++slide == 3) slide = 0, x_ring.advance();
      const u32 stage = ring.stage;
      ring.advance();
      return stage;
    };
#if STACK * WIDTH < 384  // With registers to spare, a step starts before the one before it ends.
    u32 even[STACK], odd[STACK];
    u32 previous = start_step(even, 0);
#pragma unroll 1
    for (int step = 1; step < a.weight.steps; step += 2) {
      u32 stage = start_step(odd, 1);
      products_await<1>();
      release(shared, previous);
      previous = stage;
      if (step + 1 == a.weight.steps) break;
      stage = start_step(even, 1);
      products_await<1>();
      release(shared, previous);
      previous = stage;
    }
    products_await<0>();
    release(shared, previous);
#else
#pragma unroll 1
    for (int step = 0; step < a.weight.steps; step++) {
      u32 metadata[STACK];
      const u32 stage = start_step(metadata, step);
      products_await<0>();
      release(shared, stage);
    }
#endif
#pragma unroll
    for (int i = 0; i < STACK; i++) pin(sums[i]);
    output.write(tile, sums, affines);
  }
  if (output.leads()) stores_await_read();
}

extern "C" __global__ void __launch_bounds__(128 * TEAMS + PRODUCER_THREADS, BLOCKS)
#if PAIR > 1
    __cluster_dims__(2, 1, 1)
#endif
        kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared = {__shfl_sync(ALL_LANES, shared_address(memory), 0)};
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full(threadIdx.x), INPUT == GATHERED ? 129 : 1);
    barrier_init(shared.empty(threadIdx.x), 4 * TEAMS * PAIR);
    if (threadIdx.x < TEAMS) barrier_init(shared.residual_landed(threadIdx.x), 1);
    publish_to_tma();
  }
  PAIR > 1 ? cluster_sync() : __syncthreads();

  // A block of a pair stays until the other has no more use for its barriers.
  if (warp_index() < 4 * TEAMS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(INPUT == GATHERED ? 224 : 232));
    consume(a, shared);
    if (PAIR > 1) cluster_sync();
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(INPUT == GATHERED ? 56 : 40));
    if (INPUT == GATHERED)
      produce_by_gathering(a, shared);
    else if (warp_index() == 4 * TEAMS && is_elected())
      produce_by_tma(a, shared);
    if (PAIR > 1) cluster_sync();
  }
}
