// The vector-wise product for few positions or awkward strides, on mma.sync (sm_80 and newer).
//
// Nothing is staged: a warp loads its weights and gathers single elements of x straight into the
// operands of the product, so x may have any strides. Such layers are bound by latency or by reading
// the weight, so the SPLITS warps of a team share out the kept columns, and add up in shared memory.
//
// A block is TEAMS teams side by side, on ROWS rows of one group. A team has 8 x TILES positions.
// With g = lane / 4 and q = lane % 4, a lane holds position g of each tile, rows g ROWS / 8 onwards, and
// columns 4 q to 4 q + 3 of each 16. The product may number rows and columns as it likes.
//
// A group of fewer than 16 rows is repeated to fill the product.
//
// Constants: LENGTH (V), ROWS, TILES, SPLITS, TEAMS. Every tensor has fewer than 2^30 elements.
#include "groups.cuh"
#include "warp.cuh"
#if HAS_SCALES
#include "bytes.cuh"
#include "terms.cuh"
#endif

constexpr int THREADS = 32 * SPLITS * TEAMS, WIDTH = 8 * TILES * TEAMS, PARTS = (LENGTH + ROWS - 1) / ROWS;
constexpr int PRODUCTS = ROWS / 16;  // for each tile
constexpr int HALVES = ROWS / 16 * sizeof(XElement), WORDS = (HALVES + 1) / 2;  // of one column, that a lane holds
constexpr int PITCH = WIDTH | 8;  // An odd number of tiles.
constexpr int ROWS_AT_ONCE = THREADS / WIDTH, OUTPUTS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

// Lane q's column `i` of 8 is this one of its warp's 32, plus 4 q.
INLINE constexpr int column_slot(int i) { return i / 4 * 16 + i % 4; }

// The row of the block that row `row` of the partial sums belongs to.
INLINE u32 slot_of(u32 row) { return row % 8 * (ROWS / 8) + row / 8; }

INLINE void load_columns(u32 (&weights)[8][WORDS], const XElement* values, int remaining) {
#pragma unroll
  for (int i = 0; i < 8; i++)
    load_or_keep<HALVES>(weights[i], (const Element*)(values + column_slot(i) * LENGTH), column_slot(i) < remaining);
}

// What depends on the type: the weights of a lane's 8 columns as operands, their products, and one row's epilogue.
#if HAS_SCALES
struct Weights {
  u32 operands[PRODUCTS][4];

  __device__ Weights(const u32 (&weights)[8][WORDS]) {
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        auto pairs = [&](int even) { return (p % 2 ? both_highs : both_lows)(weights[even][p / 2], weights[even + 1][p / 2]); };
        operands[p][i] = (i % 2 ? second_bytes : first_bytes)(pairs(i / 2 * 4), pairs(i / 2 * 4 + 2));
      }
  }

  __device__ void add_products(Sum (&sums)[TILES][PRODUCTS][4], const u32 (&inputs)[TILES][8]) const {
#pragma unroll
    for (int t = 0; t < TILES; t++)
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++) multiply_bytes(sums[t][p], operands[p], joined_bytes(inputs[t]), joined_bytes(inputs[t] + 4));
  }
};

struct RowEpilogue {
  typedef Terms Shared;
  LoadedTerms loaded;
  float sample_scale;

  __device__ RowEpilogue(const Arguments& a, int row, int sample) : sample_scale(sample_scale_of(a, sample)) { loaded.load(a, row); }
  __device__ Shared shared(const Arguments& a) const { return loaded.folded(a); }

  __device__ YElement result(Sum sum, const Shared& terms, u32 residual, int activation) const {
    const float added = RESIDUAL_TYPE >= INT8 ? from_bytes<RESIDUAL_TYPE>(residual).x
                        : DTYPE == 2          ? __uint_as_float(residual)
                                              : to_float((Element)residual);
    const float value = activate(fmaf(added, terms.residual_scale, fmaf(sum * sample_scale, terms.scale, terms.bias)), activation);
    return Y_TYPE >= INT8 ? (YElement)(to_bytes<Y_TYPE>(value * terms.last, 0.f, 0.f, 0.f) & 255) : (YElement)to_element(value);
  }
};

#else
typedef float Sum;

struct Weights {
  u32 operands[2][PRODUCTS][4];

  __device__ Weights(const u32 (&weights)[8][WORDS]) {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          int even = half * 4 + i / 2 * 2;
          operands[half][p][i] = (i % 2 ? both_highs : both_lows)(weights[even][p], weights[even + 1][p]);
        }
  }

  __device__ void add_products(Sum (&sums)[TILES][PRODUCTS][4], const u32 (&inputs)[TILES][8]) const {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const u32* four = inputs[t] + half * 4;
        u32 first = both_lows(four[0], four[1]), second = both_lows(four[2], four[3]);
#pragma unroll
        for (int p = 0; p < PRODUCTS; p++) multiply(sums[t][p], operands[half][p], first, second);
      }
  }
};

struct RowEpilogue {
  typedef float2 Shared;
  LoadedAffine loaded;

  __device__ RowEpilogue(const Arguments& a, int row, int) : loaded(load_affine(a.operands, a.layer.bias_is_float, row)) {}
  __device__ Shared shared(const Arguments& a) const { return {loaded.scale, loaded.widened(a.layer.bias_is_float).bias}; }

  __device__ Element result(Sum sum, Shared affine, u32 residual, int activation) const {
    return to_element(activate(fmaf(sum, affine.x, affine.y) + to_float((Element)residual), activation));
  }
};
#endif

template <typename T>
INLINE u32 bits_or_zero(const T* base, int offset, bool wanted) {
  if constexpr (sizeof(T) == 4)
    return wanted ? __float_as_uint(base[offset]) : 0;
  else
    return element_or_zero(base, offset, wanted);
}

struct alignas(8) TwoSums {
  Sum first, second;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) Sum partial_sums[];  // [SPLITS, ROWS, PITCH]
  __shared__ RowEpilogue::Shared row_terms[ROWS];
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int split = warp_index() % SPLITS, team = warp_index() / SPLITS;
  const Quotient strip = a.by_groups.divide(blockIdx.x / PARTS);
  const int start = strip.whole * WIDTH, first_slot = blockIdx.x % PARTS * ROWS;

  // All that can be done before x is ready.
  const Span span = span_of(a, strip.rest);
  const int* rows = a.rows + strip.rest * LENGTH + first_slot;
  int column = column_of(a, span, split * 32 + lane);
  const XElement* values = a.values + (span.first + split * 32 + 4 * q) * LENGTH + first_slot + g * (ROWS / 8) % LENGTH;
  u32 weights[8][WORDS] = {};
  load_columns(weights, values, span.count - split * 32 - 4 * q);
  const XElement* corners[TILES];
  u32 inside[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const Window window = window_of<int>(layer, start + (team * TILES + t) * 8 + g);
    corners[t] = a.operands.x + window.corner, inside[t] = window.inside;
  }
  const int n = start + threadIdx.x % WIDTH;
  const Position position = position_of(layer, n);
  int output_rows[OUTPUTS];
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    const u32 row = i * ROWS_AT_ONCE + threadIdx.x / WIDTH;
    const bool exists = row < ROWS && slot_of(row) < LENGTH && n < layer.positions;
    output_rows[i] = __ldg(rows + slot_of(row % ROWS) % LENGTH) | (exists ? 0 : -1);
  }
  const int affine_row = max(0, __ldg(rows + threadIdx.x % ROWS % LENGTH));
  Tap tap = tap_of<int>(layer, column, span.first_channel);

  await_previous_kernel_after(tap.bits | inside[TILES - 1] | affine_row);
  const RowEpilogue epilogue(a, affine_row, position.sample);
  u32 residuals[OUTPUTS] = {};
  if (a.operands.residual) {
    const ResidualElement* residual = a.operands.residual + position.offset<int>(layer.residual);
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++)
      residuals[i] = bits_or_zero(residual, output_rows[i] * (int)layer.residual.channel, output_rows[i] >= 0);
  }

  Sum sums[TILES][PRODUCTS][4] = {};
  const int count = __shfl_sync(ALL_LANES, span.count, 0);  // So that the loop is known to be uniform.
  for (int k = split * 32; k < count;) {
    k += SPLITS * 32;
    column = column_of(a, span, k + lane);
    u32 inputs[TILES][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int offset = __shfl_sync(ALL_LANES, (int)tap.offset, 4 * q + column_slot(i));
      u32 bits = __shfl_sync(ALL_LANES, tap.bits, 4 * q + column_slot(i));
#pragma unroll
      for (int t = 0; t < TILES; t++) inputs[t][i] = element_or_zero(corners[t], offset, (bits & ~inside[t]) == 0);
    }
    const Weights operands(weights);
    values += SPLITS * 32 * LENGTH;
    load_columns(weights, values, count - k - 4 * q);
    operands.add_products(sums, inputs);
    tap = tap_of<int>(layer, column, span.first_channel);
  }

  // Rows are stored in the order (i, g), which keeps a warp's stores on different banks.
#pragma unroll
  for (int t = 0; t < TILES; t++)
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; i++) {
      const Sum* pair = sums[t][i / 2] + i % 2 * 2;
      int row = split * ROWS + i * 8 + g;
      *(TwoSums*)(partial_sums + row * PITCH + (team * TILES + t) * 8 + 2 * q) = {pair[0], pair[1]};
    }
  if (threadIdx.x < ROWS) row_terms[threadIdx.x] = epilogue.shared(a);
  __syncthreads();

  YElement* y = a.operands.y + position.offset<int>(layer.y);
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    const u32 row = (i * ROWS_AT_ONCE + threadIdx.x / WIDTH) % ROWS;
    Sum sum = 0;
#pragma unroll
    for (int s = 0; s < SPLITS; s++) sum += partial_sums[(s * ROWS + row) * PITCH + threadIdx.x % WIDTH];
    const YElement result = epilogue.result(sum, row_terms[slot_of(row)], residuals[i], layer.activation);
    if (output_rows[i] >= 0) y[output_rows[i] * (int)layer.y.channel] = result;
  }
}
