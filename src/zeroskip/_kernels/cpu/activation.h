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

// gelu(x) = max(x, 0) - d * tail(d), where d = |x| and tail(d) is the normal distribution's share above d.
// The logarithm of the tail, and a power of two, are minimax polynomials. The result is within 2e-7.
// Each is a long chain, so `count` vectors advance together.
enum { GELUS = REGISTERS / 4 };
INLINE void gelu(vec* x, const int count) {
  static const float logarithm[] = {2.90413477e-5f, -7.32312784e-4f, 7.95375015e-3f, -5.32050534e-2f,
                                    -0.458934866f,  -1.15114493f,    -0.999999098f};
  static const float power[] = {1.32764874e-3f, 9.6755467e-3f, 5.55071328e-2f, 0.240221196f, 0.693146967f, 1.00000007f};
  const float rounder = 0x1.8p23f;
  vec distance[GELUS], rest[GELUS], tail[GELUS];
#define EACH UNROLL for (int k = 0; k < count; k++)
  EACH distance[k] = at_most(splat(6), (vec)((ivec)x[k] & INT32_MAX)), rest[k] = splat(logarithm[0]);
  UNROLL for (int i = 1; i < 7; i++) EACH rest[k] = rest[k] * distance[k] + logarithm[i];
  EACH {
    const vec shifted = rest[k] + rounder;
    rest[k] -= shifted - rounder, tail[k] = splat(power[0]);
    distance[k] *= (vec)(((uvec)shifted + 127) << 23);
  }
  UNROLL for (int i = 1; i < 6; i++) EACH tail[k] = tail[k] * rest[k] + power[i];
  EACH x[k] = at_least(splat(0), x[k]) - distance[k] * tail[k];
#undef EACH
}

// One call for many vectors, since it spills every register.
OUT_OF_LINE void activate_smoothly(vec* values, int count, i64 activation) {
  vec *x = values, *end = values + count;
  for (; activation == GELU && x + GELUS <= end; x += GELUS) gelu(x, GELUS);
  for (; x < end; x++) {
    if (activation == GELU) {
      gelu(x, 1);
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
