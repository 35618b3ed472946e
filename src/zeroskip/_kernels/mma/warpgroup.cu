// The 2:4 or dense product on Hopper (wgmma). Each block works through many tiles of ROWS x WIDTH sums.
//
//   producers  fill a ring of stages, each with one step of values, codes and x. They run ahead into the
//              next tile.
//   consumers  TEAMS warpgroups, each with a STACK of 64 x WIDTH sums. They share a tile, or with ALTERNATES
//              take every other one, so that one's epilogue hides behind the other's product.
//
//   full[s]    producers -> consumers: stage s has landed
//   empty[s]   consumer warps of both blocks of a pair -> producers: stage s has been read
//   turn[t]    the other team -> team t: it has started its tile's last step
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
// A layer of few tiles would leave most multiprocessors idle. So a cluster of SPLITS blocks can share out the steps
// of one tile, and add up through each other's shared memory.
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
constexpr int PRODUCER_THREADS = MOVES_REGISTERS || INPUT == GATHERED ? 128 : 64;
constexpr int PRODUCER_REGISTERS = INPUT == GATHERED ? 56 : STACK * WIDTH > 400 ? 24 : 40;

INLINE void release(Shared shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (lane < PAIR) PAIR > 1 ? barrier_arrive_in(lane, shared.empty(stage)) : barrier_arrive(shared.empty(stage));
}

template <int COUNT>
INLINE void skip(Ring<COUNT>& ring, u32 stages) {
  stages += ring.stage;
  ring.stage = stages % COUNT, ring.parity ^= stages / COUNT % 2;
}

// Leaves the slabs that this block owns with the sums of all blocks. False if the team has none.
INLINE bool add_splits(Sum (&sums)[STACK][WIDTH / 2], Shared shared, int team) {
  auto place = [&](int level, u32 sender) {
    const u32 slab = team * STACK + level, rank = (sender + SPLITS - 1 - slab % SPLITS) % SPLITS;
    return shared.sums(slab / SPLITS * (SPLITS - 1) + rank) + 16 * (threadIdx.x % 128);
  };
  if (SUMS_IN_RING) cluster_sync();
  bool owns_any = false;
#pragma unroll
  for (int level = 0; level < STACK; level++) {
    owns_any |= owns(team, level);
    if (owns(team, level)) continue;
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i += 4)
      send_four((team * STACK + level) % SPLITS, place(level, own_split()) + 512 * i, sums[level] + i, shared.sums_landed());
  }
  if (!owns_any) return await_copies(), false;
  barrier_wait_or_fault(shared.sums_landed(), 0);
#pragma unroll
  for (int level = 0; level < STACK; level++) {
#pragma unroll SUMS_IN_RING ? 1 : SPLITS
    for (int other = owns(team, level) ? 1 : SPLITS; other < SPLITS; other++)
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i += 4) add_four(sums[level] + i, place(level, (own_split() + other) % SPLITS) + 512 * i);
  }
  return true;
}

INLINE void consume(const Arguments& a, Shared shared) {
  const int team = warp_index() / 4, warp = warp_index() % 4, first_row = first_row_of(team), steps = step_count(a);
  Output output = {a, shared, team, warp};
  if (output.leads()) prefetch_map(a.y_map);
  Tile tile = tile_of(a, first_unit_of(team));
  int until_handover = a.streaming.handover_turn((a.units - first_unit() + unit_stride() - 1) / unit_stride() * steps);
  if (STREAMS && until_handover < 0) let_next_kernel_start();
  await_inputs();
  if (own_split() == 0) output.start();

  Ring<STAGES> ring;
  Ring<X_STAGES> x_ring;
  u32 slide = 0, turn_parity = team ^ 1;
  Sum sums[STACK][WIDTH / 2] = {};  // Left unset, they make NVRTC 12 wait for each product in turn.
  for (u32 unit = first_unit_of(team); unit < a.units; tile = tile_of(a, unit += team_stride())) {
    const auto loaded = output.begin(tile);
    if (keeps_weights(a)) barrier_wait_or_fault(shared.weights_landed(), 0);
    if (ALTERNATES) {
      if (unit != first_unit()) skip(ring, steps), skip(x_ring, steps / 3);
      barrier_wait_or_fault(shared.turn(team), turn_parity);
      turn_parity ^= 1;
    }

    auto start_step = [&](Registers& registers, int step) {
      if (STREAMS && until_handover-- == 0) let_next_kernel_start();
      const u32 stage = ring.stage, weights = keeps_weights(a) ? step : stage;
      barrier_wait_or_fault(shared.full(stage), ring.parity);
      const u32 x = shared.x(INPUT == SLIDING ? x_ring.stage : stage) + slide * STEP_BYTES;
      start_products(sums, registers, shared, weights, x, first_row, warp * 16, step);
      if (INPUT == SLIDING && ++slide == 3) slide = 0, x_ring.advance();
      ring.advance();
      return stage;
    };
#if STACK * WIDTH < 384 || !SPARSE || ALTERNATES  // With registers to spare, a step starts before the one before it ends.
    Registers even, odd;
    u32 previous = start_step(even, 0);
#pragma unroll 1
    for (int step = 1; step < steps; step += 2) {
      u32 stage = start_step(odd, step);
      products_await<1>();
      release(shared, previous);
      previous = stage;
      if (step + 1 == steps) break;
      stage = start_step(even, step + 1);
      products_await<1>();
      release(shared, previous);
      previous = stage;
    }
    if (ALTERNATES && threadIdx.x % 32 == 0) barrier_arrive(shared.turn(team ^ 1));
    products_await<0>();
    release(shared, previous);
#else
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      Registers registers;
      const u32 stage = start_step(registers, step);
      products_await<0>();
      release(shared, stage);
    }
#endif
#pragma unroll
    for (int i = 0; i < STACK; i++) pin(sums[i]);
    if (SPLITS > 1 && !add_splits(sums, shared, team)) return;
    output.write(unit, tile, sums, loaded);
    if (SPLITS > 1) break;  // Said, it frees the registers of the loop.
  }
  if (output.leads()) stores_await_read();
}

extern "C" __global__ void __launch_bounds__(128 * TEAMS + PRODUCER_THREADS, BLOCKS)
#if PAIR * SPLITS > 1
    __cluster_dims__(PAIR * SPLITS, 1, 1)
#endif
        kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared = {__shfl_sync(ALL_LANES, shared_address(memory), 0)};
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full(threadIdx.x), INPUT == GATHERED ? 129 : keeps_weights(a) ? 1 : 2);
    barrier_init(shared.empty(threadIdx.x), 4 * TILE_TEAMS * PAIR);
  }
  if (threadIdx.x < TEAMS * SLOTS) barrier_init(shared.residual_landed(threadIdx.x), 1);
  if (ALTERNATES && threadIdx.x < 2) barrier_init(shared.turn(threadIdx.x), 4);
  if (HAS_SCALES && threadIdx.x == 0) barrier_init(shared.weights_landed(), 1);
  if (SPLITS > 1 && threadIdx.x == 0) barrier_init(shared.sums_landed(), 1);
  if (threadIdx.x < 32) publish_to_tma();
  PAIR * SPLITS > 1 ? cluster_sync() : __syncthreads();
  if (SPLITS > 1 && threadIdx.x == 0)
    barrier_expect(shared.sums_landed(), (SLABS + SPLITS - 1 - own_split()) / SPLITS * (SPLITS - 1) * SLAB_BYTES);

  // A block of a pair stays until the other has no more use for its barriers.
  const int warp = warp_index();
  if (warp < 4 * TEAMS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(252 - PRODUCER_REGISTERS / 2));
    consume(a, shared);
    if (PAIR > 1) cluster_sync();
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (INPUT == GATHERED)
      produce_by_gathering(a, shared);
    else if (warp < 4 * TEAMS + 2 && is_elected())
      warp == 4 * TEAMS ? produce_x(a, shared) : produce_weights(a, shared);
    if (PAIR > 1 || SUMS_IN_RING) cluster_sync();
  }
}
