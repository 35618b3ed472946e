// The operands of a step, and what happens to a sum before it is stored.
#pragma once
#include "common.cuh"

// The addresses that change from call to call. `scale`, `bias` and `residual` may be null.
struct Operands {
  const Element* x;
  const float* scale;
  const void* bias;  // float or Element
  const Element* residual;
  Element* y;
};

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU };

INLINE float sigmoid_times(float value, float logit) { return __fdividef(value, 1.f + __expf(-logit)); }

// A costly activation is compiled in as SMOOTH_ACTIVATION. With 0 there, one variant serves both the
// identity and ReLU. NaN passes through each of them, as in PyTorch.
INLINE float activate(float value, int activation) {
  if (SMOOTH_ACTIVATION == GELU) return 0.5f * value * (1.f + erff(value * 0.70710678f));
  if (SMOOTH_ACTIVATION == GELU_TANH)
    return sigmoid_times(value, value * (1.59576912f + 0.07135482f * value * value));
  if (SMOOTH_ACTIVATION == SILU) return sigmoid_times(value, value);
  float floor = activation == RELU ? 0.f : MINUS_INFINITY;
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
  return value;
#else
  return value < floor ? floor : value;
#endif
}

// One output channel's scale and bias.
struct Affine {
  float scale = 1.f, bias = 0.f;
  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

INLINE Affine affine_of(const Operands& operands, bool bias_is_float, int channel) {
  Affine affine;
  if (operands.scale) affine.scale = operands.scale[channel];
  if (operands.bias)
    affine.bias = bias_is_float ? ((const float*)operands.bias)[channel]
                                : to_float(((const Element*)operands.bias)[channel]);
  return affine;
}
