// The instruction of the kernels on mma.sync, for each type.
#pragma once
#include "weight.cuh"

#if X_TYPE == INT8
#define TYPES ".s32.s8.s8.s32"
#elif X_TYPE == FP8
#define TYPES ".f32.e4m3.e4m3.f32"
#else
#define TYPES ".f32." PTX_TYPE "." PTX_TYPE ".f32"
#endif

#if X_TYPE >= INT8
#define SPARSE_SHAPE "m16n8k64"
#define DENSE_SHAPE "m16n8k32"
#else
#define SPARSE_SHAPE "m16n8k32"
#define DENSE_SHAPE "m16n8k16"
#endif

constexpr int HALF_SLICES = SLICES / 2;

// sums[16, 8] += values x, for one half of a step. In half precision SELECTOR says which two of each four lanes
// hold the metadata.
template <int SELECTOR>
INLINE void multiply_tile(Sum (&sums)[4], const u32 (&values)[HALF_SLICES][4], const u32 (&x)[4], u32 metadata) {
#pragma unroll
  for (int i = 0; i < HALF_SLICES; i++) {
    const u32* v = values[i];
#if SPARSE
    asm("mma.sp::ordered_metadata.sync.aligned." SPARSE_SHAPE ".row.col" TYPES
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"
        : BIND_4(sums)
        : "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(metadata),
          "n"(SELECTOR % X_SIZE));
#else
    asm("mma.sync.aligned." DENSE_SHAPE ".row.col" TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : BIND_4(sums)
        : "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(x[2 * i]), "r"(x[2 * i + 1]));
#endif
  }
}
