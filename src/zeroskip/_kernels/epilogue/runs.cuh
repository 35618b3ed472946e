// Runs of eight elements of any type: their loads, stores, conversions and extremes.
#pragma once
#include "eight_bits.cuh"

#define FLOAT16 0
#define BFLOAT16 1
#define FLOAT32 2
#define INT32 5

constexpr int RUN = 8;

template <int TYPE> struct Stored { typedef u16 Type; typedef uint4 Vector; };
template <> struct Stored<FLOAT32> { typedef float Type; typedef uint4 Vector; };
template <> struct Stored<INT32> { typedef int Type; typedef uint4 Vector; };
template <> struct Stored<INT8> { typedef unsigned char Type; typedef uint2 Vector; };
template <> struct Stored<FP8> : Stored<INT8> {};

template <int TYPE>
struct Run {
  typedef typename Stored<TYPE>::Type Type;
  typedef typename Stored<TYPE>::Vector Vector;
  static constexpr int CODE = TYPE, WORDS = RUN * sizeof(Type) / 4, VECTORS = 4 * WORDS / sizeof(Vector);
  union {
    Vector vectors[VECTORS];
    u32 words[WORDS];
    Type elements[RUN];
  };
};

// Whether runs that lie `stride` apart can be moved as vectors.
template <typename Type>
INLINE bool is_aligned(const Type* first_run, i64 stride = 0) {
  return ((u64)first_run | stride * sizeof(Type)) % (sizeof(Type) == 1 ? 8 : 16) == 0;
}

template <int TYPE>
INLINE Run<TYPE> load_run(const typename Run<TYPE>::Type* source, i64 stride, int count) {
  Run<TYPE> run = {};
  const bool whole = stride == 1 && count == RUN;
  if (whole && is_aligned(source)) {
#pragma unroll
    for (int i = 0; i < run.VECTORS; i++) run.vectors[i] = ((const typename Run<TYPE>::Vector*)source)[i];
  } else if (whole && (u64)source % 4 == 0) {
#pragma unroll
    for (int i = 0; i < run.WORDS; i++) run.words[i] = ((const u32*)source)[i];
  } else if (whole && sizeof(*source) == 2) {  // Starts in the middle of a word.
    if constexpr (sizeof(*source) == 2) {
      u32 words[5] = {(u32)source[0] << 16, 0, 0, 0, source[7]};
#pragma unroll
      for (int i = 1; i < 4; i++) words[i] = ((const u32*)(source - 1))[i];
#pragma unroll
      for (int i = 0; i < 4; i++) run.words[i] = __byte_perm(words[i], words[i + 1], 0x5432);
    }
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) run.elements[i] = source[i * stride];
  }
  return run;
}

template <int TYPE>
INLINE void store_run(typename Run<TYPE>::Type* destination, i64 stride, int count, const Run<TYPE>& run) {
  if (stride == 1 && count == RUN && is_aligned(destination)) {
#pragma unroll
    for (int i = 0; i < run.VECTORS; i++) ((typename Run<TYPE>::Vector*)destination)[i] = run.vectors[i];
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) destination[i * stride] = run.elements[i];
  }
}

template <int TYPE>
INLINE float value_at(const Run<TYPE>& run, int i) {
  if constexpr (TYPE == INT8 || TYPE == FP8) {
    const float4 four = from_bytes<TYPE>(run.words[i / 4]);
    return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
  } else if constexpr (TYPE == FLOAT16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(run.elements[i]));
    return value;
  } else if constexpr (TYPE == BFLOAT16) {
    return __uint_as_float((u32)run.elements[i] << 16);
  } else {
    return run.elements[i];
  }
}

// To float32, DTYPE or eight bits.
template <int TYPE>
INLINE Run<TYPE> narrowed(const Run<FLOAT32>& wide) {
  const float(&values)[RUN] = wide.elements;
  Run<TYPE> run;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    if constexpr (TYPE == FLOAT32)
      run.elements[i] = values[i];
    else if constexpr (TYPE == DTYPE)
      run.elements[i] = to_element(values[i]);
    else if (i % 4 == 0)
      run.words[i / 4] = to_bytes<TYPE>(values[i], values[i + 1], values[i + 2], values[i + 3]);
  }
  return run;
}

// Of a floating type.
template <int TYPE>
INLINE Run<TYPE> infinities(bool are_negative) {
  constexpr u32 INFINITIES = TYPE == FLOAT16 ? 0x7c007c00 : TYPE == BFLOAT16 ? 0x7f807f80 : 0x7f800000;
  constexpr u32 SIGNS = TYPE == FLOAT32 ? 0x80000000 : 0x80008000;
  Run<TYPE> run;
#pragma unroll
  for (int i = 0; i < run.WORDS; i++) run.words[i] = INFINITIES | (are_negative ? SIGNS : 0);
  return run;
}

// In 16 bits, where one instruction compares two elements. float16 holds every eight-bit number.
template <int TYPE>
INLINE auto in_pairs(const Run<TYPE>& run) {
  if constexpr (TYPE == INT8 || TYPE == FP8) {
    Run<FLOAT16> pairs;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 bytes = run.words[i / 2];
      if constexpr (TYPE == FP8)
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.words[i]) : "h"((u16)(bytes >> i % 2 * 16)));
      else  // Under a high byte of 0x64, a byte b reads as 1024 + b.
        asm("sub.f16x2 %0, %1, %2;"
            : "=r"(pairs.words[i])
            : "r"(__byte_perm(bytes ^ 0x80808080, 0x64, i % 2 ? 0x4342 : 0x4140)), "r"(0x64806480));
    }
    return pairs;
  } else {
    return run;
  }
}

// NaN wins, as in PyTorch.
template <int TYPE>
INLINE Run<TYPE> larger(Run<TYPE> a, const Run<TYPE>& b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (TYPE != FLOAT32) {
#pragma unroll
    for (int i = 0; i < a.WORDS; i++) {
      if constexpr (TYPE == FLOAT16)
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a.words[i]) : "r"(b.words[i]));
      else
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a.words[i]) : "r"(b.words[i]));
    }
    return a;
  }
#endif
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const float value = value_at(b, i);
    if (value > value_at(a, i) || value != value) a.elements[i] = b.elements[i];
  }
  return a;
}

// Of 16 bits, from sm_80.
template <int TYPE>
INLINE Run<TYPE> smaller(Run<TYPE> a, const Run<TYPE>& b) {
#pragma unroll
  for (int i = 0; i < a.WORDS; i++) {
    if constexpr (TYPE == FLOAT16)
      asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a.words[i]) : "r"(b.words[i]));
    else
      asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a.words[i]) : "r"(b.words[i]));
  }
  return a;
}
