// Eight adjacent elements, and the sum over a warp.
#pragma once
#include "common.cuh"

constexpr int RUN = 8;

template <bool IS_FLOAT>
struct FloatOrElement {
  typedef Element Type;
};
template <>
struct FloatOrElement<true> {
  typedef float Type;
};
typedef FloatOrElement<X_IS_FLOAT>::Type Input;
typedef FloatOrElement<GAIN_IS_FLOAT>::Type Gain;

// With IS_WHOLE `count`, the elements that exist from here on, is at least 8 or at most 0, and they are
// aligned and adjacent.
template <typename T>
struct Run {
  static constexpr int WORDS = RUN * sizeof(T) / 4;
  u32 words[WORDS] = {};

  __device__ __forceinline__ float operator[](int i) const {
#if DTYPE != 2
    if constexpr (sizeof(T) == 2) return i % 2 ? high_of(words[i / 2]) : low_of(words[i / 2]);
#endif
    return __uint_as_float(words[i % WORDS]);
  }

  __device__ __forceinline__ static Run of(const float (&values)[RUN]) {
    Run run;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
#if DTYPE == 2
      run.words[i] = __float_as_uint(values[i]);
#else
      run.words[i] = to_pair(values[2 * i], values[2 * i + 1]);
#endif
    }
    return run;
  }

  // What does not exist is zero.
  template <bool IS_WHOLE>
  __device__ __forceinline__ void load(const T* from, int count) {
    if (IS_WHOLE ? count > 0 : count >= RUN && (u64)from % 16 == 0) {
#pragma unroll
      for (int i = 0; i < WORDS; i += 4) {
        const uint4 four = ((const uint4*)from)[i / 4];
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
      }
    } else if (!IS_WHOLE) {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (i >= count) continue;
        if constexpr (sizeof(T) == 2)
          words[i / 2] |= (u32)from[i] << i % 2 * 16;
        else
          words[i] = __float_as_uint(from[i]);
      }
    }
  }

  template <bool IS_WHOLE>
  __device__ __forceinline__ void store(T* to, int count, i64 step = 1) const {
    if (IS_WHOLE ? count > 0 : count >= RUN && step == 1 && (u64)to % 16 == 0) {
      if constexpr (sizeof(T) == 1) *(uint2*)to = {words[0], words[1]};
#pragma unroll
      for (int i = 0; i + 3 < WORDS; i += 4) ((uint4*)to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    } else if (!IS_WHOLE) {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (i >= count) continue;
        if constexpr (sizeof(T) == 4)
          to[i * step] = __uint_as_float(words[i]);
        else
          to[i * step] = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
      }
    }
  }
};

struct Sum {
  INLINE float of(float a, float b) { return a + b; }
};

// Combines the values of each `lanes` neighbours, which is a power of two.
template <typename Combine>
INLINE float across_lanes(float value, int lanes = 32) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float theirs = __shfl_xor_sync(ALL_LANES, value, distance);
    if (distance < lanes) value = Combine::of(value, theirs);
  }
  return value;
}
