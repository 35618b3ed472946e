// The activations, on whole vectors. Each lets NaN through, as PyTorch's do.
#pragma once

#include "simd.h"

// library.py lists them in this order.
enum { NO_ACTIVATION, RELU, RELU6, HARDSWISH, GELU, GELU_TANH, SILU };

// e^x = 2^n * e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. It saturates to zero and infinity.
INLINE vec exponential(vec x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  x = at_most(splat(89), at_least(splat(-88), x));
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

// One call for many vectors, since it spills every register and each vector is a long chain.
OUT_OF_LINE void activate_smoothly(vec* values, int count, i64 activation) {
  for (vec* x = values; x < values + count; x++) {
    if (activation == GELU) {
      *x *= normal_share_below(*x);
    } else {
      vec gate = activation == SILU ? *x : 1.595769122f * (*x + 0.044715f * *x * *x * *x);
      *x /= 1.0f + exponential(-gate);
    }
  }
}

INLINE vec up_to_six(vec x) { return at_most(splat(6), at_least(splat(0), x)); }

// For activations up to HARDSWISH.
INLINE void activate_piecewise(vec* x, const int count, i64 activation) {
  if (activation == RELU) {
    UNROLL for (int k = 0; k < count; k++) x[k] = at_least(splat(0), x[k]);
  } else if (activation == RELU6) {
    UNROLL for (int k = 0; k < count; k++) x[k] = up_to_six(x[k]);
  } else if (activation == HARDSWISH) {
    UNROLL for (int k = 0; k < count; k++) x[k] *= up_to_six(x[k] + 3.0f) * (1.0f / 6);
  }
}

// Of up to 16 vectors.
INLINE void activate_all(vec* x, const int count, i64 activation) {
  activate_piecewise(x, count, activation);
  if (activation <= HARDSWISH) return;
  vec spilled[16];  // So that x itself can stay in registers.
  UNROLL for (int k = 0; k < count; k++) spilled[k] = x[k];
  activate_smoothly(spilled, count, activation);
  UNROLL for (int k = 0; k < count; k++) x[k] = spilled[k];
}

INLINE vec activate(vec x, i64 activation) {
  activate_all(&x, 1, activation);
  return x;
}
