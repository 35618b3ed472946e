// The instructions that only the vector kernels need in eight bits.
#pragma once
#include "eight_bits.cuh"
#include "warp.cuh"

#if X_TYPE == INT8
typedef int Sum;
#define SUM "+r"
#define BYTE_TYPES ".s32.s8.s8"
#define SUM_TYPE ".s32"
#else
typedef float Sum;
#define SUM "+f"
#define BYTE_TYPES ".f32.e4m3.e4m3"
#define SUM_TYPE ".f32"
#endif

// The first, or the second, byte of each of four pairs.
INLINE u32 first_bytes(u32 pairs, u32 more_pairs) { return __byte_perm(pairs, more_pairs, 0x6420); }
INLINE u32 second_bytes(u32 pairs, u32 more_pairs) { return __byte_perm(pairs, more_pairs, 0x7531); }

INLINE u32 joined_bytes(const u32* four) { return first_bytes(both_lows(four[0], four[1]), both_lows(four[2], four[3])); }

INLINE u32 element_or_zero(const unsigned char* base, int offset, bool wanted) {
  u32 element;
  asm volatile(
      "{.reg .pred p; .reg .b64 a; setp.ne.b32 p, %3, 0; mad.wide.s32 a, %2, 1, %1; mov.b32 %0, 0;"
      "@p ld.global.u8 %0, [a];}"
      : "=&r"(element)
      : "l"(base), "r"(offset), "r"((int)wanted));
  return element;
}

// sums[16, 8] += a[16, 32] b[32, 8]. fp8 needs sm_89.
INLINE void multiply_bytes(Sum (&sums)[4], const u32 (&a)[4], u32 b_first, u32 b_second) {
  asm("mma.sync.aligned.m16n8k32.row.col" BYTE_TYPES SUM_TYPE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : SUM(sums[0]), SUM(sums[1]), SUM(sums[2]), SUM(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
}
