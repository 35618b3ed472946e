// The 2:4 or dense product on Hopper (wgmma). Each block works through many tiles of ROWS x WIDTH sums.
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
//   BOXES      channels-last, a step's channels of one tap at a time. TMA supplies the padding.
//   SLIDING    the same for a filter three wide. Lines of the image lie end to end with one zero between
//              them, so one load serves three taps, read 0, 1 and 2 pixels along. Each line costs one sum.
//   GATHERED   feature-major, the rows that a table of columns names. This is how V:2:M skips columns.
//              It is for half precision only.
//
// Other constants: STAGES, BLOCKS (resident on a multiprocessor), those of weight.cuh and of the two epilogues.
#include "warpgroup_loads.cuh"
#include "warpgroup_products.cuh"
#if HAS_SCALES
#include "warpgroup_scaled_output.cuh"
#else
#include "warpgroup_output.cuh"
#endif

// More sums than this need the producer's registers, which only a whole warpgroup can give up.
constexpr bool MOVES_REGISTERS = STACK * WIDTH > 256;
constexpr int PRODUCER_THREADS = MOVES_REGISTERS || INPUT == GATHERED ? 128 : 32;
constexpr int PRODUCER_REGISTERS = INPUT == GATHERED ? 56 : STACK * WIDTH > 400 ? 24 : 40;

INLINE void release(Shared shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (lane < PAIR) PAIR > 1 ? barrier_arrive_in(lane, shared.empty(stage)) : barrier_arrive(shared.empty(stage));
}

INLINE void consume(const Arguments& a, Shared shared) {
  const int team = warp_index() / 4, warp = warp_index() % 4, first_row = team * STACK * 64;
  Output output = {a, shared, team, warp};
  if (output.leads()) prefetch_map(a.y_map);
  Tile tile = tile_of(a, first_unit());
  await_previous_kernel();
  output.start();

  Ring<STAGES> ring;
  Ring<X_STAGES> x_ring;
  u32 slide = 0;
  Sum sums[STACK][WIDTH / 2];
  for (u32 unit = first_unit(); unit < a.units; tile = tile_of(a, unit += unit_stride())) {
    const auto loaded = output.begin(tile);

    auto start_step = [&](Registers& registers, int add) {
      barrier_wait_or_fault(shared.full(ring.stage), ring.parity);
      registers.load(shared, ring.stage, first_row + warp * 16);
      const u64 values = matrix_of_rows<STEP_VALUES>(shared.values(ring.stage) + first_row * STEP_VALUES);
      const u32 x = shared.x(INPUT == SLIDING ? x_ring.stage : ring.stage) + slide * STEP_BYTES;
      products_begin();
      multiply_step(sums, values, INPUT == GATHERED ? swizzled_matrix(x, 8192) : matrix_of_rows<X_ROW_BYTES>(x), registers, add);
      products_commit();
      if (INPUT == SLIDING && ++slide == 3) slide = 0, x_ring.advance();
      const u32 stage = ring.stage;
      ring.advance(used_stages(a));
      return stage;
    };
#if STACK * WIDTH < 384 || !SPARSE  // With registers to spare, a step starts before the one before it ends.
    Registers even, odd;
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
      Registers registers;
      const u32 stage = start_step(registers, step);
      products_await<0>();
      release(shared, stage);
    }
#endif
#pragma unroll
    for (int i = 0; i < STACK; i++) pin(sums[i]);
    output.write(unit, tile, sums, loaded);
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
  }
  if (threadIdx.x < TEAMS * SLOTS) barrier_init(shared.residual_landed(threadIdx.x), 1);
  if (threadIdx.x < 32) publish_to_tma();
  PAIR > 1 ? cluster_sync() : __syncthreads();

  // A block of a pair stays until the other has no more use for its barriers.
  if (warp_index() < 4 * TEAMS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(252 - PRODUCER_REGISTERS / 2));
    consume(a, shared);
    if (PAIR > 1) cluster_sync();
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (INPUT == GATHERED)
      produce_by_gathering(a, shared);
    else if (warp_index() == 4 * TEAMS && is_elected())
      produce_by_tma(a, shared);
    if (PAIR > 1) cluster_sync();
  }
}
