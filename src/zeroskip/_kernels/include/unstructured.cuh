// What the kernels for unstructured weights share: a bitmask weight read in place, and single elements.
#pragma once
#include "copies.cuh"
#include "layer.cuh"
#if IS_HOPPER
#if DTYPE == 2
#define PTX_TYPE "tf32"  // Only so that the products of hopper.cuh parse. These kernels want its barriers.
#endif
#include "tma.cuh"
#endif

constexpr int SEGMENT = 128;  // columns

// Written by `bitmask_fields` in _kernels/unstructured/bitmask.py.
struct Bitmask {
  const unsigned char* bits;  // [rows, pitch]
  const Element* values;      // [count]
  const int* starts;          // [ceil(rows / 16), segments + 1, 8, 2]: each segment's first value, for rows g and g + 8
  int rows, columns, pitch, segments, count;

  // Past the last segment, the ends of the rows.
  __device__ const int* starts_of(u32 tile, int segment) const {
    return starts + (tile * (segments + 1) + min(segment, segments)) * 16;
  }
  __device__ int start(u32 tile, u32 row_in_tile, int segment) const {
    return __ldg(starts_of(tile, segment) + row_in_tile % 8 * 2 + row_in_tile / 8);
  }

  // The bits of 32 columns, clear outside the weight.
  __device__ u32 word(int row, int index, bool rows_are_whole_words) const {
    const bool exists = row < rows && 4 * index < pitch;
    const unsigned char* bytes = bits + (u32)(row * pitch + 4 * index);
    if (rows_are_whole_words) return exists ? __ldg((const u32*)bytes) : 0;
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) word |= exists && 4 * index + i < pitch ? (u32)__ldg(bytes + i) << 8 * i : 0;
    return word;
  }
};

INLINE float from_bits(u32 bits) { return DTYPE == 2 ? __uint_as_float(bits) : to_float((Element)bits); }

// An element's bits. Written out because the compiler would branch, and make each load wait for the last.
INLINE u32 bits_or_zero(const void* source, u32 is_outside) {
  u32 bits;
#if DTYPE == 2
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; mov.b32 %0, 0; @p ld.global.b32 %0, [%1];}"
#else
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; mov.b32 %0, 0; @p ld.global.u16 %0, [%1];}"
#endif
               : "=&r"(bits)
               : "l"(source), "r"(is_outside));
  return bits;
}

// The whole epilogue for one output, where there are too few for its speed to matter.
INLINE void write_one(const Operands& operands, const Layer& layer, Position position, int row, float sum) {
  float value = affine_of(operands, layer.bias_is_float, row)(sum);
  if (operands.residual)
    value += to_float(operands.residual[position.offset(layer.residual) + row * layer.residual.channel]);
  operands.y[position.offset(layer.y) + row * layer.y.channel] = to_element(activate(value, layer.activation));
}
