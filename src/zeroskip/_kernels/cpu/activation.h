// The activations, on whole vectors. Each lets NaN through, as PyTorch's do.
#pragma once

#include "simd.h"

enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU };

// e^x = 2^n * e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. It saturates to zero and infinity.
INLINE vec exponential(vec x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  x = choose(x < -88.0f, splat(-88.0f), choose(x > 89.0f, splat(89.0f), x));
  vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec tail = ((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24;
  vec series = (((tail * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return series * (vec)((((ivec)shifted + 127) & 0xff) << 23);
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun. It is within 1e-7.
INLINE vec normal_share_below(vec x) {
  vec distance = (vec)((ivec)x & INT32_MAX) * 0.707106781f;
  vec t = 1.0f / (1.0f + 0.3275911f * distance);
  vec series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  vec tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return choose(x < 0.0f, tail, 1.0f - tail);
}

OUT_OF_LINE vec activate_smoothly(vec x, i64 activation) {
  if (activation == GELU) return x * normal_share_below(x);
  vec gate = activation == SILU ? x : 1.595769122f * (x + 0.044715f * x * x * x);
  return x / (1.0f + exponential(-gate));
}

INLINE vec activate(vec x, i64 activation) {
  if (activation == NO_ACTIVATION) return x;
  return activation == RELU ? at_least(splat(0), x) : activate_smoothly(x, activation);
}
