// The scales of the vector kernels in eight bits.
#pragma once
#include "groups.cuh"

// One row's epilogue:  y = activation(sum * sample_scale * scale + bias + residual * residual_scale) * last.
struct Terms {
  float scale, bias, residual_scale, last;
};

// What they are made of. Folding waits for the loads, so it is left until after the product.
struct LoadedTerms {
  LoadedAffine affine;
  float weight_scale, residual_scale, output_scale;

  __device__ void load(const Arguments& a, int row) {
    affine = load_affine(a.operands, a.layer.bias_is_float, row);
    weight_scale = a.operands.weight_scale[row];
    residual_scale = RESIDUAL_TYPE >= INT8 && a.operands.residual ? a.operands.residual_scale[row] : 1.f;
    output_scale = Y_TYPE >= INT8 ? a.operands.output_scale[row] : 1.f;
  }

  // A positive factor passes through ReLU, so `last` is one unless the activation is smooth.
  __device__ Terms folded(const Arguments& a) const {
    const Affine wide = affine.widened(a.layer.bias_is_float);
    const float inverse = Y_TYPE >= INT8 ? __fdividef(1.f, output_scale) : 1.f, early = SMOOTH_ACTIVATION ? 1.f : inverse;
    return {weight_scale * wide.scale * early, wide.bias * early, residual_scale * early, SMOOTH_ACTIVATION ? inverse : 1.f};
  }
};

// The remainder serves one scale for all, a padded batch, and images that were unfolded into tokens.
INLINE float sample_scale_of(const Arguments& a, int sample) {
  return a.operands.sample_scale ? a.operands.sample_scale[a.by_sample_scales.divide(sample).rest] : 1.f;
}
