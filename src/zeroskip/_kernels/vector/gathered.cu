// The vector-wise product on mma.sync (sm_80 and newer), for feature-major tensors in aligned runs of 8 positions.
//
// A block makes one group of rows by WIDTH positions. For DEPTH kept columns at a time it copies their weights,
// and gathers the rows of x that they meet. Each warp has up to 64 rows by WARP_WIDTH positions of sums.
// A group of fewer than 16 rows leaves part of each product unused.
//
// Other constants: LENGTH (V), STAGES, BLOCKS (resident on a multiprocessor).
#include "groups.cuh"
#include "warp_output.cuh"
#include "warp_pipeline.cuh"

constexpr int WARP_ROWS = LENGTH < 64 ? LENGTH : 64, ROW_WARPS = LENGTH / WARP_ROWS, ROW_TILES = (WARP_ROWS + 15) / 16;
constexpr int THREADS = 32 * ROW_WARPS * (WIDTH / WARP_WIDTH), SLICES = DEPTH / 16, PARTS = WARP_WIDTH / 16;
constexpr int X_BYTES = 2 * DEPTH * WIDTH, PIECES = (LENGTH + 7) / 8, STAGE_BYTES = X_BYTES + 16 * DEPTH * PIECES;
constexpr int PIECE_SIZE = LENGTH / PIECES;

// Where a stage's 16-byte piece of weights lies. The same piece of eight vectors in a row covers all banks.
INLINE u32 weights_offset(u32 piece) { return (piece ^ piece / max(8, PIECES) % min(8, PIECES)) * 16; }

struct Product {
  using Inputs = InputCopies<true, THREADS, DEPTH>;
  static constexpr int COPIES = Inputs::COPIES + (DEPTH * PIECES + THREADS - 1) / THREADS;
  const Arguments& a;
  const Span span;
  Inputs inputs;
  const u32 row, position;  // The warp's first, in the tile.
  u32 weights[SLICES][ROW_TILES][4], x[SLICES * PARTS][4];
  float sums[ROW_TILES][2 * PARTS][4];

  __device__ auto columns() const {
    return [this](int k) { return column_of(a, span, k); };
  }

  __device__ void aim(int step) { inputs.aim(a.layer, step, columns()); }

  __device__ void copy(int i, int step, u32 stage) const {
    if (i < Inputs::COPIES) return inputs.copy(a.operands, i, stage);
    const u32 base = (i - Inputs::COPIES) * THREADS, piece = base + threadIdx.x;
    const Element* values = a.values + ((span.first + step * DEPTH) * LENGTH + threadIdx.x * PIECE_SIZE) + base * PIECE_SIZE;
    const u32 destination = stage + X_BYTES + weights_offset(piece);
    const int bytes = step * DEPTH + (int)piece / PIECES < span.count ? 2 * PIECE_SIZE : 0;
    if (THREADS > DEPTH * PIECES && piece >= DEPTH * PIECES) return;
    if constexpr (PIECE_SIZE == 8)
      copy_async(destination, values, bytes);
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(values), "n"(2 * PIECE_SIZE), "r"(bytes) : "memory");
  }

  __device__ void load_weights(int slice, u32 stage) {
    const u32 lane = threadIdx.x % 32, own = weights_offset((lane / 16 * 8 + lane % 8) * PIECES + row / 8 + lane / 8 % 2 % PIECES);
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) load_transposed(weights[slice][i], ((stage + own) ^ 32 * i) + X_BYTES + slice * 256 * PIECES);
  }

  __device__ void load_inputs(int part, u32 stage) {
    const u32 lane = threadIdx.x % 32, own = swizzled_offset(lane % 16, position / 8 + lane / 16, DEPTH * 128);
    load_transposed(x[part], ((stage + own) ^ part % PARTS % 4 * 32) + (part % PARTS / 4 * DEPTH + part / PARTS * 16) * 128);
  }

  __device__ void multiply(int part, int) {
#pragma unroll
    for (int j = 0; j < 2; j++)
#pragma unroll
      for (int i = 0; i < ROW_TILES; i++)
        ::multiply(sums[i][part % PARTS * 2 + j], weights[part / PARTS][i], x[part][2 * j], x[part][2 * j + 1]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char shared[];
  OutputRow* const rows = (OutputRow*)(shared + STAGES * STAGE_BYTES);
  const Quotient strip = a.by_groups.divide(blockIdx.x);
  const Span span = span_of(a, strip.rest);
  const int row = threadIdx.x < LENGTH ? __ldg(a.rows + strip.rest * LENGTH + threadIdx.x) : -1;
  const u32 warp = warp_index();
  Product product = {a, span, {}, warp % ROW_WARPS * 64, warp / ROW_WARPS * WARP_WIDTH};
  product.inputs.start(a.layer, strip.whole * WIDTH, span.first_channel, product.columns());
  Pipeline<STAGE_BYTES, SLICES, PARTS, Product> pipeline = {product, shared_address(shared)};
  pipeline.fill();
  if (threadIdx.x < LENGTH) rows[threadIdx.x] = {row, affine_of(a.operands, a.layer.bias_is_float, max(0, row))};
  pipeline.run(max(1, (span.count + DEPTH - 1) / DEPTH));  // An empty group too needs a barrier before it reads `rows`.
  write_feature_major(a.operands, a.layer, product.sums, strip.whole * WIDTH + product.position, [&](int i, int h) {
    const u32 slot = 16 * i + 8 * h + threadIdx.x % 32 / 4;
    return slot < WARP_ROWS ? rows[product.row + slot] : OutputRow{-1};
  });
}
