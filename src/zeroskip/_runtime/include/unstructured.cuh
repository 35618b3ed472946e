// What the kernels for unstructured weights share: a bitmask weight read in place, and copies for any GPU.
#pragma once
#include "layer.cuh"
#if __CUDA_ARCH__ == 900
#if DTYPE == 2
#define PTX_TYPE "tf32"  // Only so that the products of hopper.cuh parse. These kernels want its barriers.
#endif
#include "tma.cuh"
#endif

constexpr int SEGMENT = 128;  // columns

// Written by `bitmask_bytes` in _kernels/tetris/bitmask.py.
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

// Copies `count` elements to 16 bytes of shared memory and fills the rest with zeros. Turing has no
// asynchronous copies, so there it waits.
INLINE void start_copy(void* destination, const Element* source, int count) {
#if __CUDA_ARCH__ >= 800
  copy_async(shared_address(destination), source, count * (int)sizeof(Element));
#else
  if (count * sizeof(Element) == 16) return void(*(uint4*)destination = *(const uint4*)source);
  for (int i = 0; i < 16 / sizeof(Element); i++) ((Element*)destination)[i] = i < count ? source[i] : Element(0);
#endif
}

INLINE void start_copy(void* destination, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(destination)), "l"(source) : "memory");
#else
  *(uint4*)destination = *(const uint4*)source;
#endif
}

INLINE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_RUNNING>
INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
#endif
}

constexpr int RUN = 16 / sizeof(Element);

INLINE void widen(float (&wide)[RUN], uint4 run) {
  const u32 words[] = {run.x, run.y, run.z, run.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#if DTYPE == 2
    wide[i] = __uint_as_float(words[i]);
#elif DTYPE == 1
    wide[2 * i] = __uint_as_float(words[i] << 16), wide[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
#else
    wide[2 * i] = low_of(words[i]), wide[2 * i + 1] = high_of(words[i]);
#endif
  }
}

INLINE uint4 narrowed(const float (&wide)[RUN]) {
#if DTYPE == 2
  return {__float_as_uint(wide[0]), __float_as_uint(wide[1]), __float_as_uint(wide[2]), __float_as_uint(wide[3])};
#else
  return {to_pair(wide[0], wide[1]), to_pair(wide[2], wide[3]), to_pair(wide[4], wide[5]), to_pair(wide[6], wide[7])};
#endif
}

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
INLINE void finish_one(const Operands& operands, const Layer& layer, Position position, int row, float sum) {
  float value = affine_of(operands, layer.bias_is_float, row)(sum);
  if (operands.residual)
    value += to_float(operands.residual[position.offset(layer.residual) + row * layer.residual.channel]);
  operands.y[position.offset(layer.y) + row * layer.y.channel] = to_element(activate(value, layer.activation));
}
