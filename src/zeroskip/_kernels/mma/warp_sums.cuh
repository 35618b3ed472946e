// The argument and the epilogue of warp.cu and direct.cu, which define THREADS, ROWS and WIDTH before it.
//
// A block's sums meet in shared memory as [SPLITS, ROWS, SUM_PITCH], so y and the residual may have any strides.
#pragma once
#include "weight.cuh"
#if HAS_SCALES
#include "scaling.cuh"
#else
typedef Affine Terms;

struct LoadedTerms {
  LoadedAffine affine;
  __device__ LoadedTerms(const Operands& operands, bool bias_is_float, int channel) : affine(load_affine(operands, bias_is_float, channel)) {}
  __device__ Terms folded(bool bias_is_float) const { return affine.widened(bias_is_float); }
};
#endif

// Written by warp.py.
struct Arguments {
  Operands operands;
  Weight weight;
  Layer layer;
  u32 tile_rows, row_tiles;
  int runs_along_rows;   // whether y's channels, and not its positions, are adjacent
  int runs_are_aligned;  // whether 8 outputs that way are adjacent and aligned, in the residual too
};

constexpr int SUM_PITCH = WIDTH + 1;
static_assert(ROWS <= THREADS);

// From the thread's first row. Its second lies APART rows further.
template <int APART>
INLINE void leave_sums(Sum* row, const Sum (&sums)[ROW_TILES][COLUMN_TILES][4]) {
#pragma unroll
  for (int i = 0; i < ROW_TILES; i++)
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; j++)
#pragma unroll
      for (int e = 0; e < 4; e++) row[(16 * i + e / 2 * APART) * SUM_PITCH + 8 * j + threadIdx.x % 4 * 2 + e % 2] = sums[i][j][e];
}

// Each thread writes runs of RUN outputs that are adjacent in y.
template <int RUN>
INLINE void write_runs(const Arguments& a, const Sum* partial_sums, const Terms* terms, int first_row, int rows, int start) {
  const Layer& layer = a.layer;
  const int down = a.runs_along_rows, along = 1 - down;
#pragma unroll 2
  for (u32 i = threadIdx.x * RUN; i < ROWS * WIDTH; i += THREADS * RUN) {
    const int row = down ? i % ROWS : i / WIDTH, n = down ? i / ROWS : i % WIDTH;
    if (row >= rows || start + n >= layer.positions) continue;
    const Position position = position_of(layer, start + n);
    const ResidualElement* residual = a.operands.residual + position.offset(layer.residual) + (first_row + row) * layer.residual.channel;
    YElement* y = a.operands.y + position.offset(layer.y) + (first_row + row) * layer.y.channel;
    auto sum_of = [&](int e) {
      Sum sum = 0;
#pragma unroll
      for (int split = 0; split < SPLITS; split++) sum += partial_sums[(split * ROWS + row + e * down) * SUM_PITCH + n + e * along];
      return sum;
    };
#if HAS_SCALES  // Runs go only along the rows.
    Eight<RESIDUAL_TYPE> given = {};
    if (a.operands.residual && RUN == 8) given = *(const Eight<RESIDUAL_TYPE>*)residual;
    if (a.operands.residual && RUN == 1) given.words[0] = *(const Bits<RESIDUAL_TYPE>*)residual;
    const float sample = SAMPLE_SCALES ? a.operands.sample_scale[position.sample] : 1.f;
    float added[8], results[8] = {};
    widen(added, given);
#pragma unroll
    for (int e = 0; e < RUN; e++) results[e] = terms[row + e](sum_of(e), sample, true, added[e]);
    const Eight<Y_TYPE> run = rounded(results, layer.activation);
    if (RUN == 8) *(Eight<Y_TYPE>*)y = run;
    if (RUN == 1) *(Bits<Y_TYPE>*)y = run.words[0];
#else
    struct alignas(2 * RUN) Run {
      Element elements[RUN];
    } run = {};
    if (a.operands.residual) run = *(const Run*)residual;
#pragma unroll
    for (int e = 0; e < RUN; e++)
      run.elements[e] = to_element(activate(terms[row + e * down](sum_of(e)) + to_float(run.elements[e]), layer.activation));
    *(Run*)y = run;
#endif
  }
}

INLINE void write_tile(const Arguments& a, const Sum* partial_sums, const Terms* terms, int first_row, int rows, int start) {
  __syncthreads();
  if (ROWS * WIDTH >= 4 * THREADS && a.runs_are_aligned)
    write_runs<8>(a, partial_sums, terms, first_row, rows, start);
  else
    write_runs<1>(a, partial_sums, terms, first_row, rows, start);
}
