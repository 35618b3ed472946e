// An unstructured conv of few outputs on the sparse tensor cores (sm_80 and newer), in half precision.
//
// A block makes 8 patches of the output for some filters. In shared memory a cell of 16 bytes holds the same
// input pixel of each patch, so every column of the weight meets one cell for each pixel of a patch. A lane
// names any cell to ldmatrix. That leaves the order of the columns free, and octets.py finds one that is 2:4.
//
// Warps form a grid of ROW_WARPS x COLUMN_WARPS x SPLITS, each with 16 ROW_TILES filters, COLUMN_TILES pixels of
// a patch, and STEPS steps of 32 columns. The blocks of a cluster split the channels. Only with STAGED does a
// block take its channels in several stages.
#include "gathered_input.cuh"
#include "gathered_output.cuh"
#include "gathered_weight.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ Totals memory[];  // Then come the planes of a stage, a plane of zeros, and resident steps.
  Totals& totals = memory[0];
  uint4* cells = (uint4*)(memory + 1);
  expect_sums(totals);
  const Block block = block_of(a);
  const Warp warp = this_warp();

  Steps steps(a, block, warp, cells + a.resident_at);
  Fragment fragments[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++) fragments[i] = steps.load(a, i);
  steps.fetch_others(a, warp);
  for (int cell = a.zeros_at + threadIdx.x; cell < a.resident_at; cell += THREADS) cells[cell] = {};
  find_places(a, block, totals);
  Inputs inputs(a, block, shared_address(cells));
  await_cluster();
  await_previous_kernel_after(inputs.digest() | a.stages);

  LoadedAffine affine;
  const int filter = block.filter_block * FILTERS + threadIdx.x;
  inputs.copy(a, [&] {
    if (threadIdx.x < FILTERS && filter < a.group_filters)
      affine = load_affine(a.operands, a.layer.bias_is_float, block.group * a.group_filters + filter);
  });
  if (threadIdx.x < FILTERS) {
    const Affine terms = affine.widened(a.layer.bias_is_float);
    totals.scales[threadIdx.x] = terms.scale, totals.biases[threadIdx.x] = terms.bias;
  }
  if (RESIDENT) await_copies();

  float sums[COLUMN_TILES][ROW_TILES][4] = {};
  u32 pixels[COLUMN_TILES];
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; j++) {
    const u32 pixel = min(warp.pixel + j, PIXELS - 1);
    pixels[j] = shared_address(cells + (pixel / PATCH_WIDTH * a.row_cells + pixel % PATCH_WIDTH * a.column_cells));
  }
#pragma unroll 1
  for (int stage = 1;; stage++) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; j++) multiply_step(sums[j], fragments[i % HELD], pixels[j]);
      if (i + HELD < STEPS) fragments[i % HELD] = steps.load(a, i + HELD);
    }
    if (!STAGED || stage == a.stages) break;
    steps.advance(a);
#pragma unroll
    for (int i = 0; i < HELD; i++) fragments[i] = steps.load(a, i);
    inputs.advance(a);
    inputs.copy(a, [] { __syncthreads(); });
  }
  write_tile(a, block, warp, sums, totals);
}
