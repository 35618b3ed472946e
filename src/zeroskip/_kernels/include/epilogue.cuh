// The operands of a step, and what happens to a sum before it is stored.
#pragma once
#include "eight_bits.cuh"

// The addresses that change from call to call. `scale`, `bias` and `residual` may be null.
struct Operands {
  const XElement* x;
  const float* scale;
  const void* bias;  // float or Element
  const ResidualElement* residual;
  YElement* y;
#if HAS_SCALES  // `Scales` in _kernels/problem.py.
  const float *weight_scale, *sample_scale, *residual_scale, *output_scale;
#endif
};

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU };

INLINE float sigmoid_times(float value, float logit) { return __fdividef(value, 1.f + __expf(-logit)); }

INLINE float at_least(float value, float floor) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
  return value;
#else
  return value < floor ? floor : value;
#endif
}

// The logarithm of the normal distribution's tail is nearly a parabola. This fit makes GELU good to 1.2e-7.
INLINE float gelu(float value) {
  const float size = fminf(fabsf(value), 10.f);
  float tail = ((2.76889244e-5f * size - 7.2066631e-4f) * size + 7.91676324e-3f) * size - 0.0531515635f;
  tail = ((tail * size - 0.458969623f) * size - 1.15113673f) * size - 0.999999351f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return fmaf(-size, tail, at_least(value, 0.f));
}

// A costly activation is compiled in as SMOOTH_ACTIVATION. With 0 there, one variant serves both the
// identity and ReLU. NaN passes through each of them, as in PyTorch.
INLINE float activate(float value, int activation) {
  if (SMOOTH_ACTIVATION == GELU) return gelu(value);
  if (SMOOTH_ACTIVATION == GELU_TANH)
    return sigmoid_times(value, value * (1.59576912f + 0.07135482f * value * value));
  if (SMOOTH_ACTIVATION == SILU) return sigmoid_times(value, value);
  return at_least(value, activation == RELU ? 0.f : MINUS_INFINITY);
}

#if DTYPE != 2 && __CUDA_ARCH__ >= 800
// Rounding keeps the order of numbers, so ReLU can follow it and take two at once.
INLINE u32 activated_pair(float low, float high, int activation) {
  if (SMOOTH_ACTIVATION) return to_pair(activate(low, activation), activate(high, activation));
  constexpr u32 NO_FLOOR = DTYPE == 0 ? 0xfc00fc00 : 0xff80ff80;
  return larger_pair(to_pair(low, high), activation == RELU ? 0 : NO_FLOOR);
}
#endif

// One output channel's scale and bias.
struct Affine {
  float scale = 1.f, bias = 0.f;
  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// The same as it comes from memory. Widening waits for the load, so it can be left until after the product.
struct LoadedAffine {
  float scale = 1.f;
  u32 bias_bits = 0;
  __device__ Affine widened(bool bias_is_float) const {
    return {scale, bias_is_float || DTYPE == 2 ? __uint_as_float(bias_bits) : to_float((Element)bias_bits)};
  }
};

INLINE LoadedAffine load_affine(const Operands& operands, bool bias_is_float, int channel) {
  LoadedAffine affine;
  if (operands.scale) affine.scale = operands.scale[channel];
  if (operands.bias) {
    if (bias_is_float)
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(affine.bias_bits) : "l"((const u32*)operands.bias + channel));
    else
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(affine.bias_bits) : "l"((const u16*)operands.bias + channel));
  }
  return affine;
}

INLINE Affine affine_of(const Operands& operands, bool bias_is_float, int channel) {
  return load_affine(operands, bias_is_float, channel).widened(bias_is_float);
}
