// The 2:4 or dense product of a few positions on mma (sm_80 and newer, fp8 from sm_89). It is bound by reading the weight.
//
// A block makes ROWS x WIDTH sums, and its SPLITS warps share out the steps. Operands go from memory straight into
// registers, AT_ONCE steps at a time. x is channels-last, in whole runs. Every tensor has fewer than 2^30 elements.
//
// With g = lane / 4 and q = lane % 4, a lane reads piece q of rows 2 g and 2 g + 1. That is not the order of columns in
// which a product takes its values. Any order will do, so x and the metadata are shuffled to match.
//
// Other constants: WARPS (resident on a multiprocessor), HAS_TAPS (whether the filter is larger than 1 x 1).
#include "warp_products.cuh"

constexpr int THREADS = 32 * SPLITS, ROWS = 16 * ROW_TILES, WIDTH = 8 * COLUMN_TILES;
#include "warp_sums.cuh"

// A piece is 16 bytes of values once they are widened.
constexpr int PIECES = SPARSE ? 1 : 2, PIECE_VALUES = 16 / X_SIZE;
// A turn is one pass of a warp's loop. With several tiles of rows it ends in the next turn's loads, or else the assembler
// would start on the products before all loads are under way. Beyond 8 positions, prefetches only crowd out the loads of x.
constexpr int TURN = SPLITS * AT_ONCE;
constexpr bool LOADS_EARLY = ROW_TILES > 1, PREFETCHES = COLUMN_TILES == 1;

struct Step {
  u32 values[ROW_TILES][2][PIECES][4], codes[ROW_TILES][4], x[COLUMN_TILES][2][4];
};

// Written out, since the compiler would branch around each load and wait for it.
#define LOAD_OR_ZERO(HOW, words, source, wanted)                                                              \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0; @p ld.global" HOW ", [%4];}" \
               : "=&r"(words[0]), "=&r"(words[1]), "=&r"(words[2]), "=&r"(words[3])                           \
               : "l"(source), "r"((int)(wanted)))

// Rows past the weight's last repeat it, since metadata must be valid.
INLINE void load_weights(Step& loaded, const Weight& weight, int row, int step) {
  const int q = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < ROW_TILES; i++) {
#pragma unroll
    for (int part = 0; part < 2 * PIECES; part++) {
      const int k = ((step * PIECES + part / 2) * 4 + q) * PIECE_VALUES;
      const Value* source = weight.values + (min(row + 16 * i + part % 2, weight.rows - 1) * weight.pitch + k);
#if WIDENS
      LOAD_OR_ZERO(".nc.L1::no_allocate.L2::128B.v2.u32 {%0,%1}", loaded.values[i][part % 2][part / 2], source, k < weight.pitch);
#else
      LOAD_OR_ZERO(".nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}", loaded.values[i][part % 2][part / 2], source, k < weight.pitch);
#endif
    }
    const u64* pair = weight.codes + min(row + 16 * i, (weight.rows - 1) & -2);
    auto word = [&](int number) { return pair + min(number, weight.code_words() - 1) * (int)weight.code_pitch; };
    u32* codes = loaded.codes[i];
#pragma unroll
    for (int w = 0; w < STEP_CODES; w++)
      if (X_SIZE == 2)
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(codes[0]), "=r"(codes[1]), "=r"(codes[2]), "=r"(codes[3])
                     : "l"(word(step)));
      else
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(codes[2 * w]), "=r"(codes[2 * w + 1]) : "l"(word(2 * step + w) + q % 2));
  }
}

// Asks L2 for a later turn's weights, which then arrive while this turn's are multiplied.
INLINE void prefetch_weights(const Weight& weight, int first_row, int step) {
  constexpr int LINES = (AT_ONCE * STEP_VALUES + 127) / 128, CODE_LINES = ROWS / 16;
  const int lane = threadIdx.x % 32;
  auto prefetch = [](const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); };
#pragma unroll
  for (int i = 0; i < ROWS * LINES; i += 32) {
    const int row = first_row + (i + lane) / LINES % ROWS, k = (step * STEP_VALUES + (i + lane) % LINES * 128) / VALUE_SIZE;
    if (row < weight.rows && k < weight.pitch) prefetch(weight.values + (row * weight.pitch + k));
  }
  const int word = step * STEP_CODES + lane / CODE_LINES, row = first_row + lane % CODE_LINES * 16;
  if (lane < AT_ONCE * STEP_CODES * CODE_LINES && word < weight.code_words() && row < weight.rows)
    prefetch(weight.codes + (word * (int)weight.code_pitch + row));
}

INLINE void load_inputs(Step& loaded, const Arguments& a, const Window (&windows)[COLUMN_TILES], int first_channel, int step) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int column = step * STEP_COLUMNS + (4 * half + threadIdx.x % 4) * PIECE_VALUES;
    const bool exists = column < a.weight.column_count;
    const Tap tap = HAS_TAPS ? tap_of<int>(a.layer, exists ? column : -1, first_channel)
                             : Tap{first_channel + column, exists ? 1 | 1u << COLUMN_TAP_SHIFT : NO_TAP};
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; j++)
      LOAD_OR_ZERO(".v4.u32 {%0,%1,%2,%3}", loaded.x[j][half], a.operands.x + ((int)windows[j].corner + (int)tap.offset),
                   !(tap.bits & ~windows[j].inside));
  }
}

// Half h of a step takes words 2 h and 2 h + 1 of each lane's piece. A word of values meets two of x, which lanes q and
// q ^ 1 must hold between them.
INLINE void share_inputs(u32 (&x)[2][4]) {
  const bool is_odd = threadIdx.x % 2;
  u32 shared[2][4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 even = x[i % 2][i / 2 * 2], odd = x[i % 2][i / 2 * 2 + 1];
    const u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, 1);
    shared[0][i] = is_odd ? traded : even, shared[1][i] = is_odd ? odd : traded;
  }
#pragma unroll
  for (int i = 0; i < 8; i++) x[i / 4][i % 4] = shared[i / 4][i % 4];
}

// Picks the code of one word from each of the four pieces: four bits in half precision, and eight in eight bits.
INLINE u32 metadata_of(const u32 (&codes)[4], int half) {
  const u32 q = threadIdx.x % 4;
  if (X_SIZE == 1) {
    const u32 bytes = 0x40 + 0x11 * (2 * half + q / 2);
    return both_lows(__byte_perm(codes[0], codes[1], bytes), __byte_perm(codes[2], codes[3], bytes));
  }
  const u32 bytes = 0x6240 + 0x1111 * (q / 2), shift = 4 * (q % 2);
  const u32 upper = __byte_perm(codes[0], codes[1], bytes), lower = __byte_perm(codes[2], codes[3], bytes);
  return (both_lows(upper, lower) >> shift & 0x0f0f0f0f) | (both_highs(upper, lower) << 4 - shift & 0xf0f0f0f0);
}

template <int HALF>
INLINE void multiply_half(Sum (&sums)[ROW_TILES][COLUMN_TILES][4], const Step& loaded) {
#pragma unroll
  for (int i = 0; i < ROW_TILES; i++) {
    u32 values[HALF_SLICES][4];
#pragma unroll
    for (int e = 0; e < 4 * HALF_SLICES; e++) {
      const u32* piece = loaded.values[i][e % 2][SPARSE ? 0 : HALF];
      const int word = 2 * (SPARSE ? HALF : e / 4) + e / 2 % 2;
#if WIDENS
      values[e / 4][e % 4] = widened_pair(__byte_perm(piece[word / 2], 0, word % 2 ? 0x4342 : 0x4140));
#else
      values[e / 4][e % 4] = piece[word];
#endif
    }
    const u32 metadata = SPARSE ? metadata_of(loaded.codes[i], HALF) : 0;
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; j++) multiply_tile<HALF>(sums[i][j], values, loaded.x[j][HALF], metadata);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, WARPS / SPLITS) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) Sum partial_sums[];
  __shared__ Terms terms[ROWS];
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int first_row = blockIdx.x % a.row_tiles * ROWS, start = blockIdx.x / a.row_tiles * WIDTH;
  const int rows = min(ROWS, a.weight.rows - first_row), first_channel = first_channel_of(a.weight, a.layer, first_row);
  if (PREFETCHES || IS_HOPPER) prefetch_weights(a.weight, first_row, warp * AT_ONCE);
  Window windows[COLUMN_TILES];
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; j++) windows[j] = window_of<int>(a.layer, start + 8 * j + lane / 4);
  await_previous_kernel();
  const LoadedTerms own_terms(a.operands, a.layer.bias_is_float, first_row + min((int)threadIdx.x, rows - 1));

  Sum sums[ROW_TILES][COLUMN_TILES][4] = {};
  Step steps[AT_ONCE];
  auto load = [&](int first, int end, int step) {
#pragma unroll
    for (int s = first; s < end; s++) load_inputs(steps[s], a, windows, first_channel, step + s);
#pragma unroll
    for (int s = first; s < end; s++) load_weights(steps[s], a.weight, first_row + lane / 4 * 2, step + s);
  };
  if (LOADS_EARLY) load(0, AT_ONCE, warp * AT_ONCE);
#pragma unroll 1
  for (int step = warp * AT_ONCE; step < a.weight.steps; step += TURN) {
    if (!LOADS_EARLY) load(0, AT_ONCE, step);
    if (PREFETCHES) prefetch_weights(a.weight, first_row, step + TURN * (LOADS_EARLY ? 2 : 1));
#pragma unroll
    for (int s = 0; s < AT_ONCE; s++) {
#pragma unroll
      for (int j = 0; j < (SPARSE ? COLUMN_TILES : 0); j++) share_inputs(steps[s].x[j]);
      multiply_half<0>(sums, steps[s]), multiply_half<1>(sums, steps[s]);
      if (LOADS_EARLY) load(s, s + 1, step + TURN);
    }
  }

  if (threadIdx.x < rows) terms[threadIdx.x] = own_terms.folded(a.layer.bias_is_float);
  leave_sums<1>(partial_sums + (warp * ROWS + lane / 4 * 2) * SUM_PITCH, sums);
  write_tile(a, partial_sums, terms, first_row, rows, start);
}
