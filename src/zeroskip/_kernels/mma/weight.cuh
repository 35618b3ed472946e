// The weight as the kernels see it: 2:4 if SPARSE, and else dense, which only eight bits can be.
//
// A step is STEP_BYTES of each position of x. Byte for byte, the operands lie alike in every type. An int8 weight
// may also meet an x in half precision, and is then widened in registers.
#pragma once
#include "hopper.cuh"
#include "layer.cuh"
#include "warp.cuh"

#if X_TYPE == INT8
typedef int Sum;
#undef BIND
#define BIND(sum) "+r"(sum)
#else
typedef float Sum;
#endif

#define WIDENS (HAS_SCALES && X_TYPE < INT8)

typedef Storage<HAS_SCALES>::Type Value;
constexpr int X_SIZE = sizeof(XElement), VALUE_SIZE = sizeof(Value), STEP_COLUMNS = STEP_BYTES / X_SIZE;

// Of one row in a step: the bytes of its values, and its words of codes, each for 64 columns.
constexpr int STEP_VALUES = STEP_COLUMNS * VALUE_SIZE / (SPARSE ? 2 : 1), STEP_CODES = SPARSE ? STEP_COLUMNS / 64 : 0;

// One instruction takes a slice of a step: this many bytes of a row's values, and of a position of x.
constexpr int SLICE_VALUES = WIDENS ? 16 : 32, X_SLICE_BYTES = SPARSE ? 64 : 32, SLICES = STEP_BYTES / X_SLICE_BYTES;

// Written by `weight_fields` in weight.py.
struct Weight {
  const Value* values;     // [rows, pitch]
  const u64* codes;        // [code_words(), code_pitch]
  const int* columns;      // [ceil(rows / vector_rows), column_count], for a kernel that gathers
  int rows, pitch, steps, column_count;
  int vector_rows;  // that share their columns
  int group_rows;   // that share their input channels
  i64 code_pitch;

  __device__ int code_words() const { return (pitch + 31) / 32; }
};

INLINE int first_channel_of(const Weight& weight, const Layer& layer, u32 row) {
  return weight.group_rows == weight.rows ? 0 : row / weight.group_rows * layer.group_channels;
}

INLINE const int* columns_of(const Weight& weight, u32 row) {
  return weight.columns + (i64)(row / weight.vector_rows) * weight.column_count;
}

INLINE int column_at(const Weight& weight, const int* columns, int k) {
  return k < weight.column_count ? __ldg(columns + k) : -1;
}

// Bytes of the 16-byte run of elements from `first` that lie before `end`.
INLINE int run_bytes(int first, int end) { return X_SIZE * max(0, min(16 / X_SIZE, end - first)); }

// A warp's metadata for a word of codes of 16 rows, which lie at `address` in shared memory.
#if X_TYPE >= INT8
// Lane 4 g + 2 c + h holds columns 32 c onwards of the product's row g + 8 h, which INTERLEAVED is row 2 g + h.
template <bool INTERLEAVED = false>
INLINE u32 load_metadata(u32 address) {
  const u32 g = threadIdx.x % 32 / 4, c = threadIdx.x / 2 % 2, h = threadIdx.x % 2;
  u32 metadata;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(metadata) : "r"(address + (INTERLEAVED ? 2 * g + h : g + 8 * h) * 8 + 4 * c) : "memory");
  return metadata;
}
#else
// Lane 4 g + q holds columns 16 q onwards, of row g in its low half and of row g + 8 in its high half. The
// products of the step's two halves read lanes q < 2 and q >= 2.
template <bool INTERLEAVED = false>
INLINE u32 load_metadata(u32 address) {
  u32 low, high;
  address += INTERLEAVED ? threadIdx.x % 32 / 4 * 16 + threadIdx.x % 4 * 2 : threadIdx.x % 32 * 2;
  asm volatile("ld.shared.u16 %0, [%2]; ld.shared.u16 %1, [%2 + %3];"
               : "=&r"(low), "=&r"(high)
               : "r"(address), "n"(INTERLEAVED ? 8 : 64)
               : "memory");
  return __byte_perm(low, high, 0x5410);
}

// The int8 values in bytes 0 and 2 as a pair of elements.
INLINE u32 widened_pair(u32 bytes) {
  // Their low bits, and their signs, each end the mantissa of a number whose last place is 1.
  constexpr u32 BASE = DTYPE == 0 ? 0x64006400 : 0x43004300, MINUS_ONE = DTYPE == 0 ? 0xbc00bc00 : 0xbf80bf80;
  u32 low, sign, pair;
  asm("lop3.b32 %0, %2, 0x007f007f, %3, 0xea; lop3.b32 %1, %2, 0x00800080, %3, 0xea;" : "=&r"(low), "=r"(sign) : "r"(bytes), "r"(BASE));
  asm("fma.rn." PTX_TYPE "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(sign), "r"(MINUS_ONE), "r"(low));
  return pair;
}

// A slice of 16 rows as a product takes it from registers, given where the int8 values of rows g and g + 8 start.
INLINE void load_widened(u32 (&values)[4], u32 upper_row, u32 lower_row) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    u32 bytes;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"((i % 2 ? lower_row : upper_row) + threadIdx.x % 4 * 2 + i / 2 * 8) : "memory");
    values[i] = widened_pair(__byte_perm(bytes, 0, 0x4140));
  }
}
#endif
