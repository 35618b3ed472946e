// The product of short vectors (V = 2 to 32) on Hopper's sparse tensor cores.
//
// A band of 256 rows shares one pass of x through shared memory, as band_loads.cuh describes. slices.py has ordered its
// columns into slices of 32, in which no group of 8 rows keeps more than two of any four. So a team of consumers multiplies
// its 64 rows by a slice with one wgmma.sp, which reads x where it lies. Columns that the same teams keep share
// a slice, and a team skips the slices that it does not need.
//
// A stage holds only the kept vectors. A transposing load spreads them over the slots of the 2:4 operand, and
// takes zeros for the other slots.
//
// Other constants: ROOM, the bytes that a stage has for its weights.
#include "band_loads.cuh"
#include "warp.cuh"

constexpr int WARPS = 4 * TEAMS, SLICES = DEPTH / 32, PANEL_BYTES = DEPTH * 128, X_BYTES = 2 * TILE * DEPTH;
constexpr int PATCH_PITCH = 128 + 16, PATCH_BYTES = 8 * PATCH_PITCH;
constexpr int PATCHES_AT = STAGES * (X_BYTES + ROOM), ZEROS_AT = PATCHES_AT + WARPS * PATCH_BYTES;
static_assert(ROOM % 1024 == 0 && SLICES == 4 && TILE % 64 == 0);

struct Stages {
  static constexpr int BYTES = X_BYTES + ROOM, WEIGHTS = X_BYTES, FULL = ZEROS_AT + 128, EMPTY = FULL + 8 * STAGES;
  static constexpr bool CLEARS_UNUSED = true;  // An empty slot multiplies some column of its four.
  INLINE u32 offset(u32 row, u32 piece) { return swizzled_offset(row, piece, PANEL_BYTES); }
};

// What precedes a stage's vectors. Each warp has up to SLICES products.
struct Header {
  uint4 slots[WARPS];        // For each product, bit i says whether lane i names a vector.
  uint2 metadata[WARPS][4];  // Lanes q < 2 hold that of products 0 and 2, and the others that of 1 and 3.
  struct alignas(4) Products {
    u16 first_vector;
    unsigned char count, slices;  // two bits for each product's
  } products[WARPS];
};

typedef float Sums[TILE / 2];

template <int SELECTOR>
INLINE void multiply_slice(Sums& sums, const u32 (&weights)[4], u64 x, u32 metadata) {
#if TILE == 128
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n128k32.f32." PTX_TYPE "." PTX_TYPE " {" SUMS_64
               "}, {%64,%65,%66,%67}, %68, %69, %70, 1, 1, 1, 1;"
               : BIND_64(sums)
#else
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n64k32.f32." PTX_TYPE "." PTX_TYPE " {" SUMS_32
               "}, {%32,%33,%34,%35}, %36, %37, %38, 1, 1, 1, 1;"
               : BIND_32(sums)
#endif
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(x), "r"(metadata), "n"(SELECTOR));
}

// `vectors` is the address of the warp's first.
template <int COUNT>
INLINE void multiply_slices(Sums& sums, uint4 all_slots, uint2 metadata, u32 slices, u32 x, u32& vectors, u32 zeros) {
  const u32 own = 1u << threadIdx.x % 32, to_end_of_matrix = ALL_LANES >> (24 - threadIdx.x % 32 / 8 * 8);
  const u32 slots[] = {all_slots.x, all_slots.y, all_slots.z, all_slots.w};
  u32 weights[COUNT][4];
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    // A matrix's vectors are adjacent, so the banks that follow them are free for its zeros.
    const u32 address = vectors + 16 * __popc(slots[i] & (slots[i] & own ? own - 1 : to_end_of_matrix));
    load_transposed(weights[i], slots[i] & own ? address : zeros + address % 128);
    vectors += 16 * __popc(slots[i]);
  }
  products_begin();
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const u64 slice = swizzled_matrix(x, PANEL_BYTES) + (slices >> 2 * i) % 4 * (32 * 128 / 16);
    if (i % 2) multiply_slice<1>(sums, weights[i], slice, i < 2 ? metadata.x : metadata.y);
    else multiply_slice<0>(sums, weights[i], slice, i < 2 ? metadata.x : metadata.y);
  }
  products_commit();
  products_await<0>();  // The other teams keep the tensor cores busy.
}

INLINE void multiply_tile(Sums& sums, int stages, const char* memory, u32 shared, Ring<STAGES>& ring) {
  const int warp = warp_index();
#pragma unroll 1
  for (int stage = 0; stage < stages; stage++, ring.advance()) {
    const u32 at = ring.stage * Stages::BYTES;
    barrier_wait_or_fault(shared + Stages::FULL + 8 * ring.stage, ring.parity);
    const Header& header = *(const Header*)(memory + at + X_BYTES);
    const Header::Products products = header.products[warp];
    const uint4 slots = header.slots[warp];
    const uint2 metadata = header.metadata[warp][threadIdx.x % 4];
    const u32 x = shared + at, zeros = shared + ZEROS_AT;
    u32 vectors = x + X_BYTES + (u32)sizeof(Header) + 16 * products.first_vector;
    // Registers hold the weights of three products at most.
    if (products.count == 1) multiply_slices<1>(sums, slots, metadata, products.slices, x, vectors, zeros);
    else if (products.count == 3) multiply_slices<3>(sums, slots, metadata, products.slices, x, vectors, zeros);
    else if (products.count) multiply_slices<2>(sums, slots, metadata, products.slices, x, vectors, zeros);
    if (products.count == 4) multiply_slices<2>(sums, {slots.z, slots.w}, {metadata.y}, products.slices >> 4, x, vectors, zeros);
    barrier_arrive(shared + Stages::EMPTY + 8 * ring.stage);
  }
  pin(sums);
}

// A warp turns its sums through a patch, 8 rows by 64 positions at a time. Lane i < 16 brings row i and its terms.
INLINE void write_rows(const Arguments& a, const Sums& sums, int own_row, LoadedAffine loaded, char* patch, int start) {
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32;
  const Affine own = loaded.widened(layer.bias_is_float);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int source = 8 * half + lane / 4, summed_row = __shfl_sync(ALL_LANES, own_row, source);
    const Affine affine = {__shfl_sync(ALL_LANES, own.scale, source), __shfl_sync(ALL_LANES, own.bias, source)};
    const int stored_rows[] = {__shfl_sync(ALL_LANES, own_row, 8 * half + lane / 8), __shfl_sync(ALL_LANES, own_row, 8 * half + 4 + lane / 8)};
#pragma unroll
    for (int first = 0; first < TILE; first += 64) {
      u32 pairs[2][4] = {};
      if (a.operands.residual && summed_row >= 0) {
        const u32* residual = (const u32*)(a.operands.residual + summed_row * (int)layer.residual.channel + start + first) + lane % 4;
#pragma unroll
        for (int i = 0; i < 8; i++)
          if (start + first + 8 * i < layer.positions) pairs[i / 4][i % 4] = residual[4 * i];
      }
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float* two = sums + first / 2 + 4 * i + 2 * half;
        u32& pair = pairs[i / 4][i % 4];
        pair = activated_pair(affine(two[0]) + low_of(pair), affine(two[1]) + high_of(pair), layer.activation);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; i++) store_matrices(shared_address(patch) + lane % 8 * PATCH_PITCH + lane / 8 * 16 + 64 * i, pairs[i]);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int n = start + first + lane % 8 * 8;
        const uint4 run = *(const uint4*)(patch + (4 * i + lane / 8) * PATCH_PITCH + lane % 8 * 16);
        if (stored_rows[i] >= 0 && n < layer.positions) *(uint4*)(a.operands.y + stored_rows[i] * (int)layer.y.channel + n) = run;
      }
    }
  }
}

INLINE void consume(const Arguments& a, char* memory, u32 shared) {
  Ring<STAGES> ring;
  Tile tile = tile_in_round(a, 0);
  for (u32 round = 1; tile.stages; tile = tile_in_round(a, round++)) {
    const int row = __ldg(a.rows + (tile.band * WARPS + warp_index()) * 16 + threadIdx.x % 16);
    if (round == 1) await_previous_kernel();
    const LoadedAffine affine = load_affine(a.operands, a.layer.bias_is_float, max(0, row));
    Sums sums = {};
    pin(sums);
    multiply_tile(sums, tile.stages, memory, shared, ring);
    write_rows(a, sums, row, affine, memory + PATCHES_AT + warp_index() * PATCH_BYTES, tile.start);
  }
}

extern "C" __global__ void __launch_bounds__(128 * (TEAMS + PRODUCERS), 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  const u32 shared = __shfl_sync(ALL_LANES, shared_address(memory), 0);
  if (threadIdx.x < STAGES) {
    barrier_init(shared + Stages::FULL + 8 * threadIdx.x, 129);
    barrier_init(shared + Stages::EMPTY + 8 * threadIdx.x, 32 * WARPS);
    publish_to_tma();
  }
  if (threadIdx.x < 32) ((u32*)(memory + ZEROS_AT))[threadIdx.x] = 0;
  __syncthreads();
  if (warp_index() < WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 104;");
    consume(a, memory, shared);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    produce<Stages>(a, shared);
  }
}
