// Warp-wide products and loads, for sm_80 and newer. Below, g = lane / 4 and q = lane % 4.
#pragma once
#include "common.cuh"

#if DTYPE != 2
// sums[16, 8] += a[16, 16] b[16, 8].
INLINE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b_first, u32 b_second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
}
#endif

// Four 8 x 8 matrices from shared memory. Lane i gives row i's address, and gets column g of rows 2 q and
// 2 q + 1 of each.
INLINE void load_transposed(u32& first, u32& second, u32& third, u32& fourth, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(address)
               : "memory");
}

INLINE void load_transposed(u32 (&pairs)[4], u32 address) { load_transposed(pairs[0], pairs[1], pairs[2], pairs[3], address); }

INLINE u32 both_lows(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
INLINE u32 both_highs(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

// The next two are written out because the compiler would make each load wait for the one before it.
INLINE u32 element_or_zero(const Element* base, int offset, bool wanted) {
  u32 element;
  asm volatile(
      "{.reg .pred p; .reg .b64 a; setp.ne.b32 p, %3, 0; mad.wide.s32 a, %2, 2, %1; mov.b32 %0, 0;"
      "@p ld.global.u16 %0, [a];}"
      : "=&r"(element)
      : "l"(base), "r"(offset), "r"((int)wanted));
  return element;
}

// Keeps weights from pushing the inputs out of L1.
#define READ_ONCE "ld.global.nc.L1::evict_first.L2::128B"

// Loads COUNT adjacent weights, or leaves the old ones, which is harmless where they meet inputs of zero.
template <int COUNT>
INLINE void load_or_keep(u32 (&w)[(COUNT + 1) / 2], const Element* source, bool wanted) {
  if constexpr (COUNT == 8)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p " READ_ONCE ".v4.u32 {%0,%1,%2,%3}, [%4];}"
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(source), "r"((int)wanted));
  else if constexpr (COUNT == 4)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p " READ_ONCE ".v2.u32 {%0,%1}, [%2];}"
                 : "+r"(w[0]), "+r"(w[1])
                 : "l"(source), "r"((int)wanted));
  else if constexpr (COUNT == 2)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u32 %0, [%1];}"
                 : "+r"(w[0])
                 : "l"(source), "r"((int)wanted));
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
                 : "+r"(w[0])
                 : "l"(source), "r"((int)wanted));
}
