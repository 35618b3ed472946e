// The types of x, the residual and y, and conversions to and from eight bits.
//
// X_TYPE, RESIDUAL_TYPE and Y_TYPE are each DTYPE, INT8 or FP8. They are given only if one has eight bits.
#pragma once
#include "common.cuh"

#define INT8 3
#define FP8 4

#ifdef X_TYPE
#define HAS_SCALES 1
#else
#define HAS_SCALES 0
#define X_TYPE DTYPE
#define RESIDUAL_TYPE DTYPE
#define Y_TYPE DTYPE
#endif

template <bool IS_BYTE>
struct Storage {
  typedef Element Type;
};
template <>
struct Storage<true> {
  typedef unsigned char Type;
};
typedef Storage<X_TYPE >= INT8>::Type XElement;
typedef Storage<RESIDUAL_TYPE >= INT8>::Type ResidualElement;
typedef Storage<Y_TYPE >= INT8>::Type YElement;

// __frcp_rn without its branch, which only numbers beyond 2^-126 and 2^126 take.
INLINE float reciprocal_of_scale(float scale) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return fmaf(guess, fmaf(-scale, guess, 1.f), guess);
}

// Four bytes, the first lowest. They round to even and saturate. NaN stays in fp8, and is zero in int8.
template <int TYPE>
INLINE u32 to_bytes(float first, float second, float third, float fourth) {
  u32 bytes;
  if constexpr (TYPE == INT8)  // Newer GPUs do this in two instructions.
    asm("{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        "cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, c;}"
        : "=r"(bytes)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
  else
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high};}"
        : "=r"(bytes)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

template <int TYPE>
INLINE float4 from_bytes(u32 bytes) {
  float4 wide;
  if constexpr (TYPE == INT8) {
    // A byte becomes the end of the mantissa of 2^23. That costs less than any conversion instruction.
    auto widened = [&](u32 place) {
      return __uint_as_float(__byte_perm(bytes ^ 0x80808080, 0x4b000000, 0x7440 + place)) - (0x800000 + 128.f);
    };
    wide = {widened(0), widened(1), widened(2), widened(3)};
  } else {
    asm("{.reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd; mov.b32 {low, high}, %4;"
        "cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high; mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;"
        "cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d;}"
        : "=f"(wide.x), "=f"(wide.y), "=f"(wide.z), "=f"(wide.w)
        : "r"(bytes));
  }
  return wide;
}
