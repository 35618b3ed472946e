// LayerNorm of feature-major tokens, written feature-major or in the standard layout.
//
// A block has RUNS runs of 8 tokens, which fill whole sectors of each feature's row. A thread keeps 8 tokens
// by 8 features in registers, so x is read once, and either layout is written 16 bytes at a time.
//
// Constants: RUNS, which is 2 or 4.
#include "common.cuh"

constexpr int RUN = 8, MOST_WARPS = 16;

struct Arguments {
  const Element *x, *weight, *bias;  // `weight` and `bias` may be null.
  Element* y;
  i64 x_pitch, y_pitch;  // Elements from one feature to the next. 1 in the standard layout.
  int tokens, features;
  float epsilon;
};

struct Run {
  union {
    uint4 vector;
    Element elements[RUN];
  };
};

// Turns each thread's sums for its 8 tokens into their means over all features.
INLINE void average(float (&sums)[RUN], float (&partial)[MOST_WARPS][RUNS][RUN], int features) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int t = 0; t < RUN; t++) {
#pragma unroll
    for (int distance = RUNS; distance < 32; distance *= 2) sums[t] += __shfl_xor_sync(ALL_LANES, sums[t], distance);
    if (lane < RUNS) partial[threadIdx.x / 32][lane][t] = sums[t];
  }
  __syncthreads();
  float total = 0.f;  // Of token `lane` of the block.
  for (int warp = 0; warp < blockDim.x / 32; warp++) total += partial[warp][lane / RUN % RUNS][lane % RUN];
#pragma unroll
  for (int t = 0; t < RUN; t++) sums[t] = __shfl_sync(ALL_LANES, total, lane % RUNS * RUN + t) * (1.f / features);
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS) kernel(const __grid_constant__ Arguments a) {
  __shared__ float partial[2][MOST_WARPS][RUNS][RUN];
  const int token = (blockIdx.x * RUNS + threadIdx.x % RUNS) * RUN, feature = threadIdx.x / RUNS * RUN;
  const int count = feature < a.features ? min(RUN, a.tokens - token) : 0;
  await_previous_kernel();

  // A short last run is read whole. It ends inside an aligned 16 bytes, and tokens do not mix.
  Run rows[RUN] = {}, weights = {}, biases = {};
  if (count > 0) {
#pragma unroll
    for (int f = 0; f < RUN; f++) rows[f].vector = *(const uint4*)(a.x + (feature + f) * a.x_pitch + token);
    if (a.weight) weights.vector = *(const uint4*)(a.weight + feature);
    if (a.bias) biases.vector = *(const uint4*)(a.bias + feature);
  }
  float means[RUN] = {}, scales[RUN] = {};
#pragma unroll
  for (int i = 0; i < RUN * RUN; i++) means[i % RUN] += to_float(rows[i / RUN].elements[i % RUN]);
  average(means, partial[0], a.features);
  if (count > 0) {
#pragma unroll
    for (int i = 0; i < RUN * RUN; i++) {
      const float centred = to_float(rows[i / RUN].elements[i % RUN]) - means[i % RUN];
      scales[i % RUN] = fmaf(centred, centred, scales[i % RUN]);
    }
  }
  average(scales, partial[1], a.features);
  if (count <= 0) return;

#pragma unroll
  for (int t = 0; t < RUN; t++) scales[t] = rsqrtf(scales[t] + a.epsilon);
#pragma unroll
  for (int f = 0; f < RUN; f++) {
    const float weight = a.weight ? to_float(weights.elements[f]) : 1.f, bias = to_float(biases.elements[f]);
#pragma unroll
    for (int t = 0; t < RUN; t++)
      rows[f].elements[t] = to_element(fmaf((to_float(rows[f].elements[t]) - means[t]) * scales[t], weight, bias));
  }

  if (a.y_pitch == 1) {
#pragma unroll
    for (int t = 0; t < RUN; t++) {
      Run run;
#pragma unroll
      for (int f = 0; f < RUN; f++) run.elements[f] = rows[f].elements[t];
      if (t < count) *(uint4*)(a.y + (i64)(token + t) * a.features + feature) = run.vector;
    }
    return;
  }
#pragma unroll
  for (int f = 0; f < RUN; f++) {
    Element* y = a.y + (feature + f) * a.y_pitch + token;
    if (count == RUN) *(uint4*)y = rows[f].vector;
#pragma unroll
    for (int t = 0; t < RUN - 1; t++)
      if (count < RUN && t < count) y[t] = rows[f].elements[t];
  }
}
