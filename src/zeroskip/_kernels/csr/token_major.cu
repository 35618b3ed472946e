// A very sparse linear layer on many tokens in the standard layout. It is bound by moving x and y.
//
// A block turns eight tokens around in shared memory, so that each column is one 16-byte cell. A lane then
// walks two neighbouring rows, and its warp writes whole lines of y.
//
// Constants: THREADS. For half precision. x is in aligned runs, and y and the residual in aligned pairs.
#include "unstructured.cuh"

struct Arguments {
  Operands operands;
  const u32* nonzeros;  // [steps, 32 lanes, 4]: a cell above a value. Two for each row of the lane.
  const int* starts;    // [ceil(rows / 64) + 1], in steps
  Layer layer;
  int rows;
};

constexpr int TOKENS = 8;

INLINE void apply(float (&sums)[TOKENS], const uint4* cells, u32 nonzero) {
  const float value = low_of(nonzero);
  if (value == 0.f) return;
  float inputs[TOKENS];
  widen(inputs, cells[nonzero >> 16]);
#pragma unroll
  for (int t = 0; t < TOKENS; t++) sums[t] = fmaf(value, inputs[t], sums[t]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint4 cells[];  // Column c is at c ^ (c / 8 % 8), which spreads the stores.
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, first_token = blockIdx.x * TOKENS, tokens = layer.batch - first_token;
  const int warp = warp_index(), sets = (a.rows + 63) / 64;
  await_previous_kernel();

  for (int run = threadIdx.x; run < layer.group_channels / 8; run += THREADS) {
    uint4 loaded[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++)
      loaded[t] = ((const uint4*)(a.operands.x + (first_token + min(t, tokens - 1)) * layer.x.batch))[run];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      auto word = [&](int t) { return i < 2 ? loaded[t].x : i < 4 ? loaded[t].y : i < 6 ? loaded[t].z : loaded[t].w; };
      auto pair = [&](int t) { return __byte_perm(word(t), word(t + 1), i % 2 ? 0x7632 : 0x5410); };
      cells[8 * run + (i ^ run % 8)] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
  __syncthreads();

  // A warp takes adjacent sets of rows, so its steps are adjacent too, and it can read two ahead.
  const int first_set = sets * warp / (THREADS / 32), end_set = sets * (warp + 1) / (THREADS / 32);
  int step = __ldg(a.starts + first_set), end = __ldg(a.starts + min(first_set + 1, sets));
  const uint4* const steps = (const uint4*)a.nonzeros + lane;
  uint4 next = __ldg(steps + 32 * step), after_next = __ldg(steps + 32 * (step + 1));
  for (int set = first_set; set < end_set; set++) {
    const int row = 64 * set + 2 * lane, next_end = __ldg(a.starts + min(set + 2, sets));
    const int safe_row = min(row, a.rows - 2);
    const LoadedAffine affines[] = {load_affine(a.operands, layer.bias_is_float, safe_row),
                                    load_affine(a.operands, layer.bias_is_float, safe_row + 1)};
    u32 residuals[TOKENS] = {};
    if (a.operands.residual) {
#pragma unroll
      for (int t = 0; t < TOKENS; t++)
        residuals[t] = *(const u32*)(a.operands.residual + (first_token + min(t, tokens - 1)) * layer.residual.batch + safe_row);
    }
    float sums[2][TOKENS] = {};
#pragma unroll 1
    for (; step < end; step++) {
      const uint4 own = next;
      next = after_next, after_next = __ldg(steps + 32 * (step + 2));
      apply(sums[0], cells, own.x), apply(sums[1], cells, own.z);
      apply(sums[0], cells, own.y), apply(sums[1], cells, own.w);
    }
    end = next_end;
    const Affine first = affines[0].widened(layer.bias_is_float), second = affines[1].widened(layer.bias_is_float);
    Element* y = a.operands.y + first_token * layer.y.batch + row;
#pragma unroll
    for (int t = 0; t < TOKENS; t++, y += layer.y.batch)
      if (t < tokens && row < a.rows)
        *(u32*)y = to_pair(activate(first(sums[0][t]) + low_of(residuals[t]), layer.activation),
                           activate(second(sums[1][t]) + high_of(residuals[t]), layer.activation));
  }
}
