// Exact sums of eight-bit products. A lane of 32 bits holds DEPTH inputs, and adds their products at once.
//
//   DEPTH 4, with VNNI: the inputs are unsigned bytes, x + 128, so each sum starts at -128 times its weights.
//   DEPTH 2, elsewhere: they are 16 bits wide, since AVX2's multiply of bytes may saturate.
#pragma once

#include "../activation.h"

#if DEPTH == 4
typedef uint8_t Input;
typedef int8_t Factor;
enum { INPUT_ZERO = 128 };
#else
typedef int16_t Input;
typedef int16_t Factor;
enum { INPUT_ZERO = 0 };
#endif

enum { VECTOR_BYTES = 4 * LANES, INPUTS = DEPTH * LANES };

typedef Input inputs __attribute__((vector_size(VECTOR_BYTES)));
typedef Factor factors __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t lane_bytes __attribute__((vector_size(LANES)));
typedef int8_t input_bytes __attribute__((vector_size(INPUTS)));
typedef int32_t loose_ivec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef int32_t loose_int __attribute__((aligned(1), may_alias));

INLINE i64 divided_up(i64 count, i64 size) { return (count + size - 1) / size; }

INLINE ivec load_integers(const void* from) { return *(const loose_ivec*)from; }
INLINE void store_integers(void* to, ivec value) { *(loose_ivec*)to = value; }
INLINE ivec splat_integer(int32_t value) { return (ivec){EACH_LANE(SAME, value)}; }
INLINE ivec load_one_lane(const void* from) { return splat_integer(*(const loose_int*)from); }

// INPUTS signed bytes.
INLINE ivec load_factors(const int8_t* from) {
#if DEPTH == 4
  return load_integers(from);
#elif defined(HAS_AVX)
  ivec wide;
  __asm__("vpmovsxbw %1, %0" : "=v"(wide) : MEMORY(from, INPUTS));
  return wide;
#else
  input_bytes narrow;
  memcpy(&narrow, from, INPUTS);
  return (ivec) __builtin_convertvector(narrow, factors);
#endif
}

INLINE ivec load_inputs(const int8_t* from) { return (ivec)((inputs)load_factors(from) ^ INPUT_ZERO); }

// It may wrap on the way to a sum that fits.
INLINE ivec add_products(ivec sums, ivec x, ivec weights) {
#ifdef __AVX512VNNI__
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(weights));
#elif defined(HAS_AVX) && DEPTH == 2
  ivec products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(x), "v"(weights));
#else
  enum { BITS = 32 / DEPTH, REST = 32 - BITS };
  UNROLL for (int i = 0; i < DEPTH; i++) {
    uvec raised = (uvec)x << BITS * i;
    ivec input = INPUT_ZERO ? (ivec)(raised >> REST) : (ivec)raised >> REST;
    sums = (ivec)((uvec)sums + (uvec)(input * ((ivec)((uvec)weights << BITS * i) >> REST)));
  }
#endif
  return sums;
}

// Byte i is byte picks[i] of the 16 that `window` repeats.
INLINE ivec pick(ivec window, ivec picks) {
#ifdef HAS_AVX
  __asm__("vpshufb %2, %1, %0" : "=v"(picks) : "v"(window), "v"(picks));
  return picks;
#elif defined(__clang__)
  bytes picked;
  for (int i = 0; i < VECTOR_BYTES; i++) picked[i] = ((bytes)window)[((bytes)picks)[i]];
  return (ivec)picked;
#else
  return (ivec)__builtin_shuffle((bytes)window, (bytes)picks);
#endif
}

INLINE ivec load_window(const void* from) {
#ifdef HAS_AVX
  ivec window;
  __asm__(
#if LANES == 16
      "vbroadcasti32x4 %1, %0"
#else
      "vbroadcasti128 %1, %0"
#endif
      : "=v"(window) : MEMORY(from, 16));
  return window;
#else
#define IN_WINDOW(lane, four) four[lane % 4]
  return (ivec){EACH_LANE(IN_WINDOW, ((const loose_int*)from))};
#endif
}

// In each 16 bytes, `low` takes the first halves of a and b in turns of `size` bytes, and `high` the second.
INLINE void zip(ivec a, ivec b, const int size, ivec* low, ivec* high) {
#ifdef HAS_AVX
#define ZIP(unit)                                                     \
  __asm__("vpunpckl" unit " %2, %1, %0" : "=v"(*low) : "v"(a), "v"(b)); \
  __asm__("vpunpckh" unit " %2, %1, %0" : "=v"(*high) : "v"(a), "v"(b));
  if (size == 1) {
    ZIP("bw")
  } else {
    ZIP("wd")
  }
#else
  bytes first, second;
  _Pragma("GCC unroll 64") for (int i = 0; i < VECTOR_BYTES; i++) {
    const int from = i / 16 * 16 + i % 16 / (2 * size) * size + i % size;
    const bytes source = (bytes)(i / size % 2 ? b : a);
    first[i] = source[from], second[i] = source[from + 8];
  }
  *low = (ivec)first, *high = (ivec)second;
#endif
}

// Of DEPTH vectors of inputs, gives each lane one input from each. `interleaved_from` says which.
INLINE void interleave(ivec x[DEPTH]) {
#if DEPTH == 4
  ivec pairs[4];
  zip(x[0], x[1], 1, &pairs[0], &pairs[1]);
  zip(x[2], x[3], 1, &pairs[2], &pairs[3]);
  zip(pairs[0], pairs[2], 2, &x[0], &x[1]);
  zip(pairs[1], pairs[3], 2, &x[2], &x[3]);
#else
  zip(x[0], x[1], 2, &x[0], &x[1]);
#endif
}

INLINE int interleaved_from(int vector, int lane) { return (lane / 4 * DEPTH + vector) * 4 + lane % 4; }

// It saturates, ties go to even, and NaN becomes zero.
INLINE void store_rounded(int8_t* to, vec value) {
  value = at_most(splat(127), at_least(splat(-128), value));
#ifdef HAS_AVX
  ivec whole;
  __asm__("vcvtps2dq %1, %0" : "=v"(whole) : "v"(value));  // NaN gives 1 << 31, whose low byte is zero.
#if LANES == 16
  __asm__("vpmovdb %1, %0" : "=m"(*(int8_t(*)[16])to) : "v"(whole));
#else
  whole = pick(whole, splat_integer(0x0c080400));
  __asm__("vpermd %0, %1, %0" : "+x"(whole) : "x"((ivec){0, 4}));
  __asm__("vmovq %x1, %0" : "=m"(*(int8_t(*)[8])to) : "x"(whole));
#endif
#else
  lane_bytes narrow = __builtin_convertvector((ivec)(value + 0x1.8p23f) & (value == value), lane_bytes);
  memcpy(to, &narrow, LANES);
#endif
}
