// The scale of a sample that is rounded to Y_TYPE. IS_STATIC says that its range is fixed.
#pragma once
#include "eight_bits.cuh"

constexpr u32 INFINITY_BITS = 0x7f800000, NAN_BITS = 0x7fffffff;

// Magnitudes are kept as bits, which order as integers do, with NaN on top.
INLINE u32 larger_magnitude(u32 largest, float value) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+r"(largest) : "f"(fabsf(value)));
  return largest;
#else
  return max(largest, __float_as_uint(value) & NAN_BITS);
#endif
}

INLINE float scale_for(u32 largest) {
  if (IS_STATIC) return largest > INFINITY_BITS ? __uint_as_float(NAN_BITS) : 1.f;
  if (largest >= INFINITY_BITS) return __uint_as_float(NAN_BITS);
  return fmaxf(__uint_as_float(largest) / (Y_TYPE == INT8 ? 127.f : 448.f), 0x1p-100f);
}
