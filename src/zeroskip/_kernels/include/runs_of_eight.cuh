// Eight adjacent numbers of a type of eight_bits.cuh, as they lie in memory.
#pragma once
#include "eight_bits.cuh"

template <int TYPE>
constexpr int SIZE_OF = TYPE >= INT8 ? 1 : sizeof(Element);

template <int TYPE>
struct alignas(TYPE >= INT8 ? 8 : 16) Eight {
  static constexpr int WORDS = 2 * SIZE_OF<TYPE>;
  u32 words[WORDS];

  // Only the first `count` exist. A short run is rare, so its loop stays rolled.
  INLINE Eight at(const void* source, int count) {
    if (count >= 8) return *(const Eight*)source;
    Eight eight = {};
#pragma unroll 1
    for (int i = count * SIZE_OF<TYPE> - 1; i >= 0; i--) {
#pragma unroll
      for (int w = WORDS - 1; w > 0; w--) eight.words[w] = __funnelshift_l(eight.words[w - 1], eight.words[w], 8);
      eight.words[0] = eight.words[0] << 8 | ((const unsigned char*)source)[i];
    }
    return eight;
  }

  __device__ void write(void* destination, int count) const {
    if (count >= 8) return void(*(Eight*)destination = *this);
    Eight rest = *this;
#pragma unroll 1
    for (int i = 0; i < count * SIZE_OF<TYPE>; i++) {
      ((unsigned char*)destination)[i] = rest.words[0];
#pragma unroll
      for (int w = 0; w < WORDS; w++) rest.words[w] = __funnelshift_r(rest.words[w], rest.words[(w + 1) % WORDS], 8);
    }
  }
};
