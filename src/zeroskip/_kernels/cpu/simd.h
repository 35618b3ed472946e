// Vectors of LANES floats, in the extensions that GCC and Clang share: AVX-512, AVX2, NEON or SSE.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if LANES == 16
#define EACH_LANE(f, a) \
  f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a), f(8, a), f(9, a), f(10, a), \
      f(11, a), f(12, a), f(13, a), f(14, a), f(15, a)
#define EACH_PAIR(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a)
#elif LANES == 8
#define EACH_LANE(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a)
#define EACH_PAIR(f, a) f(0, a), f(1, a), f(2, a), f(3, a)
#else
#define EACH_LANE(f, a) f(0, a), f(1, a), f(2, a), f(3, a)
#define EACH_PAIR(f, a) f(0, a), f(1, a)
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
// Has the compiler hold the value in a register and forget how it was made.
#define OPAQUE(value) __asm__("" : "+r"(value))
// Keeps the compiler from loading a vector again for each of its uses.
#ifdef __x86_64__
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLL _Pragma("GCC unroll 16")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

#if defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8)
#define HAS_AVX
#endif
#define MEMORY(from, count) "m"(*(const char(*)[count])(from))

enum { CACHE_LINE = 64 };
// A core reads this many places in memory at once about 1.6 times as fast as one.
enum { STREAMS = 4 };

INLINE void fetch_ahead(const void* stream) { __builtin_prefetch((const char*)stream + 1024, 0, 2); }

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }

INLINE vec load(const float* from) { return *(const unaligned_vec*)from; }
INLINE void store(float* to, vec value) { *(unaligned_vec*)to = value; }

// LANES signed bytes.
INLINE vec load_bytes(const int8_t* from) {
  ivec wide;
#ifdef HAS_AVX
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : MEMORY(from, LANES));
#else
  UNROLL for (int lane = 0; lane < LANES; lane++) wide[lane] = from[lane];
#endif
  return __builtin_convertvector(wide, vec);
}

// LANES of them.
INLINE vec load_bfloat16(const void* from) {
  uvec wide;
#ifdef HAS_AVX
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : MEMORY(from, 2 * LANES));
#else
  UNROLL for (int lane = 0; lane < LANES; lane++) wide[lane] = ((const uint16_t*)from)[lane];
#endif
  return (vec)(wide << 16);
}

// A mask has a bit for each lane. Without HAS_MASKS, all must be set.
#ifdef __AVX512F__
enum { HAS_MASKS = true };
INLINE vec load_masked(const float* from, uint16_t mask) {
  return __builtin_ia32_loadups512_mask(from, (vec){0}, mask);
}
INLINE void store_masked(float* to, vec value, uint16_t mask) {
  __builtin_ia32_storeups512_mask(to, value, mask);
}
#else
enum { HAS_MASKS = false };
#define load_masked(from, mask) ((void)mask, load(from))
#define store_masked(to, value, mask) ((void)mask, store(to, value))
#endif

#define SAME(lane, value) value
INLINE vec splat(float value) { return (vec){EACH_LANE(SAME, value)}; }

// The four floats, again and again.
INLINE vec load_repeating_four(const float* from) {
  vec value;
#ifdef __AVX512F__
  __asm__("vbroadcastf32x4 %1, %0" : "=v"(value) : "m"(*(const float(*)[4])from));
#elif defined(__AVX__)
  __asm__("vbroadcastf128 %1, %0" : "=v"(value) : "m"(*(const float(*)[4])from));
#else
  value = load(from);
#endif
  return value;
}

// Of such a vector, one of the four in every lane.
#define IN_EACH_FOUR(lane, which) ((lane) / 4 * 4 + (which))
#define SPREAD(four, which) SHUFFLE(four, four, EACH_LANE(IN_EACH_FOUR, which))

// One load fetches four places. The machines that this runs on are little-endian.
INLINE void read_places(i64* to, const uint16_t* from, const int count) {
  UNROLL for (int i = 0; i < count; i += 4) {
    uint64_t four = 0;
    memcpy(&four, from + i, smaller(count, 4) * sizeof(uint16_t));
    OPAQUE(four);
    UNROLL for (int k = 0; k < smaller(count, 4); k++) {
      to[i + k] = (uint16_t)(four >> 16 * k);
#ifdef __clang__
      OPAQUE(to[i + k]);  // Or its loads become a gather instruction, which is slower.
#endif
    }
  }
}

INLINE vec choose(ivec condition, vec yes, vec no) {
  return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

// NaN stays NaN.
INLINE vec at_least(vec floor, vec x) {
#ifdef __AVX__
  __asm__("vmaxps %0, %1, %0" : "+v"(x) : "v"(floor));
  return x;
#else
  return choose(x < floor, floor, x);
#endif
}

INLINE vec at_most(vec ceiling, vec x) {
#ifdef __AVX__
  __asm__("vminps %0, %1, %0" : "+v"(x) : "v"(ceiling));
  return x;
#else
  return choose(x > ceiling, ceiling, x);
#endif
}

// Lane i gets value[index[i] % LANES].
INLINE vec permute_wrapping(vec value, ivec index) {
#if defined(__clang__) && defined(__AVX512F__)
  return __builtin_ia32_permvarsf512(value, index);
#elif defined(__clang__) && defined(__AVX2__)
  return __builtin_ia32_permvarsf256(value, index);
#elif defined(__clang__)
  ivec wrapped = index & (LANES - 1);
#define PICK(lane, source) source[wrapped[lane]]
  return (vec){EACH_LANE(PICK, value)};
#else
  return __builtin_shuffle(value, index);
#endif
}

// Lane i gets value[index[i]], or zero where the index is negative.
INLINE vec permute(vec value, ivec index) { return (vec)((ivec)permute_wrapping(value, index) & (index >= 0)); }

#define ACROSS(lane, distance) (((lane) ^ (distance)) % LANES)
INLINE float sum_of_lanes(vec x) {
  if (LANES > 8) x += SHUFFLE(x, x, EACH_LANE(ACROSS, 8));
  if (LANES > 4) x += SHUFFLE(x, x, EACH_LANE(ACROSS, 4));
  x += SHUFFLE(x, x, EACH_LANE(ACROSS, 2));
  return x[0] + x[1];
}

#define TWICE(lane, start) (2 * (lane) + (start))
#define EVERY_OTHER(first, second, start) SHUFFLE(first, second, EACH_LANE(TWICE, start))

// Each round swaps the off-diagonal quarters of every square of side 2 * size.
#define UPPER(lane, size) ((lane) & (size) ? LANES + (lane) - (size) : (lane))
#define LOWER(lane, size) ((lane) & (size) ? LANES + (lane) : (lane) + (size))
#define SWAP_QUARTERS(square, size)                             \
  UNROLL for (int i = 0; i < LANES; i++) if (!(i & size)) {     \
    vec a = square[i], b = square[i | size];                    \
    square[i] = SHUFFLE(a, b, EACH_LANE(UPPER, size));          \
    square[i | size] = SHUFFLE(a, b, EACH_LANE(LOWER, size));   \
  }

INLINE void transpose(vec square[LANES]) {
  SWAP_QUARTERS(square, 1)
  SWAP_QUARTERS(square, 2)
#if LANES > 4
  SWAP_QUARTERS(square, 4)
#endif
#if LANES > 8
  SWAP_QUARTERS(square, 8)
#endif
}
