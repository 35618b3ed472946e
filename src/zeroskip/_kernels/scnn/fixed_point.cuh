// The product of a listed input and a weight, in 32-bit fixed point.
//
// The upper half of an integer product is slow enough to hold up the atomics. A multiply-add of doubles gives
// as many bits, and is faster on the GPUs that have doubles at half the rate of floats.
#pragma once
#include "common.cuh"

#define HAS_FAST_DOUBLES (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900)

// An input, and the offset of its pixel among the sums, in bytes.
struct alignas(8) Nonzero {
  u32 low, high;
#if HAS_FAST_DOUBLES
  // The two words are the input as a double, whose last bits lie far below what a sum keeps and hold the offset.
  __device__ static Nonzero of(float value, int offset) {
    return {(DTYPE == 2 ? __double2loint(value) & ~0xfffffu : 0) | offset, (u32)__double2hiint(value)};
  }
  __device__ int offset() const { return DTYPE == 2 ? low & 0xfffff : low; }
  __device__ float value() const { return __hiloint2double(high, low - offset()); }
#else
  __device__ static Nonzero of(float value, int offset) { return {(u32)offset, __float_as_uint(value)}; }
  __device__ int offset() const { return low; }
  __device__ float value() const { return __uint_as_float(high); }
#endif
};

// A weight whose products with inputs come out in fixed point, rounded. Inputs times `scale` fill 31 bits, and the
// sum of a filter's weights 32. Of their products' 64 bits the upper half is kept, so no sum overflows.
struct Factor {
#if HAS_FAST_DOUBLES
  double weight;
  __device__ static Factor of(float weight, float scale) { return {(double)weight * (scale * 0x1p-32)}; }
  // In a double of this size, the lower word is the integer part.
  __device__ int times(Nonzero input) const { return __double2loint(fma(__hiloint2double(input.high, input.low), weight, 0x1.8p52)); }
#else
  int weight;
  float scale;
  __device__ static Factor of(float weight, float scale) { return {__float2int_rn(weight), scale}; }
  __device__ int times(Nonzero input) const {
    int high;  // Written this way it is one instruction.
    asm("{.reg .b32 low; mad.lo.cc.s32 low, %1, %2, 0x80000000; madc.hi.s32 %0, %1, %2, 0;}"
        : "=r"(high)
        : "r"(__float2int_rn(input.value() * scale)), "r"(weight));
    return high;
  }
#endif
};
