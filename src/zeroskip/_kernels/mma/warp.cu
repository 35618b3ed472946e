// The 2:4 or dense product on mma (sm_80 and newer, fp8 from sm_89). A block makes one tile, of ROWS x WIDTH sums.
//
// Its warps form a grid of ROW_WARPS x COLUMN_WARPS x SPLITS, each with 16 ROW_TILES x 8 COLUMN_TILES sums.
// A stage holds one step for each split, so a layer with few positions still streams its weight in long
// runs. All threads fill the ring of STAGES with asynchronous copies.
//
// x is channels-last, or with GATHERS a table names its columns: rows of a feature-major x in half precision,
// and single bytes at any strides in eight bits. The sums meet in shared memory, so y and the residual may have
// any strides.
#include "warp_products.cuh"

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * SPLITS;
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS, WIDTH = 8 * COLUMN_TILES * COLUMN_WARPS, DEPTH = STEP_COLUMNS * SPLITS;
constexpr bool GATHERS_ROWS = GATHERS && X_SIZE == 2;
#include "warp_sums.cuh"

// A pitch that is an odd multiple of 16 bytes spreads eight rows over all banks.
constexpr int VALUE_PITCH = STEP_VALUES * SPLITS + 16, X_PITCH = X_SIZE * (GATHERS_ROWS ? WIDTH : DEPTH) | 16;
constexpr int CODE_WORDS = STEP_CODES * SPLITS;
constexpr int CODES_AT = ROWS * VALUE_PITCH, X_AT = CODES_AT + CODE_WORDS * ROWS * 8;
constexpr int STAGE_BYTES = X_AT + (GATHERS_ROWS ? DEPTH : WIDTH) * X_PITCH;

// How the block covers LINES lines of PIECES 16-byte pieces. A thread keeps to one piece of its lines.
template <int LINES, int PIECES>
struct Cover {
  static_assert(THREADS % PIECES == 0);
  static constexpr int AT_ONCE = THREADS / PIECES, PASSES = (LINES + AT_ONCE - 1) / AT_ONCE;
  INLINE int piece() { return threadIdx.x % PIECES; }
  INLINE int line(int pass) { return pass * AT_ONCE + threadIdx.x / PIECES; }
  INLINE bool covers(int pass) { return LINES % AT_ONCE == 0 || line(pass) < LINES; }
};

// Rows past the tile's last stay unset. Their sums are never stored.
INLINE void copy_weights(const Weight& weight, int first_row, int rows, int turn, u32 stage) {
  using Values = Cover<ROWS, STEP_VALUES * SPLITS / 16>;
  const int k = turn * (STEP_VALUES * SPLITS / VALUE_SIZE) + Values::piece() * (16 / VALUE_SIZE);
#pragma unroll
  for (int pass = 0; pass < Values::PASSES; pass++) {
    const int row = Values::line(pass);
    if (row < rows)
      copy_async(stage + row * VALUE_PITCH + Values::piece() * 16,
                 weight.values + (i64)(first_row + row) * weight.pitch + k, k < weight.pitch ? 16 : 0);
  }
#pragma unroll
  for (int base = 0; base < CODE_WORDS * ROWS; base += THREADS) {
    const int i = base + threadIdx.x, word = turn * CODE_WORDS + i / ROWS;
    const u64* source = weight.codes + word * weight.code_pitch + first_row + i % ROWS;
    if (i < CODE_WORDS * ROWS && i % ROWS < rows && word < weight.code_words())
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(stage + CODES_AT + 8 * i), "l"(source) : "memory");
  }
}

#if GATHERS && X_TYPE >= INT8
// Here a piece is four bytes. Asynchronous copies cannot take single ones.
struct Inputs {
  using X = Cover<WIDTH, DEPTH / 4>;
  const int* table;
  int first_channel;
  Window windows[X::PASSES];

  __device__ Inputs(const Arguments& a, int first_row, int start)
      : table(columns_of(a.weight, first_row)), first_channel(first_channel_of(a.weight, a.layer, first_row)) {
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) windows[pass] = window_of(a.layer, start + X::line(pass));
  }

  __device__ void copy(const Arguments& a, int turn, u32 x) {
    u32 pieces[X::PASSES] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Tap tap = tap_of(a.layer, column_at(a.weight, table, turn * DEPTH + X::piece() * 4 + i), first_channel);
#pragma unroll
      for (int pass = 0; pass < X::PASSES; pass++)
        pieces[pass] |= (tap.bits & ~windows[pass].inside ? 0 : a.operands.x[windows[pass].corner + tap.offset]) << 8 * i;
    }
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++)
      if (X::covers(pass))
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(x + X::line(pass) * X_PITCH + X::piece() * 4), "r"(pieces[pass]) : "memory");
  }
};
#elif GATHERS
struct Inputs {
  using X = Cover<DEPTH, WIDTH / 8>;
  const int* table;
  int first_channel, bytes, columns[X::PASSES];
  Window window;

  __device__ Inputs(const Arguments& a, int first_row, int start)
      : table(columns_of(a.weight, first_row)),
        first_channel(first_channel_of(a.weight, a.layer, first_row)),
        bytes(run_bytes(start + 8 * X::piece(), a.layer.positions)),
        window(window_of(a.layer, start + 8 * X::piece())) {
    look_up(a, 0);
  }

  __device__ void look_up(const Arguments& a, int turn) {
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) columns[pass] = column_at(a.weight, table, turn * DEPTH + X::line(pass));
  }

  __device__ void copy(const Arguments& a, int turn, u32 x) {
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) {
      const Tap tap = tap_of(a.layer, columns[pass], first_channel);
      if (X::covers(pass))
        copy_async(x + X::line(pass) * X_PITCH + X::piece() * 16, a.operands.x + window.corner + tap.offset,
                   tap.bits & ~window.inside ? 0 : bytes);
    }
    look_up(a, turn + 1);
  }
};
#else
struct Inputs {
  using X = Cover<WIDTH, STEP_BYTES * SPLITS / 16>;
  int first_channel;
  Window windows[X::PASSES];

  __device__ Inputs(const Arguments& a, int first_row, int start)
      : first_channel(first_channel_of(a.weight, a.layer, first_row)) {
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++) windows[pass] = window_of(a.layer, start + X::line(pass));
  }

  __device__ void copy(const Arguments& a, int turn, u32 x) {
    const int column = turn * DEPTH + X::piece() * (16 / X_SIZE);
    const int bytes = run_bytes(column, a.layer.group_channels * a.layer.filter_height * a.layer.filter_width);
    const Tap tap = tap_of(a.layer, bytes ? column : -1, first_channel);
#pragma unroll
    for (int pass = 0; pass < X::PASSES; pass++)
      if (X::covers(pass))
        copy_async(x + X::line(pass) * X_PITCH + X::piece() * 16, a.operands.x + windows[pass].corner + tap.offset,
                   tap.bits & ~windows[pass].inside ? 0 : bytes);
  }
};
#endif

// A warp's place in its block's tile.
struct Place {
  int row, position, split;
};

template <int HALF>
INLINE void multiply_half(Sum (&sums)[ROW_TILES][COLUMN_TILES][4], u32 (&metadata)[ROW_TILES], u32 stage, Place place) {
  const int lane = threadIdx.x % 32, half = 2 * place.split + HALF;
  u32 values[ROW_TILES][HALF_SLICES][4];
#pragma unroll
  for (int i = 0; i < (HALF < STEP_CODES ? ROW_TILES : 0); i++)
    metadata[i] = load_metadata(stage + CODES_AT + ((place.split * STEP_CODES + HALF) * ROWS + place.row + 16 * i) * 8);
#pragma unroll
  for (int i = 0; i < ROW_TILES * HALF_SLICES; i++) {
    const int tile = i / HALF_SLICES, slice = i % HALF_SLICES;
    const u32 corner = stage + (place.row + 16 * tile) * VALUE_PITCH + (half * HALF_SLICES + slice) * SLICE_VALUES;
#if WIDENS
    load_widened(values[tile][slice], corner + lane / 4 * VALUE_PITCH, corner + (lane / 4 + 8) * VALUE_PITCH);
#else
    load_matrices(values[tile][slice], corner + lane % 16 * VALUE_PITCH + lane / 16 * 16);
#endif
  }
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; j++) {
    u32 x[4];
    if (GATHERS_ROWS)
      load_transposed(x, stage + X_AT + (32 * half + lane) * X_PITCH + 2 * (place.position + 8 * j));
    else
      load_matrices(x, stage + X_AT + (place.position + 8 * j + lane % 8) * X_PITCH + 64 * half + lane / 8 * 16);
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) multiply_tile<HALF>(sums[i][j], values[i], x, metadata[i]);
  }
}

INLINE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) Sum partial_sums[];  // once the stages are done
  __shared__ Terms terms[ROWS];
  const u32 stages = shared_address(partial_sums);
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const Place place = {warp % ROW_WARPS * 16 * ROW_TILES, warp / ROW_WARPS % COLUMN_WARPS * 8 * COLUMN_TILES,
                       warp / (ROW_WARPS * COLUMN_WARPS)};
  const int first_row = blockIdx.x % a.row_tiles * a.tile_rows, start = blockIdx.x / a.row_tiles * WIDTH;
  const int rows = min((int)a.tile_rows, a.weight.rows - first_row), turns = (a.weight.steps + SPLITS - 1) / SPLITS;

#pragma unroll 1
  for (int turn = 0; turn < min(turns, STAGES - 1); turn++)
    copy_weights(a.weight, first_row, rows, turn, stages + turn * STAGE_BYTES);
  Inputs inputs(a, first_row, start);
  await_previous_kernel();
#pragma unroll 1
  for (int turn = 0; turn < STAGES - 1; turn++) {
    if (turn < turns) inputs.copy(a, turn, stages + turn * STAGE_BYTES + X_AT);
    copies_commit();
  }
  if (threadIdx.x < rows)
    terms[threadIdx.x] = LoadedTerms(a.operands, a.layer.bias_is_float, first_row + threadIdx.x).folded(a.layer.bias_is_float);

  Sum sums[ROW_TILES][COLUMN_TILES][4] = {};
  u32 spare = stages + (STAGES - 1) * STAGE_BYTES;
  Ring<STAGES> ring;
#pragma unroll 1
  for (int turn = 0; turn < turns; turn++, ring.advance()) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    if (turn + STAGES - 1 < turns) {
      copy_weights(a.weight, first_row, rows, turn + STAGES - 1, spare);
      inputs.copy(a, turn + STAGES - 1, spare + X_AT);
    }
    copies_commit();
    const u32 stage = spare = stages + ring.stage * STAGE_BYTES;
    if (turn * SPLITS + place.split >= a.weight.steps || place.row >= rows) continue;
    u32 metadata[ROW_TILES] = {};
    multiply_half<0>(sums, metadata, stage, place);
    if (STEP_CODES == 2 && 2 * (turn * SPLITS + place.split) + 1 == a.weight.code_words()) continue;
    multiply_half<1>(sums, metadata, stage, place);
  }

  __syncthreads();
  leave_sums<8>(partial_sums + (place.split * ROWS + place.row + lane / 4) * SUM_PITCH + place.position, sums);
  write_tile(a, partial_sums, terms, first_row, rows, start);
}
