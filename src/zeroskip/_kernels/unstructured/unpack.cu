// Writes a bitmask weight out as a dense matrix, at y. It serves layers with too many tokens to skip zeros.
//
// A thread takes one byte of the mask, so half a warp takes a segment. It counts the bits before its own,
// picks up its values, and stores eight columns at once.
#include "unstructured.cuh"

constexpr int THREADS = 256, LANES = SEGMENT / 8;

struct Arguments {
  Operands operands;
  Bitmask weight;
  Divisor by_segments;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  const Bitmask& weight = a.weight;
  const Quotient place = a.by_segments.divide(blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES);
  const int row = place.whole, lane = threadIdx.x % LANES, byte = place.rest * LANES + lane;
  const bool exists = row < weight.rows && byte < weight.pitch;
  const u32 bits = exists ? __ldg(weight.bits + (u32)(row * weight.pitch + byte)) : 0;
  const int start = exists ? weight.start(row / 16, row % 16, place.rest) : 0;

  int up_to_own = __popc(bits);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, up_to_own, distance, LANES);
    if (lane >= distance) up_to_own += earlier;
  }
  const Element* value = weight.values + (start + up_to_own - __popc(bits));
  u32 run[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    run[i] = bits_or_zero(value, ~bits >> i & 1);
    value += bits >> i & 1;
  }

  await_previous_kernel();
  if (!exists) return;
  Element* y = a.operands.y + (i64)row * weight.columns + 8 * byte;
  if (weight.columns % 8) {
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (8 * byte + i < weight.columns) y[i] = DTYPE == 2 ? (Element)__uint_as_float(run[i]) : (Element)run[i];
  } else if (DTYPE == 2) {
    ((uint4*)y)[0] = {run[0], run[1], run[2], run[3]};
    ((uint4*)y)[1] = {run[4], run[5], run[6], run[7]};
  } else {
    *(uint4*)y = {run[0] | run[1] << 16, run[2] | run[3] << 16, run[4] | run[5] << 16, run[6] | run[7] << 16};
  }
}
