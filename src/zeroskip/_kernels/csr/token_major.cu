// A very sparse linear layer on many tokens in the standard layout. It is bound by moving x and y.
//
// A block turns eight tokens around in shared memory, so that each column is one 16-byte cell. A lane then
// walks two neighbouring rows, and its warp writes whole lines of y.
//
// For half precision. x is in aligned runs, and y and the residual in aligned pairs.
#include "unstructured.cuh"

struct Arguments {
  Operands operands;
  const uint4* steps;   // [steps, 32 lanes]: a word is a cell above a value. Two for each row of the lane.
  const int* starts;    // [ceil(rows / 64) + 1], in steps
  Layer layer;
  int rows;
};

constexpr int THREADS = 512, TOKENS = 8, AT_ONCE = 5;

INLINE void apply(float (&sums)[TOKENS], const uint4* cells, u32 nonzero) {
  const float value = low_of(nonzero);
  if (value == 0.f) return;
  float inputs[TOKENS];
  widen(inputs, cells[nonzero >> 16]);
#pragma unroll
  for (int t = 0; t < TOKENS; t++) sums[t] = fmaf(value, inputs[t], sums[t]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint4 cells[];  // Column c is at c ^ (c / 8 % 8), which spreads the stores.
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, first_token = blockIdx.x * TOKENS, tokens = layer.batch - first_token;
  const int warp = warp_index(), sets = (a.rows + 63) / 64;
  await_previous_kernel();

#pragma unroll 1
  for (int run = threadIdx.x; run < layer.group_channels / 8; run += THREADS) {
    uint4 loaded[TOKENS];
    const Element* x = a.operands.x + first_token * layer.x.batch + 8 * run;
#pragma unroll
    for (int t = 0; t < TOKENS; t++, x += layer.x.batch) {
      asm volatile("" : "+l"(x));  // Eight addresses kept across the loop would spill.
      loaded[t] = t < tokens ? __ldcg((const uint4*)x) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      auto word = [&](int t) { return i < 2 ? loaded[t].x : i < 4 ? loaded[t].y : i < 6 ? loaded[t].z : loaded[t].w; };
      auto pair = [&](int t) { return __byte_perm(word(t), word(t + 1), i % 2 ? 0x7632 : 0x5410); };
      cells[8 * run + (i ^ run % 8)] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
  __syncthreads();

  // Lane i holds the bounds of its warp's set number i, of which there are at most 32.
  const int own_set = min(warp + lane * (THREADS / 32), sets - 1);
  const int own_first = __ldg(a.starts + own_set), own_end = __ldg(a.starts + own_set + 1);
  for (int set = warp, turn = 0; set < sets; set += THREADS / 32, turn++) {
    const int end = __shfl_sync(ALL_LANES, own_end, turn);
    float sums[2][TOKENS] = {};
#pragma unroll 1
    for (int step = __shfl_sync(ALL_LANES, own_first, turn); step < end; step += AT_ONCE) {
      uint4 steps[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) steps[i] = step + i < end ? __ldg(a.steps + 32 * (step + i) + lane) : uint4{};
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        apply(sums[0], cells, steps[i].x), apply(sums[1], cells, steps[i].z);
        apply(sums[0], cells, steps[i].y), apply(sums[1], cells, steps[i].w);
      }
    }
    const int row = 64 * set + 2 * lane, safe_row = min(row, a.rows - 2);
    const LoadedAffine affines[] = {load_affine(a.operands, layer.bias_is_float, safe_row),
                                    load_affine(a.operands, layer.bias_is_float, safe_row + 1)};
    u32 residuals[TOKENS] = {};
    if (a.operands.residual) {
      const Element* residual = a.operands.residual + first_token * layer.residual.batch + safe_row;
#pragma unroll
      for (int t = 0; t < TOKENS; t++, residual += layer.residual.batch)
        if (t < tokens) residuals[t] = *(const u32*)residual;
    }
    const Affine first = affines[0].widened(layer.bias_is_float), second = affines[1].widened(layer.bias_is_float);
    Element* y = a.operands.y + first_token * layer.y.batch + row;
#pragma unroll
    for (int t = 0; t < TOKENS; t++, y += layer.y.batch)
      if (t < tokens && row < a.rows)
        *(u32*)y = to_pair(activate(first(sums[0][t]) + low_of(residuals[t]), layer.activation),
                           activate(second(sums[1][t]) + high_of(residuals[t]), layer.activation));
  }
}
