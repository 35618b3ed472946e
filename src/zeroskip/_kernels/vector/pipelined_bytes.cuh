// A consumer in eight bits.
//
// Operands in shared memory must then have their kept columns adjacent, and gathered rows of x do not. So the
// product is transposed: x is its first operand, which may come from registers, and is turned on the way there.
// `in_slabs` in groups.py has arranged the weights to match.
//
// A warp has PIECES pieces of 16 positions, by all rows. With g = lane / 4 and q = lane % 4, a lane has
// positions 2 g and 2 g + 1 of each piece, and rows 2 q and 2 q + 1 of each eight. Those four sums are a quad.
//
// With SCALES_SAMPLES each position has a sample scale of its own. Otherwise there is at most one.
// RECTIFIES says that ReLU precedes a rounding to int8, which then does both in one instruction.
#pragma once
#include "bytes.cuh"
#include "pipelined_byte_rows.cuh"
#include "plain_matrix.cuh"
#include "terms.cuh"

constexpr int SLAB = 32, PIECES = WIDTH / 64, QUADS = PIECES * LENGTH / 8;
constexpr int SPARE_REGISTERS = (MOVES_REGISTERS ? CONSUMER_REGISTERS : EVEN_REGISTERS) - PIECES * LENGTH / 2;
constexpr int PRODUCTS = DEPTH / SLAB * PIECES, LARGEST_BATCH = SPARE_REGISTERS > 80 ? 4 : SPARE_REGISTERS > 40 ? 2 : 1;
constexpr int BATCH = PRODUCTS / 2 < LARGEST_BATCH ? PRODUCTS / 2 : LARGEST_BATCH;
static_assert(PRODUCTS % 2 == 0 && 4 % PIECES == 0 && QUADS % 4 == 0 && !POOLS);

#if X_TYPE == INT8
#define BYTE_SIGNS ""
#else
#define BYTE_SIGNS ", 1, 1"
#endif
#undef BIND
#define BIND SUM

// sums[64, N] (+)= x[64, 32] weights[32, N], with x in registers.
#define DEFINE_SLAB_PRODUCT(N, COUNT, X, WEIGHTS, ADD)                                          \
  INLINE void multiply_slab(Sum (&sums)[COUNT], const u32 (&x)[4], u64 weights, int add) {      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " ADD ", 0;"                                    \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32" BYTE_TYPES " {" SUMS_##COUNT "}," \
                 "{" X "}, " WEIGHTS ", p" BYTE_SIGNS ";}"                                      \
                 : BIND_##COUNT(sums)                                                           \
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "l"(weights), "r"(add));         \
  }
DEFINE_SLAB_PRODUCT(16, 8, "%8,%9,%10,%11", "%12", "%13")
DEFINE_SLAB_PRODUCT(32, 16, "%16,%17,%18,%19", "%20", "%21")
DEFINE_SLAB_PRODUCT(64, 32, "%32,%33,%34,%35", "%36", "%37")
DEFINE_SLAB_PRODUCT(128, 64, "%64,%65,%66,%67", "%68", "%69")

INLINE void store_transposed(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Where a warp's quad starts in a patch of T, and where a lane's first row of it does.
template <typename T>
INLINE constexpr int quad_offset(int quad) { return quad / PIECES * 8 * PATCH_PITCH<T> + quad % PIECES * 16 * sizeof(T); }
template <typename T>
INLINE u32 lane_offset() { return threadIdx.x % 4 * 2 * PATCH_PITCH<T> + threadIdx.x % 32 / 4 * 2 * sizeof(T); }

// Bytes move four quads at once, as matrices of pairs. Each lane gives the address of one row.
INLINE u32 matrix_offset() { return quad_offset<char>(threadIdx.x % 32 / 8) + threadIdx.x % 8 * PATCH_PITCH<char>; }

#if DTYPE == 2
INLINE float2 load_two(const char* at) { return *(const float2*)at; }
INLINE void store_two(char* at, float low, float high, int activation) {
  *(float2*)at = {activate(low, activation), activate(high, activation)};
}
#else
INLINE float2 load_two(const char* at) { return {low_of(*(const u32*)at), high_of(*(const u32*)at)}; }
INLINE void store_two(char* at, float low, float high, int activation) { *(u32*)at = activated_pair(low, high, activation); }
#endif

INLINE u32 activated_bytes(const float (&values)[4], int activation, float2 last) {
  auto result = [&](int i) {
    if (SMOOTH_ACTIVATION) return activate(values[i], activation) * (i < 2 ? last.x : last.y);
    if (Y_TYPE == FP8) return activate(values[i], activation);
    return RECTIFIES ? fmaxf(values[i], 0.f) : values[i];
  };
  return to_bytes<Y_TYPE>(result(0), result(1), result(2), result(3));
}

struct Product {
  Sum sums[PIECES][LENGTH / 2];
  u32 x[2][BATCH][4];
  LoadedTerms loaded;
  float common_scale;

  __device__ void load_terms(const Arguments& a, int row) {
    loaded.load(a, row);
    common_scale = !SCALES_SAMPLES && a.operands.sample_scale ? *a.operands.sample_scale : 1.f;
  }

  // One half of a stage is turned while the half before it is multiplied. So a stage ends during the next.
  template <typename Release>
  __device__ void add_stage(const Member& own, u32 stage, int step, Release release_previous) {
    const u64 weights = plain_matrix(stage + X_BYTES);
    const u32 rows = stage + swizzled_offset(threadIdx.x % 32, (own.team * 4 + own.warp) * PIECES, PANEL_BYTES);
#pragma unroll
    for (int first = 0; first < PRODUCTS; first += BATCH) {
      u32(&batch)[BATCH][4] = x[first / BATCH % 2];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        u32 pairs[4];
        load_transposed(pairs, (rows ^ (first + i) % PIECES * 16) + (first + i) / PIECES * SLAB * 128);
#pragma unroll
        for (int j = 0; j < 4; j++) batch[i][j] = (j % 2 ? second_bytes : first_bytes)(pairs[j & 2], pairs[j | 1]);
      }
      products_begin();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int slab = (first + i) / PIECES;
        multiply_slab(sums[(first + i) % PIECES], batch[i], weights + slab * SLAB * LENGTH / 16, step | slab);
      }
      products_commit();
      products_await<1>();
      if (first == 0 && step > 0) release_previous();
    }
  }

  // Turns the sums into results in the patch, where the residual is landing. A warp writes some positions of
  // all rows and stores all positions of some rows, so the team meets before and after.
  __device__ void finish(const Arguments& a, const Member& own, u32 start) {
#pragma unroll
    for (int i = 0; i < PIECES; i++) pin(sums[i]);
    float sample_scales[PIECES][2];
    if (SCALES_SAMPLES)
#pragma unroll
      for (int i = 0; i < 2 * PIECES; i++) {
        const u32 n = start + (own.warp * PIECES + i / 2) * 16 + threadIdx.x % 32 / 4 * 2 + i % 2;
        sample_scales[i / 2][i % 2] = sample_scale_of(a, a.layer.by_fastest.divide(n).rest);
      }
    // Two rows share 32 bytes: both scales, both biases, and so on.
    if (const int row = own.warp * WARP_ROWS + threadIdx.x % WARP_ROWS; row < TEAM_ROWS) {
      const Terms terms = loaded.folded(a);
      float* pair = (float*)(own.patch + TERMS_AT) + row / 2 * 8 + row % 2;
      pair[0] = terms.scale * common_scale, pair[2] = terms.bias, pair[4] = terms.residual_scale;
      if (SMOOTH_ACTIVATION) pair[6] = terms.last;
    }
    await_copies();
    meet(own.team);
    if (a.operands.residual)
      write_quads<true>(own, sample_scales, a.layer.activation);
    else
      write_quads<false>(own, sample_scales, a.layer.activation);
    meet(own.team);
  }

  // A barrier named by a variable would claim all 16.
  template <int TEAM = 0>
  INLINE void meet(int team) {
    if (TEAM == CONSUMERS - 1 || team == TEAM)
      asm volatile("bar.sync %0, 128;" ::"n"(TEAM + 1) : "memory");
    else if constexpr (TEAM < CONSUMERS - 1)
      meet<TEAM + 1>(team);
  }

  template <bool HAS_RESIDUAL>
  __device__ void write_quads(const Member& own, const float (&sample_scales)[PIECES][2], int activation) const {
    const char* residual = own.patch + RESIDUAL_AT + own.warp * PIECES * 16 * sizeof(ResidualElement);
    char* y = own.patch + own.warp * PIECES * 16 * sizeof(YElement);
    const float4* terms = (const float4*)(own.patch + TERMS_AT) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int first = 0; first < QUADS; first += 4) {
      u32 bytes[4];
      if (HAS_RESIDUAL && RESIDUAL_TYPE >= INT8)
        load_transposed(bytes, shared_address(residual) + matrix_offset() + quad_offset<char>(first));
      float values[4][4];  // a quad's first row at its two positions, and its second
      float2 lasts[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int eight = (first + i) / PIECES, piece = i % PIECES;
        const float4 affines = terms[eight * 8], others = terms[eight * 8 + 1];
        float4 added;
        if constexpr (HAS_RESIDUAL && RESIDUAL_TYPE >= INT8) {
          added = from_bytes<RESIDUAL_TYPE>(bytes[i]);
        } else if constexpr (HAS_RESIDUAL) {
          const char* at = residual + lane_offset<Element>() + quad_offset<Element>(first + i);
          const float2 upper = load_two(at), lower = load_two(at + PATCH_PITCH<Element>);
          added = {upper.x, upper.y, lower.x, lower.y};
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
          float value = sums[piece][eight * 4 + j % 2 * 2 + j / 2];
          if (SCALES_SAMPLES) value *= sample_scales[piece][j % 2];
          value = j < 2 ? fmaf(value, affines.x, affines.z) : fmaf(value, affines.y, affines.w);
          values[i][j] = HAS_RESIDUAL ? fmaf((&added.x)[j], j < 2 ? others.x : others.y, value) : value;
        }
        lasts[i] = {others.z, others.w};
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (Y_TYPE >= INT8) {
          bytes[i] = activated_bytes(values[i], activation, lasts[i]);
        } else {
          char* at = y + lane_offset<Element>() + quad_offset<Element>(first + i);
          store_two(at, values[i][0], values[i][1], activation);
          store_two(at + PATCH_PITCH<Element>, values[i][2], values[i][3], activation);
        }
      }
      if (Y_TYPE >= INT8) store_transposed(shared_address(y) + matrix_offset() + quad_offset<char>(first), bytes);
    }
  }
};

INLINE void consume(const TiledArguments& a, const Member& own, Bounds bounds, Stages ring) {
  const bool has_rows = TEAM_ROWS >= 64 || own.warp * WARP_ROWS < TEAM_ROWS;
  Tile tile = tile_in_round(a, 0);
  Span next_span = bounds.span();
  int next_row = row_of(a, own, tile);
  await_previous_kernel_after((next_span.count + 1) | next_row);
  for (u32 round = 1; tile.exists; round++) {
    const int steps = steps_of(next_span), lane_row = next_row;
    const u32 start = tile.start + own.column_team * WIDTH;
    if (a.operands.residual && has_rows) load_rows(a, own, lane_row, start);
    Product product;
    product.load_terms(a, max(0, lane_row));
    // This waits for its loads, so it follows the others.
    tile = tile_in_round(a, round), next_span = span_of(a, tile.group), next_row = row_of(a, own, tile);
    u32 previous;
    auto release = [&] {
      if (threadIdx.x % 32 == 0) barrier_arrive(previous);
    };
    auto take_stage = [&](int step) {
      await_stage(ring.full(), ring.parity);
      product.add_stage(own, ring.address(), step, release);
      previous = ring.empty();
      ring.advance();
    };
    take_stage(0);  // On its own, it shows the assembler that old sums are dead, which frees their registers.
#pragma unroll 1
    for (int step = 1; step < steps; step++) take_stage(step);
    if (is_cold(a) && tile.exists && next_row >= 0) prefetch_rows(a, next_row, tile.start + own.column_team * WIDTH);
    products_await<0>();
    release();
    product.finish(a, own, start);
    if (has_rows) store_rows(a, own, lane_row, start);
    __syncwarp();
  }
}
