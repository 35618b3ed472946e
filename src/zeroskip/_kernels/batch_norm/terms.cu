// The scale and the shift of many BatchNorms in one launch, a block for each.
//
// A model's statistics are so read on every call, and no edit of them can be missed.
#include "common.cuh"

constexpr int MOST_NORMS = 64, VECTORS = 5;
enum Vector { MEAN, VARIANCE, WEIGHT, BIAS, LAYER_BIAS };

struct Norm {
  const void* vectors[VECTORS];  // The last three may be null.
  int channels, start;
  float epsilon;
  u32 types;  // Two bits for each vector, as DTYPE counts them.
};

struct Arguments {
  float *scales, *shifts;
  Norm norms[MOST_NORMS];
};

INLINE float read(const Norm& norm, int vector, int channel, float absent) {
  const void* values = norm.vectors[vector];
  const u32 type = norm.types >> 2 * vector & 3;
  if (!values) return absent;
  if (type == 2) return ((const float*)values)[channel];
  const u16 bits = ((const u16*)values)[channel];
  return type == 0 ? to_float(bits) : __uint_as_float((u32)bits << 16);
}

extern "C" __global__ void __launch_bounds__(1024) kernel(const __grid_constant__ Arguments a) {
  const Norm& norm = a.norms[blockIdx.x];
  await_previous_kernel();
  for (int channel = threadIdx.x; channel < norm.channels; channel += blockDim.x) {
    float values[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) values[i] = read(norm, i, channel, i == WEIGHT);
    const float scale = values[WEIGHT] / sqrtf(values[VARIANCE] + norm.epsilon);
    a.scales[norm.start + channel] = scale;
    a.shifts[norm.start + channel] = (values[LAYER_BIAS] - values[MEAN]) * scale + values[BIAS];
  }
}
