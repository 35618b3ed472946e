// Copies rows of 16-bit elements that start anywhere to rows of whole, aligned runs of eight, padded with zeros.
//
// Both sides move 16 aligned bytes at a time, which are shifted in registers. A row may be written several times, each
// copy moved along by some more elements. `Rows` in realign.py describes the arguments.
#include "epilogue.cuh"

constexpr int THREADS = 128, RUNS = 4;  // The last are a thread's.

struct Arguments {
  Operands operands;
  i64 x_pitch, y_pitch, copy_pitch, y_span;
  int rows, length, first_shift, shift_step;
  Divisor by_runs, by_copies;
};

INLINE uint4 shifted(uint4 low, uint4 high, int skew) {
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = skew & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; i++) words[i] = skew & 2 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], skew % 2 * 16);
  return {words[0], words[1], words[2], words[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  const Element* sources[RUNS];
  i64 places[RUNS];
  u32 inside[RUNS];  // a bit for each element
#pragma unroll
  for (int i = 0; i < RUNS; i++) {
    const Quotient run = a.by_runs.divide((blockIdx.x * RUNS + i) * THREADS + threadIdx.x), copy = a.by_copies.divide(run.whole);
    const int first = run.rest * 8 + a.first_shift + copy.rest * a.shift_step;
    const bool exists = copy.whole < a.rows;
    auto bits_before = [&](int place) { return (1u << max(0, min(8, place - first))) - 1; };
    sources[i] = a.operands.x + copy.whole * a.x_pitch + first;
    places[i] = exists ? copy.whole * a.y_pitch + copy.rest * a.copy_pitch + run.rest * 8 : a.y_span;
    inside[i] = exists ? bits_before(a.length) - bits_before(0) : 0;
  }
  await_previous_kernel_after(inside[RUNS - 1] + 1);
  uint4 low[RUNS] = {}, high[RUNS] = {};
#pragma unroll
  for (int i = 0; i < RUNS; i++) {
    const int skew = (u64)sources[i] % 16 / 2;
    if (inside[i] << skew & 0xff) low[i] = *(const uint4*)(sources[i] - skew);
    if (inside[i] << skew >> 8) high[i] = *(const uint4*)(sources[i] - skew + 8);
  }
#pragma unroll
  for (int i = 0; i < RUNS; i++) {
    uint4 run = shifted(low[i], high[i], (u64)sources[i] % 16 / 2);
    u32* words = &run.x;
#pragma unroll
    for (int j = 0; j < 4; j++) words[j] &= (inside[i] >> 2 * j & 1) * 0xffff | (inside[i] >> 2 * j & 2) * 0x7fff8000;
    Element* y = a.operands.y + places[i];
    if (places[i] + 8 <= a.y_span)
      *(uint4*)y = run;
    else if (places[i] < a.y_span)
#pragma unroll
      for (int j = 0; j < 7; j++)
        if (places[i] + j < a.y_span) y[j] = words[j / 2] >> j % 2 * 16;
  }
}
