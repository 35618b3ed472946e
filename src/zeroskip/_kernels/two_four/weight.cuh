// The packed weight as both kernels see it. A step is 64 columns: 32 values and 8 bytes of codes a row.
#pragma once
#include "hopper.cuh"
#include "layer.cuh"
#include "warp.cuh"

// Written by `weight_fields` in weight.py.
struct Weight {
  const Element* values;  // [rows, pitch]
  const u64* codes;       // [steps, rows rounded up to even]
  const int* columns;     // [ceil(rows / vector_rows), column_count], for a kernel that gathers
  int rows, pitch, steps, column_count;
  int vector_rows;  // that share their columns
  int group_rows;   // that share their input channels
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

// Bytes of the run of 8 elements from `first` that lie before `end`.
INLINE int run_bytes(int first, int end) { return 2 * max(0, min(8, end - first)); }

// A warp's metadata for a step of 16 rows, whose codes lie at `address` in shared memory. Lane 4 g + q
// holds columns 16 q onwards, of row g in its low half and of row g + 8 in its high half. The products of
// the step's two halves read lanes q < 2 and q >= 2.
INLINE u32 load_metadata(u32 address) {
  u32 low, high;
  address += threadIdx.x % 32 * 2;
  asm volatile("ld.shared.u16 %0, [%2]; ld.shared.u16 %1, [%2 + 64];" : "=&r"(low), "=&r"(high) : "r"(address) : "memory");
  return __byte_perm(low, high, 0x5410);
}
