// Hopper's barriers and warpgroup products (sm_90a).
#pragma once
#include "common.cuh"

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's `copy_async` calls so far have landed.
INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Each try sleeps in hardware. The bound, many seconds, turns a deadlock into an error. It also makes
// ptxas ignore setmaxnreg.
INLINE void barrier_wait(u32 barrier, u32 parity) {
  for (u32 tries = 0;; tries++) {
    u32 done;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
    if (done) return;
    if (tries == 1u << 22) __trap();
  }
}

// A place in a ring of stages, and the parity of the lap.
template <int COUNT>
struct Ring {
  u32 stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == COUNT) stage = 0, parity ^= 1;
  }
};

// A barrier named by a variable would claim all 16.
template <int COUNT>
INLINE void team_sync(int team) {
  if (COUNT == 1 || team == 0)
    asm volatile("bar.sync 1, 128;" ::: "memory");
  else
    asm volatile("bar.sync 2, 128;" ::: "memory");
}

// A persistent block's tile. Where tiles are sorted by cost, dealing every other round backwards evens out
// the blocks' work.
INLINE u32 number_in_round(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

// A matrix in shared memory as rows of 128 bytes under the 128-byte swizzle, starting on 1024 bytes.
// Its 64-element panels are `panel_bytes` apart.
INLINE u64 swizzled_matrix(u32 address, u32 panel_bytes) {
  return (address & 0x3FFFF) >> 4 | (u64)(panel_bytes >> 4) << 16 | (u64)(1024 >> 4) << 32 | 1ull << 62;
}

// The same for rows of 32, 64 or 128 bytes that hold the columns of a product, under the swizzle of that size.
template <int ROW_BYTES>
INLINE u64 matrix_of_rows(u32 address) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | 1 << 16 | (u64)(8 * ROW_BYTES >> 4) << 32 | SWIZZLE << 62;
}

// Where 16-byte piece `piece` of row `row` lies under the 128-byte swizzle.
INLINE u32 swizzled_offset(u32 row, u32 piece, u32 panel_bytes) {
  return piece / 8 * panel_bytes + row * 128 + ((piece ^ row) & 7) * 16;
}

INLINE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
INLINE void products_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from reading sums before `products_await`.
template <int COUNT>
INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT>
INLINE void pin(int (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(sums[i])::"memory");
}

// A product names each of its accumulators. SUMS_n is the text for n of them, and BIND_n their operands.
// A kernel whose sums are integers defines BIND anew.
#define BIND(sum) "+f"(sum)
#define SUMS_4 "%0,%1,%2,%3"
#define SUMS_8 SUMS_4 ",%4,%5,%6,%7"
#define SUMS_16 SUMS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_64                                                                                        \
  SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53," \
          "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_96                                                                                        \
  SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85," \
          "%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_128                                                                                     \
  SUMS_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113," \
          "%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BIND_4(d) BIND((d)[0]), BIND((d)[1]), BIND((d)[2]), BIND((d)[3])
#define BIND_8(d) BIND_4(d), BIND_4(d + 4)
#define BIND_16(d) BIND_8(d), BIND_8(d + 8)
#define BIND_32(d) BIND_16(d), BIND_16(d + 16)
#define BIND_64(d) BIND_32(d), BIND_32(d + 32)
#define BIND_96(d) BIND_64(d), BIND_32(d + 64)
#define BIND_128(d) BIND_64(d), BIND_64(d + 64)

#if DTYPE != 2
// sums[64, N] (+)= a[16, 64]^T b[16, N], both from shared memory with the 16 as their rows.
#define DEFINE_MULTIPLY(N, COUNT, A, B, ADD)                                                         \
  INLINE void multiply(float (&sums)[COUNT], u64 a, u64 b, int add) {                                \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " ADD ", 0;"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." PTX_TYPE "." PTX_TYPE             \
                 " {" SUMS_##COUNT "}, " A ", " B ", p, 1, 1, 1, 1;}"                                \
                 : BIND_##COUNT(sums)                                                                \
                 : "l"(a), "l"(b), "r"(add));                                                        \
  }
DEFINE_MULTIPLY(64, 32, "%32", "%33", "%34")
DEFINE_MULTIPLY(128, 64, "%64", "%65", "%66")
DEFINE_MULTIPLY(192, 96, "%96", "%97", "%98")
DEFINE_MULTIPLY(256, 128, "%128", "%129", "%130")
#endif

// Four 8 x 8 matrices between shared memory and the layout of accumulators. Lane i gives row i's address.
INLINE void load_matrices(u32 (&pairs)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

INLINE void store_matrices(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
