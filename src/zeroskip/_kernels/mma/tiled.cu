// The 2:4 or dense product of many positions on mma (sm_80 and newer, fp8 from sm_89).
//
// A block makes one tile of ROWS x WIDTH sums, and a warp 64 x WARP_WIDTH of them. x is channels-last, or with GATHERS
// a table names rows of a feature-major x, which is for half precision only.
//
// With g = lane / 4, row g + 8 h of a warp's product i is its row 8 g + 2 i + h. So a thread has eight adjacent rows,
// whose results are one run of a channels-last y, and whose codes are adjacent too. It reads those straight from
// memory, which leaves room for three stages of 256 x 128 in 99 KB.
//
// Other constants: STAGES, BLOCKS (resident on a multiprocessor), FEATURE_MAJOR_Y, and those of weight.cuh.
#include "warp_output.cuh"
#include "warp_pipeline.cuh"
#include "warp_products.cuh"
#if HAS_SCALES
#include "scaling.cuh"
#endif

// Written by tiled.py.
struct Arguments {
  Operands operands;
  Weight weight;
  Layer layer;
  int row_tiles, strips;
  int y_pitch, residual_pitch;  // between positions, where they are channels-last
};

constexpr int ROW_WARPS = ROWS / 64, THREADS = 32 * ROW_WARPS * (WIDTH / WARP_WIDTH), TILES = WARP_WIDTH / 8;
constexpr int X_BYTES = WIDTH * STEP_BYTES, STAGE_BYTES = X_BYTES + ROWS * STEP_VALUES, PIECES = STEP_VALUES / 16;
// Tiles of rows that run together, so that what they read stays in a small L2.
constexpr int BAND = 2048 / ROWS;

// Where a 16-byte piece of values lies in a stage. The same piece of every eighth row covers all banks.
INLINE u32 values_offset(u32 row, u32 piece) { return ((row * PIECES + piece) ^ row / 8 % 8) * 16; }

// A thread's share of the metadata of its eight rows, loaded a step ahead. Loads of constants
// would sink past the barrier, to where they are needed.
struct Codes {
  const u64* own;
  int last_pair;
  u32 loaded[8], metadata[2][4];

  // Rows past the weight's last repeat its last pair, since metadata must be valid.
  __device__ Codes(const Weight& weight, int row) {
    const int first = row + (X_SIZE == 2 ? threadIdx.x % 4 / 2 * 4 : 0), last = (weight.rows - 1) & -2;
    own = weight.codes + min(first, last), last_pair = max(0, last - first);
#pragma unroll
    for (int i = 0; i < 4; i++) metadata[1][i] = 0x44444444;
  }

  __device__ void prefetch(const Weight& weight, int step) const {
    const int word = min(step * STEP_CODES + (int)threadIdx.x % 2 * (STEP_CODES - 1), weight.code_words() - 1);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(own + word * (int)weight.code_pitch));
  }

#if X_TYPE >= INT8
  // Lane 4 g + 2 c + h holds columns 32 c onwards of the product's row g + 8 h.
  __device__ void load(const Weight& weight, int step) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u64* word = own + min(2 * step + i / 4, weight.code_words() - 1) * (int)weight.code_pitch;
      const u32* source = (const u32*)(word + min(i % 4 * 2, last_pair) + threadIdx.x % 2) + threadIdx.x / 2 % 2;
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(loaded[i]) : "l"(source) : "memory");
    }
  }
  __device__ void unpack() {
#pragma unroll
    for (int i = 0; i < 8; i++) metadata[i / 4][i % 4] = loaded[i];
  }
#else
  // Two of each four lanes serve products 0 and 1, and the others 2 and 3. Each gives 16 columns of both rows.
  __device__ void load(const Weight& weight, int step) {
    const u64* word = own + min(step, weight.steps - 1) * (int)weight.code_pitch;
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(loaded[i]), "=r"(loaded[i + 1]), "=r"(loaded[i + 2]), "=r"(loaded[i + 3])
                   : "l"(word + min(i / 2, last_pair))
                   : "memory");
  }
  __device__ void unpack() {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32* upper = loaded + i % 2 * 4 + i / 4;
      metadata[i / 4][i % 4] = __byte_perm(upper[0], upper[2], threadIdx.x % 2 ? 0x7632 : 0x5410);
    }
  }
#endif
};

struct Product {
  using Inputs = InputCopies<GATHERS, THREADS, STEP_COLUMNS>;
  static constexpr int COPIES = Inputs::COPIES + ROWS * PIECES / THREADS;
  const Arguments& a;
  const int first_row;
  const int* const table;
  Inputs inputs;
  const u32 row, position;  // The warp's first, in the tile.
  Codes codes;
  u32 values[2][4][HALF_SLICES][4], x[2 * TILES][4];
  Sum sums[4][TILES][4];

  __device__ auto columns() const {
    return [this](int k) { return GATHERS ? column_at(a.weight, table, k) : k < a.weight.column_count ? k : -1; };
  }

  __device__ void aim(int step) { inputs.aim(a.layer, step, columns()); }

  __device__ void copy(int i, int step, u32 stage) const {
    if (i < Inputs::COPIES) return inputs.copy(a.operands, i, stage);
    const Weight& weight = a.weight;
    const int own_row = threadIdx.x / PIECES, base = (i - Inputs::COPIES) * (THREADS / PIECES);
    const int k = (step * PIECES + threadIdx.x % PIECES) * (16 / VALUE_SIZE);
    const int rows_left = k < weight.pitch ? weight.rows - first_row - own_row : 0;
    const Value* source = weight.values + ((first_row + own_row) * weight.pitch + k);
    copy_async(stage + X_BYTES + values_offset(base + own_row, threadIdx.x % PIECES), source + base * weight.pitch, base < rows_left ? 16 : 0);
    if (SPARSE && base == 0) codes.prefetch(weight, step + 1);
  }

  __device__ void load_weights(int half, u32 stage) {
    const u32 lane = threadIdx.x % 32, own = stage + values_offset(row + lane % 8 * 8 + lane / 8 % 2, lane / 16);
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
      for (int slice = 0; slice < HALF_SLICES; slice++)
        load_matrices(values[half][i][slice], (own ^ (half * HALF_SLICES + slice) * 32) + X_BYTES + 2 * i * STEP_VALUES);
  }

  __device__ void load_inputs(int part, u32 stage) {
    const u32 lane = threadIdx.x % 32, half = part / TILES, j = part % TILES;
    if (GATHERS)
      load_transposed(x[part], ((stage + swizzled_offset(lane, position / 8, 8192)) ^ 16 * j) + half * 4096);
    else
      load_matrices(x[part], ((stage + swizzled_offset(position + lane % 8, lane / 8, 0)) ^ 64 * half) + j * 1024);
  }

  __device__ void multiply(int part, int step) {
    if (SPARSE && part == 0) codes.unpack(), codes.load(a.weight, step + 1);
    const int half = part / TILES, j = part % TILES;
#pragma unroll
    for (int i = 0; i < 2; i++) multiply_tile<0>(sums[i][j], values[half][i], x[part], codes.metadata[half][i]);
#pragma unroll
    for (int i = 2; i < 4; i++) multiply_tile<1>(sums[i][j], values[half][i], x[part], codes.metadata[half][i]);
  }
};

// `row` is the first of the thread's eight, and `start` the warp's first position.
INLINE void write_channels_last(const Arguments& a, const Sum (&sums)[4][TILES][4], int row, int start) {
  const Operands& operands = a.operands;
  const Layer& layer = a.layer;
#if HAS_SCALES
  Terms terms[8];
#pragma unroll
  for (int e = 0; e < 8; e++)
    terms[e] = LoadedTerms(operands, layer.bias_is_float, min(row + e, a.weight.rows - 1)).folded(layer.bias_is_float);
#else
  Affine affines[8];
#pragma unroll
  for (int e = 0; e < 8; e++) affines[e] = affine_of(operands, layer.bias_is_float, min(row + e, a.weight.rows - 1));
#endif
  constexpr int AT_ONCE = sizeof(ResidualElement) == 4 ? 2 : 4;
#pragma unroll
  for (int first = 0; first < 2 * TILES; first += AT_ONCE) {
    auto position = [&](int run) { return start + (first + run) / 2 * 8 + (int)threadIdx.x % 4 * 2 + run % 2; };
    auto count = [&](int run) { return position(run) < layer.positions ? a.weight.rows - row : 0; };
    Eight<RESIDUAL_TYPE> added[AT_ONCE] = {};
    if (operands.residual)
#pragma unroll
      for (int run = 0; run < AT_ONCE; run++)
        added[run] = Eight<RESIDUAL_TYPE>::at(operands.residual + (position(run) * a.residual_pitch + row), count(run));
#pragma unroll
    for (int run = 0; run < AT_ONCE; run++) {
      auto sum = [&](int e) { return sums[e / 2][(first + run) / 2][e % 2 * 2 + run % 2]; };
#if HAS_SCALES
      const float sample = SAMPLE_SCALES ? operands.sample_scale[position_of(layer, min(position(run), layer.positions - 1)).sample] : 1.f;
      float results[8];
      widen(results, added[run]);
#pragma unroll
      for (int e = 0; e < 8; e++) results[e] = terms[e](sum(e), sample, true, results[e]);
      Eight<Y_TYPE> result = rounded(results, layer.activation);
#else
      Eight<DTYPE> result;
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        const u32 pair = added[run].words[e / 2];
        result.words[e / 2] = activated_pair(affines[e](sum(e)) + low_of(pair), affines[e + 1](sum(e + 1)) + high_of(pair), layer.activation);
      }
#endif
      result.write(operands.y + (position(run) * a.y_pitch + row), count(run));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char shared[];
  const u32 band = blockIdx.x / (BAND * a.strips), place = blockIdx.x - band * BAND * a.strips;
  const u32 height = min(BAND, a.row_tiles - (int)band * BAND), warp = warp_index(), row = warp % ROW_WARPS * 64;
  const int first_row = (band * BAND + place % height) * ROWS, start = place / height * WIDTH;
  const int own_row = first_row + row + threadIdx.x % 32 / 4 * 8;
  Product product = {a, first_row, columns_of(a.weight, first_row), {}, row, warp / ROW_WARPS * WARP_WIDTH, {a.weight, own_row}};
  product.inputs.start(a.layer, start, first_channel_of(a.weight, a.layer, first_row), product.columns());
  if (SPARSE) product.codes.load(a.weight, 0);
  Pipeline<STAGE_BYTES, 2, TILES, Product> pipeline = {product, shared_address(shared)};
  pipeline.fill();
  pipeline.run(a.weight.steps);
#if FEATURE_MAJOR_Y
  OutputRow rows[8];
#pragma unroll
  for (int e = 0; e < 8; e++)
    rows[e] = {own_row + e < a.weight.rows ? own_row + e : -1, affine_of(a.operands, a.layer.bias_is_float, min(own_row + e, a.weight.rows - 1))};
  write_feature_major(a.operands, a.layer, product.sums, start + product.position, [&](int i, int h) { return rows[2 * i + h]; });
#else
  write_channels_last(a, product.sums, own_row, start + product.position);
#endif
}
