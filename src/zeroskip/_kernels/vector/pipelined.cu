// The vector-wise product on Hopper, for a feature-major x in aligned runs of RUN positions. In eight bits y and the
// residual must be so too. In half precision their rows may start anywhere, and lack the padding of x's batch.
//
// A tile is one group of rows by up to TILE positions, and each block works through many tiles.
//
//   producer   one warpgroup. For DEPTH kept columns at a time it copies their weights, and gathers the
//              rows of x that they meet, into a ring of stages. It runs ahead into the next tile.
//              See pipelined_gather.cuh.
//   consumers  ROW_TEAMS x COLUMN_TEAMS warpgroups, each with TEAM_ROWS rows by WIDTH positions of sums. Each
//              warp passes some rows through its team's patch of shared memory: the residual in, the result out.
//              See pipelined_halves.cuh or pipelined_bytes.cuh.
//
//   full[s]    producer threads -> consumers: stage s has landed
//   empty[s]   consumer warps -> producer: stage s has been read
//
// The kernel is bound by traffic from L2, LENGTH + TILE elements for each kept column of a tile. So a
// group shorter than 64 rows loses nothing by leaving part of the product unused.
//
// With POOLS, the layer's positions are those after a 2 x 2 max pool. Each run of them takes four runs of
// sums, one for each corner of its window, so that a thread holds whole windows. Corners change every four
// runs, which keeps the gathers in whole cache lines. There is no residual then.
//
// Constants: LENGTH (V), WIDTH, COLUMN_TEAMS, DEPTH, BLOCKS (resident on a multiprocessor), and RUN, which is 8,
// or 16 in eight bits.
#include "pipelined_gather.cuh"
#if HAS_SCALES
#include "pipelined_bytes.cuh"
#else
#include "pipelined_halves.cuh"
#endif

extern "C" __global__ void __launch_bounds__(128 + 128 * CONSUMERS, BLOCKS)
    kernel(const __grid_constant__ TiledArguments a) {
  extern __shared__ __align__(1024) char shared[];
  const Bounds bounds = bounds_of(a, tile_in_round(a, 0).group);
  const u32 first = __shfl_sync(ALL_LANES, shared_address(shared), 0);  // Or it is rebuilt in every step.
  const Stages ring = {first, first + a.stages * STAGE_BYTES + PATCH_PITCH<YElement> - 16, (u32)a.stages};
  if (threadIdx.x < a.stages) {
    const Stages own = {ring.first, ring.barriers, ring.count, threadIdx.x};
    barrier_init(own.full(), 128);
    barrier_init(own.empty(), 4 * CONSUMERS);
  }
  __syncthreads();
  if (warp_index() < 4) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (a.are_tokens)
      produce<true>(a, bounds, ring);
    else
      produce<false>(a, bounds, ring);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    const int team = warp_index() / 4 - 1;
    char* patch = shared + a.stages * STAGE_BYTES + team * PATCH_BYTES;
    consume(a, {warp_index() % 4, team, team % ROW_TEAMS, team / ROW_TEAMS, patch}, bounds, ring);
  }
}
