// The instruction of warpgroup.cu, for each type and each width.
#pragma once
#include "warpgroup_plan.cuh"

#define SUMS_52 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51"
#define SUMS_56 SUMS_52 ",%52,%53,%54,%55"
#define SUMS_88 SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_100 SUMS_96 ",%96,%97,%98,%99"
#define SUMS_104 SUMS_100 ",%100,%101,%102,%103"
#define BIND_52(d) BIND_32(d), BIND_16(d + 32), BIND_4(d + 48)
#define BIND_56(d) BIND_52(d), BIND_4(d + 52)
#define BIND_88(d) BIND_64(d), BIND_16(d + 64), BIND_8(d + 80)
#define BIND_100(d) BIND_96(d), BIND_4(d + 96)
#define BIND_104(d) BIND_96(d), BIND_8(d + 96)

#if X_TYPE == INT8
#define TYPES ".s32.s8.s8"
#define OPTIONS(TRANSPOSED) ""
#elif X_TYPE == FP8
#define TYPES ".f32.e4m3.e4m3"
#define OPTIONS(TRANSPOSED) ", 1, 1"
#elif WIDENS
#define TYPES ".f32." PTX_TYPE "." PTX_TYPE
#define OPTIONS(TRANSPOSED) ", 1, 1, 0"
#else
#define TYPES ".f32." PTX_TYPE "." PTX_TYPE
#define OPTIONS(TRANSPOSED) ", 1, 1, 0, %" #TRANSPOSED
#endif

#if SPARSE
#define SPARSITY ".sp"
#define CODES(METADATA, SELECTOR) ", %" #METADATA ", %" #SELECTOR
#else
#define SPARSITY ""
#define CODES(METADATA, SELECTOR) ""
#endif

#if SPARSE && X_TYPE >= INT8
#define DEPTH "k64"
#elif SPARSE || X_TYPE >= INT8
#define DEPTH "k32"
#else
#define DEPTH "k16"
#endif

#if WIDENS
#define VALUES(A, B, C, D) "{%" #A ",%" #B ",%" #C ",%" #D "}"
#define BIND_VALUES "r"(widened[0]), "r"(widened[1]), "r"(widened[2]), "r"(widened[3])
#else
#define VALUES(A, B, C, D) "%" #A
#define BIND_VALUES "l"(values)
#endif

// sums[64, N] (+)= a slice of the values times that of x. In half precision two slices share their metadata.
#define DEFINE_SLICE(N, COUNT, X, METADATA, ADD, SELECTOR, TRANSPOSED, A, B, C, D)                                 \
  template <int SLICE>                                                                                             \
  INLINE void multiply_slice(Sum (&sums)[COUNT], u64 values, const u32* widened, u64 x, u32 metadata, int add) {   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                     \
                 "wgmma.mma_async" SPARSITY ".sync.aligned.m64n" #N DEPTH TYPES " {" SUMS_##COUNT "}, "            \
                 VALUES(A, B, C, D) ", %" #X CODES(METADATA, SELECTOR) ", p" OPTIONS(TRANSPOSED) ";}"              \
                 : BIND_##COUNT(sums)                                                                              \
                 : "l"(x), "r"(metadata), "r"(add), "n"(SLICE % X_SIZE), "n"((int)(INPUT == GATHERED)), BIND_VALUES); \
  }
DEFINE_SLICE(16, 8, 8, 9, 10, 11, 12, 13, 14, 15, 16)
DEFINE_SLICE(32, 16, 16, 17, 18, 19, 20, 21, 22, 23, 24)
DEFINE_SLICE(64, 32, 32, 33, 34, 35, 36, 37, 38, 39, 40)
DEFINE_SLICE(104, 52, 52, 53, 54, 55, 56, 57, 58, 59, 60)
DEFINE_SLICE(112, 56, 56, 57, 58, 59, 60, 61, 62, 63, 64)
DEFINE_SLICE(128, 64, 64, 65, 66, 67, 68, 69, 70, 71, 72)
DEFINE_SLICE(176, 88, 88, 89, 90, 91, 92, 93, 94, 95, 96)
DEFINE_SLICE(192, 96, 96, 97, 98, 99, 100, 101, 102, 103, 104)
DEFINE_SLICE(200, 100, 100, 101, 102, 103, 104, 105, 106, 107, 108)
DEFINE_SLICE(208, 104, 104, 105, 106, 107, 108, 109, 110, 111, 112)
DEFINE_SLICE(256, 128, 128, 129, 130, 131, 132, 133, 134, 135, 136)

// What a step's products read from registers. It must not change until they end.
struct Registers {
  u32 metadata[STACK][SPARSE ? STEP_CODES : 1], widened[STACK][WIDENS ? SLICES : 1][4];
};

// Loads that for the slices from FIRST to END. `first_row` is the warp's.
template <int FIRST, int END>
INLINE void load_registers(Registers& registers, Shared shared, u32 stage, int first_row) {
#pragma unroll
  for (int level = 0; level < STACK; level++) {
    const u32 row = first_row + level * 64;
#pragma unroll
    for (int word = FIRST * STEP_CODES / SLICES; word < END * STEP_CODES / SLICES; word++)
      registers.metadata[level][word] = load_metadata<HAS_SCALES>(shared.codes(stage) + (word * ROWS + row) * 8);
#if WIDENS
#pragma unroll
    for (int slice = FIRST; slice < END; slice++) {
      const u32 own = threadIdx.x % 32 / 4 * STEP_VALUES, piece = (slice ^ own / 128) % SLICES;
      const u32 address = shared.values(stage) + row * STEP_VALUES + own + 16 * piece;
      load_widened(registers.widened[level][slice], address, address + 8 * STEP_VALUES);
    }
#endif
  }
}

template <int SLICE, int END>
INLINE void multiply_slices(Sum (&sums)[STACK][WIDTH / 2], u64 values, u64 x, const Registers& registers, int add) {
  constexpr int BYTE = SLICE * X_SLICE_BYTES, X_AT = INPUT == GATHERED ? SLICE * 32 * 128 : BYTE / 128 * WIDTH * 128 + BYTE % 128;
#pragma unroll
  for (int i = 0; i < STACK; i++)
    multiply_slice<SLICE>(sums[i], values + (i * 64 * STEP_VALUES + SLICE * SLICE_VALUES) / 16, registers.widened[i][WIDENS ? SLICE : 0],
                          x + X_AT / 16, SPARSE ? registers.metadata[i][SLICE * STEP_CODES / SLICES] : 0, SLICE ? 1 : add);
  if constexpr (SLICE + 1 < END) multiply_slices<SLICE + 1, END>(sums, values, x, registers, add);
}

// Starts a step's products on the weights in `stage` and the x at `x_address`. A warp's rows lie `warp_row` after its team's.
template <int FIRST = 0>
INLINE void start_products(Sum (&sums)[STACK][WIDTH / 2], Registers& registers, Shared shared, u32 stage, u32 x_address,
                           int team_row, int warp_row, int add) {
  // With no registers for two steps' metadata, a team that multiplies alone goes slice by slice.
  constexpr int END = SPARSE && ALTERNATES && STACK * WIDTH > 384 ? FIRST + 1 : SLICES;
  load_registers<FIRST, END>(registers, shared, stage, team_row + warp_row);
  const u64 values = matrix_of_rows<STEP_VALUES>(shared.values(stage) + team_row * STEP_VALUES);
  const u64 x = INPUT == GATHERED ? swizzled_matrix(x_address, 8192) : matrix_of_rows<X_ROW_BYTES>(x_address);
  products_begin();
  multiply_slices<FIRST, END>(sums, values, x, registers, add);
  products_commit();
  if constexpr (END < SLICES) {
    products_await<1>();
    start_products<END>(sums, registers, shared, stage, x_address, team_row, warp_row, add);
  }
}
