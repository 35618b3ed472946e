// The instruction of warpgroup.cu, for each type and each width.
#pragma once
#include "warpgroup_plan.cuh"

#define SUMS_52 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51"
#define SUMS_56 SUMS_52 ",%52,%53,%54,%55"
#define SUMS_88 SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_100 SUMS_96 ",%96,%97,%98,%99"
#define SUMS_104 SUMS_100 ",%100,%101,%102,%103"
#define BIND_52(d) BIND_32(d), BIND_16(d + 32), BIND_4(d + 48)
#define BIND_56(d) BIND_52(d), BIND_4(d + 52)
#define BIND_88(d) BIND_64(d), BIND_16(d + 64), BIND_8(d + 80)
#define BIND_100(d) BIND_96(d), BIND_4(d + 96)
#define BIND_104(d) BIND_96(d), BIND_8(d + 96)

#if X_TYPE == INT8
#define TYPES ".s32.s8.s8"
#define OPTIONS(TRANSPOSED) ""
#elif X_TYPE == FP8
#define TYPES ".f32.e4m3.e4m3"
#define OPTIONS(TRANSPOSED) ", 1, 1"
#else
#define TYPES ".f32." PTX_TYPE "." PTX_TYPE
#define OPTIONS(TRANSPOSED) ", 1, 1, 0, %" #TRANSPOSED
#endif

#if SPARSE
#define SPARSITY ".sp"
#define CODES(METADATA, SELECTOR) ", %" #METADATA ", %" #SELECTOR
#else
#define SPARSITY ""
#define CODES(METADATA, SELECTOR) ""
#endif

#if SPARSE && HAS_SCALES
#define DEPTH "k64"
#else
#define DEPTH "k32"
#endif

// A product takes a slice of a step: 32 bytes of each row's values, and this many of each position of x.
constexpr int SLICES = STEP_VALUES / 32, X_SLICE_BYTES = STEP_BYTES / SLICES;

// sums[64, N] (+)= a slice of the values times that of x. In half precision two slices share their metadata.
#define DEFINE_SLICE(N, COUNT, VALUES, X, METADATA, ADD, SELECTOR, TRANSPOSED)                                       \
  template <int SLICE>                                                                                               \
  INLINE void multiply_slice(Sum (&sums)[COUNT], u64 values, u64 x, u32 metadata, int add) {                         \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                       \
                 "wgmma.mma_async" SPARSITY ".sync.aligned.m64n" #N DEPTH TYPES " {" SUMS_##COUNT "}, %" #VALUES     \
                 ", %" #X CODES(METADATA, SELECTOR) ", p" OPTIONS(TRANSPOSED) ";}"                                   \
                 : BIND_##COUNT(sums)                                                                                \
                 : "l"(values), "l"(x), "r"(metadata), "r"(add), "n"(HAS_SCALES ? 0 : SLICE), "n"((int)(INPUT == GATHERED))); \
  }
DEFINE_SLICE(16, 8, 8, 9, 10, 11, 12, 13)
DEFINE_SLICE(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_SLICE(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_SLICE(104, 52, 52, 53, 54, 55, 56, 57)
DEFINE_SLICE(112, 56, 56, 57, 58, 59, 60, 61)
DEFINE_SLICE(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_SLICE(176, 88, 88, 89, 90, 91, 92, 93)
DEFINE_SLICE(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_SLICE(200, 100, 100, 101, 102, 103, 104, 105)
DEFINE_SLICE(208, 104, 104, 105, 106, 107, 108, 109)
DEFINE_SLICE(256, 128, 128, 129, 130, 131, 132, 133)

struct Metadata {
  u32 of[STACK][SPARSE ? STEP_CODES : 1];
};

// Starts the products of a step, from SLICE on.
template <int SLICE = 0>
INLINE void multiply_step(Sum (&sums)[STACK][WIDTH / 2], u64 values, u64 x, const Metadata& metadata, int add) {
  constexpr int X_ADVANCE = (INPUT == GATHERED ? 32 * 128 : X_SLICE_BYTES) / 16;
#pragma unroll
  for (int i = 0; i < STACK; i++)
    multiply_slice<SLICE>(sums[i], values + i * (64 * STEP_VALUES / 16) + 2 * SLICE, x + SLICE * X_ADVANCE,
                          SPARSE ? metadata.of[i][SLICE * STEP_CODES / SLICES] : 0, add);
  if constexpr (SLICE + 1 < SLICES) multiply_step<SLICE + 1>(sums, values, x, metadata, 1);
}
