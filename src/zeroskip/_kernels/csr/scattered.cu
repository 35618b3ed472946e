// A linear layer on a few tokens, in half precision. As in Flash-LLM, the nonzeros are scattered into shared memory and
// read back as the operands of mma.sync, so a zero costs no instruction of its own.
//
// A unit of work is a tile of 16 rows by a chunk of 256 columns. A block has a few tiles, and deals their units to its
// warps in the order of the chunks. So a warp keeps its chunk of x in registers for as long as it can. On Hopper a pair
// of blocks may share twice as many tiles, so that each loads only half of x.
//
// A unit passes through its warp's patch in four parts of 64 columns. The patch is cleared only between units: it holds
// the exclusive or of the parts so far, and a part is what has changed. A part's nonzeros are sorted by their bank, and
// each lane has a stretch of them, so seldom more than two stores meet in one. pieces.py describes how they are stored.
//
// Constants: TOKENS (a multiple of 8), WARPS, and LOADS, the pieces of a part that a lane asks for ahead of time.
// 8 divides the columns, and the tokens are aligned rows.
#include "streaming.cuh"
#include "unstructured.cuh"
#include "warp.cuh"

constexpr int CHUNK = 256, PARTS = 4, PRODUCTS = CHUNK / PARTS / 16, PATCH_BYTES = 512 * PRODUCTS, OCTETS = TOKENS / 8;

// Its pieces are [loads, lanes].
struct Part {
  u32 first, lanes, loads;
};

struct alignas(8) Unit {
  u32 first, sizes;  // A byte for each part: five bits for its last lane, and three for its last load.

  __device__ u32 lanes() const { return (sizes & 0x1f1f1f1f) + 0x01010101; }
  __device__ u32 loads() const { return (sizes >> 5 & 0x07070707) + 0x01010101; }
  __device__ u32 pieces(int parts) const { return parts ? __dp4a(lanes(), loads() & ALL_LANES >> (32 - 8 * parts), 0u) : 0; }
  __device__ Part part(int i) const { return {first + pieces(i), lanes() >> 8 * i & 255, loads() >> 8 * i & 255}; }
};

struct Arguments {
  Operands operands;
  const uint4* pieces;
  const Unit* units;  // [tiles, chunks]
  Layer layer;
  Streaming streaming;
  int rows, columns;
  int is_paired;  // whether two blocks of a cluster share their tiles, and each has half of the chunks
  int spare;      // The first `spare` blocks along the rows have one tile more.
  Divisor by_row_blocks, by_tiles[2];
};

typedef uint4 Inputs[OCTETS][PRODUCTS / 2];
typedef float Sums[OCTETS][4];

// Past the part's pieces it reads one of them again. A load under a predicate would keep the old piece's registers busy.
INLINE uint4 load_piece(const Arguments& a, Part part, u32 load, u64 policy) {
  const u32 index = part.first + min(load, part.loads - 1) * part.lanes + min(threadIdx.x % 32, part.lanes - 1);
  uint4 piece;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
               : "l"(a.pieces + index), "l"(policy));
  return piece;
}

INLINE void load_pieces(uint4 (&pieces)[LOADS], const Arguments& a, Part part, u64 policy) {
#pragma unroll
  for (int i = 0; i < LOADS; i++) pieces[i] = load_piece(a, part, i, policy);
}

// Registers hold too little to keep memory busy, so a unit goes to L2 first.
INLINE void prefetch(const Arguments& a, Unit unit, u64 policy) {
  const u32 count = unit.pieces(PARTS);
#if IS_HOPPER
  if (is_elected())
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(a.pieces + unit.first), "r"(16 * count), "l"(policy));
#else
#pragma unroll 1
  for (u32 piece = threadIdx.x % 32 * 8; piece < count; piece += 256)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.pieces + (unit.first + piece)));
#endif
}

// The next place is 128 bytes further, in the same bank. Past the patch's end it is 2 bytes before the first of that bank.
INLINE void scatter(uint4 piece, u32 patch, bool is_own) {
  const u32 values[] = {piece.x, piece.y, piece.z}, gaps[] = {piece.w & 0x0f0f0f, piece.w & 0xf0f0};
  u32 offset = piece.w >> 20;
#pragma unroll
  for (int i = 0; i < 6; i++) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.u16 [%0], %1;}" ::"r"(patch + offset),
                 "h"((u16)(values[i / 2] >> i % 2 * 16)), "r"((int)is_own)
                 : "memory");
    offset = __dp4a(gaps[i % 2], (i % 2 ? 8u : 128u) << i / 2 * 8, offset);
    offset = min(offset, offset - (PATCH_BYTES + 2));
  }
}

INLINE void scatter_part(const uint4 (&pieces)[LOADS], const Arguments& a, Part part, u32 patch, u64 policy) {
  const bool has_pieces = threadIdx.x % 32 < part.lanes;
#pragma unroll
  for (int i = 0; i < LOADS; i++) scatter(pieces[i], patch, has_pieces && (i == 0 || i < part.loads));
#pragma unroll 1
  for (int i = LOADS; i < part.loads; i++) scatter(load_piece(a, part, i, policy), patch, has_pieces);
}

INLINE void clear_patch(u32 own_runs) {
#pragma unroll
  for (int i = 0; i < PRODUCTS; i++) asm volatile("st.shared.v4.u32 [%0], {0,0,0,0};" ::"r"(own_runs + 512 * i) : "memory");
}

// `before` is what the lane's runs of the patch held before this part.
INLINE void multiply_part(Sums& sums, uint4 (&before)[PRODUCTS], const Inputs& x, u32 own_runs) {
#pragma unroll
  for (int i = 0; i < PRODUCTS; i++) {
    const uint4 now = load_run(own_runs + 512 * i);
    const u32 weights[] = {now.x ^ before[i].x, now.y ^ before[i].y, now.z ^ before[i].z, now.w ^ before[i].w};
    before[i] = now;
#pragma unroll
    for (int t = 0; t < OCTETS; t++) {
      const uint4 run = x[t][i / 2];
      multiply(sums[t], weights, i % 2 ? run.z : run.x, i % 2 ? run.w : run.y);
    }
  }
}

// Past the last token it repeats that one.
INLINE void load_inputs(Inputs (&x)[PARTS], const Arguments& a, int first_token, int first_column) {
  u32 lane;  // Read anew, or the addresses would be kept in registers from one chunk to the next.
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const int column = first_column + lane % 4 * 8, left = a.columns - column;
#pragma unroll
  for (int i = 0; i < CHUNK / 32; i++)
#pragma unroll
    for (int t = 0; t < OCTETS; t++) {
      const Element* row = a.operands.x + min(first_token + 8 * t + (int)lane / 4, a.layer.batch - 1) * a.layer.x.batch + column;
      x[i / 2][t][i % 2] = 32 * i < left ? *(const uint4*)(row + 32 * i) : uint4{};
    }
}

// Where the second block of a pair sends its sums, as [tiles, OCTETS, 32 lanes].
struct Mailbox {
  u32 barrier, sums;
};

// Adds up the warps' sums, which lie in `partial` as [tiles, WARPS, OCTETS, 32 lanes].
INLINE void write_outputs(const Arguments& a, const float4* partial, Mailbox mailbox, int first_tile, int tiles, int first_token) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < tiles * OCTETS * 32; i += 32 * WARPS) {
    const u32 tile = i / (OCTETS * 32), own = i % (OCTETS * 32);
    float totals[4] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const float4 part = partial[(tile * WARPS + warp) * OCTETS * 32 + own];
      totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
    }
#if IS_HOPPER
    if (a.is_paired & blockIdx.x) {
      send_four(0, mailbox.sums + 16 * i, totals, mailbox.barrier);
      continue;
    }
    if (a.is_paired) barrier_wait(mailbox.barrier, 0), add_four(totals, mailbox.sums + 16 * i);
#endif
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int row = (first_tile + tile) * 16 + own % 32 / 4 + e / 2 * 8, token = first_token + own / 32 * 8 + own % 4 * 2 + e % 2;
      if (row < a.rows && token < a.layer.batch) write_one(a.operands, a.layer, {token, 0, 0}, row, totals[e]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];  // The patches, the sums, the mailbox, and each warp's list of units.
  const int lane = threadIdx.x % 32, warp = warp_index();
  const Quotient block = a.by_row_blocks.divide(blockIdx.x >> a.is_paired);
  const Divisor& by_tiles = a.by_tiles[block.rest < a.spare];
  const int first_token = block.whole * TOKENS, first_tile = a.by_tiles[0].value * block.rest + min(block.rest, a.spare);
  const int tiles = by_tiles.value;
  const u32 chunks = (u32)(a.columns + CHUNK - 1) / CHUNK, units = chunks * tiles;
  const u32 share = (a.is_paired & blockIdx.x) * WARPS + warp;
  auto first_of = [&](u32 share) { return (int)(units * share / WARPS >> a.is_paired); };
  const int first = first_of(share), count = first_of(share + 1) - first, listed = first_of(1) + 2;
  const u32 patch = __shfl_sync(ALL_LANES, shared_address(memory) + warp * PATCH_BYTES, 0), own_runs = patch + 16 * lane;
  const u64 policy = a.streaming.cache_policy();
  float4* const partial = (float4*)(memory + WARPS * PATCH_BYTES);
  auto own_sums = [&](int tile) { return partial + (tile * WARPS + warp) * OCTETS * 32 + lane; };

  float4* const received = partial + tiles * WARPS * OCTETS * 32;
  u64* const barrier = (u64*)(received + a.is_paired * tiles * OCTETS * 32);
  const Mailbox mailbox = {shared_address(barrier), shared_address(received)};
#if IS_HOPPER
  if (a.is_paired) {
    if (threadIdx.x == 0) {
      barrier_init(mailbox.barrier, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
#endif

  // The loads that run past a warp's last unit get one piece of it. At one address for all warps they would queue up.
  Unit* const list = (Unit*)(barrier + 1) + warp * listed;
#pragma unroll 1
  for (int i = lane; i < listed; i += 32) {
    const Quotient chunk = by_tiles.divide(max(0, first + min(i, count - 1)));
    const Unit unit = a.units[(first_tile + chunk.rest) * chunks + chunk.whole];
    list[i] = {unit.first, i < count ? unit.sizes : 0};
  }
#pragma unroll 1
  for (u32 i = 0; i < (count < tiles ? tiles * OCTETS : 0); i++) own_sums(i / OCTETS)[i % OCTETS * 32] = {};
  __syncwarp();
  uint4 pieces[2][LOADS];
#pragma unroll
  for (int i = 0; i < 2; i++) load_pieces(pieces[i], a, list[0].part(i), policy);
  if (count) prefetch(a, list[0], policy);
  await_previous_kernel();

  int tile = by_tiles.divide(first).rest, column = by_tiles.divide(first).whole * CHUNK;
  Inputs x[PARTS];
#pragma unroll 1
  for (int turn = 0; turn < count; turn++) {
    if (turn == 0 || tile == 0) load_inputs(x, a, first_token, column);
    const Unit unit = list[turn];
    alignas(16) Sums sums = {};
    if (turn >= tiles)
#pragma unroll
      for (int t = 0; t < OCTETS; t++) *(float4*)sums[t] = own_sums(tile)[32 * t];
    uint4 before[PRODUCTS] = {};
    clear_patch(own_runs);
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
      __syncwarp();
      scatter_part(pieces[i % 2], a, unit.part(i), patch, policy);
      load_pieces(pieces[i % 2], a, (i + 2 < PARTS ? unit : list[turn + 1]).part((i + 2) % PARTS), policy);
      __syncwarp();
      multiply_part(sums, before, x[i], own_runs);
      if (i == 0 && turn + 1 < count) prefetch(a, list[turn + 1], policy);  // Any earlier, it would delay x.
    }
#pragma unroll
    for (int t = 0; t < OCTETS; t++) own_sums(tile)[32 * t] = *(const float4*)sums[t];
    if (++tile == tiles) tile = 0, column += CHUNK;
  }
  __syncthreads();
#if IS_HOPPER
  if (a.is_paired) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x == 0) barrier_expect(mailbox.barrier, tiles * OCTETS * 512);
  }
#endif
  write_outputs(a, partial, mailbox, first_tile, tiles, first_token);
}
