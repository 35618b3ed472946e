// What happens to a sum whose weights have eight bits before it is stored. `Scales` in _kernels/problem.py defines it.
#pragma once
#include "runs_of_eight.cuh"
#include "weight.cuh"

// One output channel's scales and bias, folded together. The output's scale stays apart only behind a smooth activation.
struct Terms {
  float product, bias, residual, output;

  // For `rounded`, which still owes a ReLU.
  __device__ float operator()(Sum sum, float sample, bool has_residual, float added) const {
    float value = fmaf(SAMPLE_SCALES ? (float)sum * sample : (float)sum, product, bias);
    if (has_residual) value = fmaf(added, residual, value);
    if (SMOOTH_ACTIVATION) value = activate(value, 0);
    return SMOOTH_ACTIVATION && Y_TYPE >= INT8 ? value * output : value;
  }
};

// The same as they come from memory. Folding waits for the loads, so it can be left until after the product.
struct LoadedTerms {
  LoadedAffine affine;
  float weight, sample = 1.f, residual = 1.f, output = 1.f;

  __device__ LoadedTerms(const Operands& operands, bool bias_is_float, int channel)
      : affine(load_affine(operands, bias_is_float, channel)), weight(operands.weight_scale[channel]) {
    if (!SAMPLE_SCALES && operands.sample_scale) sample = *operands.sample_scale;
    if (RESIDUAL_TYPE >= INT8 && operands.residual) residual = operands.residual_scale[channel];
    if (Y_TYPE >= INT8) output = operands.output_scale[channel];
  }

  __device__ Terms folded(bool bias_is_float) const {
    const Affine wide = affine.widened(bias_is_float);
    const float inverse = Y_TYPE >= INT8 ? __fdividef(1.f, output) : 1.f, early = SMOOTH_ACTIVATION ? 1.f : inverse;
    return {weight * sample * wide.scale * early, wide.bias * early, residual * early, inverse};
  }
};

template <int SIZE> struct Unsigned { typedef u32 Type; };
template <> struct Unsigned<2> { typedef u16 Type; };
template <> struct Unsigned<1> { typedef unsigned char Type; };
template <int TYPE>
using Bits = typename Unsigned<SIZE_OF<TYPE>>::Type;

template <int TYPE>
INLINE void widen(float (&wide)[8], const Eight<TYPE>& eight) {
#pragma unroll
  for (int i = 0; i < 2 * SIZE_OF<TYPE>; i++) {
    if constexpr (TYPE >= INT8) {
      const float4 four = from_bytes<TYPE>(eight.words[i]);
      wide[4 * i] = four.x, wide[4 * i + 1] = four.y, wide[4 * i + 2] = four.z, wide[4 * i + 3] = four.w;
    } else {
#if DTYPE == 2
      wide[i] = __uint_as_float(eight.words[i]);
#else
      wide[2 * i] = low_of(eight.words[i]), wide[2 * i + 1] = high_of(eight.words[i]);
#endif
    }
  }
}

// Rounding keeps the order of numbers, so ReLU follows it and takes a word at once. NaN comes out positive, and stays.
INLINE Eight<Y_TYPE> rounded(const float (&wide)[8], int activation) {
  const bool is_relu = !SMOOTH_ACTIVATION && activation == RELU;
  Eight<Y_TYPE> eight;
#pragma unroll
  for (int i = 0; i < 2 * SIZE_OF<Y_TYPE>; i++) {
#if Y_TYPE >= INT8
    const u32 bytes = to_bytes<Y_TYPE>(wide[4 * i], wide[4 * i + 1], wide[4 * i + 2], wide[4 * i + 3]);
    u32 negative;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(negative) : "r"(bytes), "r"(is_relu ? 0xba98 : 0x4444));
    eight.words[i] = SMOOTH_ACTIVATION ? bytes : bytes & ~negative;
#elif DTYPE == 2
    eight.words[i] = __float_as_uint(SMOOTH_ACTIVATION ? wide[i] : at_least(wide[i], is_relu ? 0.f : MINUS_INFINITY));
#else
    eight.words[i] = SMOOTH_ACTIVATION ? to_pair(wide[2 * i], wide[2 * i + 1]) : activated_pair(wide[2 * i], wide[2 * i + 1], is_relu);
#endif
  }
  return eight;
}
