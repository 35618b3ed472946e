// RMSNorm of standard tokens, written feature-major.
//
// A block has 16 tokens, which fill a sector of each feature's row. First each warp finds one token's factor.
// Then each thread reads 8 tokens by 8 features again, from the cache, and writes them transposed. Where there
// are few tokens, `parts` blocks each do all of the first and a share of the second.
//
// It needs whole, aligned runs. Constants: X_IS_FLOAT, GAIN_IS_FLOAT.
#include "runs.cuh"

constexpr int TOKENS = 16, RUNS_IN_FLIGHT = 32 / sizeof(Input);

struct Arguments {
  const Input* x;
  const Gain* gain;  // It may be null.
  Element* y;
  i64 x_pitch, y_pitch;  // From token to token, and from feature to feature.
  int tokens, width, part_width;
  float epsilon, offset;
  Divisor by_parts;
};

extern "C" __global__ void __launch_bounds__(32 * TOKENS) kernel(const __grid_constant__ Arguments a) {
  __shared__ float factors[TOKENS];
  let_next_kernel_start();
  const Quotient block = a.by_parts.divide(blockIdx.x);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_token = block.whole * TOKENS;
  const Input* own = a.x + min(first_token + warp, a.tokens - 1) * a.x_pitch;
  await_previous_kernel();

  float sums[2] = {};
  for (int start = lane * RUN; start < a.width; start += RUNS_IN_FLIGHT * 32 * RUN) {
    Run<Input> runs[RUNS_IN_FLIGHT];
#pragma unroll
    for (int r = 0; r < RUNS_IN_FLIGHT; r++) runs[r].load<true>(own + start + r * 32 * RUN, a.width - start - r * 32 * RUN);
#pragma unroll
    for (int i = 0; i < RUNS_IN_FLIGHT * RUN; i++) sums[i % 2] = fmaf(runs[i / RUN][i % RUN], runs[i / RUN][i % RUN], sums[i % 2]);
  }
  const float sum = across_lanes<Sum>(sums[0] + sums[1]);
  if (lane == 0) factors[warp] = rsqrtf(sum / a.width + a.epsilon);
  __syncthreads();

  const int in_block = lane % 2 * RUN, token = first_token + in_block, count = a.tokens - token;
  const int end = count > 0 ? min(a.width, (block.rest + 1) * a.part_width) : 0;
  const float offset = a.gain ? a.offset : 1.f;
  for (int feature = block.rest * a.part_width + threadIdx.x / 2 * RUN; feature < end; feature += blockDim.x / 2 * RUN) {
    Run<Input> runs[RUN];
    Run<Gain> gains;
#pragma unroll
    for (int t = 0; t < RUN; t++) runs[t].load<true>(a.x + (token + t) * a.x_pitch + feature, count - t);
    if (a.gain) gains.load<true>(a.gain + feature, RUN);
#pragma unroll
    for (int f = 0; f < RUN; f++) {
      float values[RUN];
#pragma unroll
      for (int t = 0; t < RUN; t++) values[t] = runs[t][f] * factors[in_block + t] * (gains[f] + offset);
      Run<Element>::of(values).store<false>(a.y + (feature + f) * a.y_pitch + token, count);
    }
  }
}
