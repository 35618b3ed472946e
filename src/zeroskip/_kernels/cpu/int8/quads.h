// A 2:4 weight of rows.h in ten bits for each kept weight. A step takes 16 columns, in two halves of two quads.
//
// Its values are four vectors, [half][vector of the team], and a fifth holds two bits for each of their bytes: its
// place in its quad. Each of the five lies in a plane of its own, so that a team is read in several streams.
//
// Without VNNI the multiply of bytes takes one unsigned operand, and saturates unless that is below 128. So it gets
// the weight's magnitude, and a negative weight picks the complement of its input. As |w| * ~x = w * x - |w|, each
// sum starts at the magnitudes of its negative weights.
#pragma once

#include "integers.h"

enum { QUAD_COLUMNS = 16 };

typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));

// Each eight inputs of 16 bits become their eight bytes, and then the complements of those.
static void append_complements(Input* patches, i64 count, i64 pitch, i64 columns) {
#define LOW_BYTES(lane, _) (lane % 2 ? 0x0e0c0a08 : 0x06040200)
#define FLIPS(lane, _) (lane % 4 < 2 ? 0 : -1)
  const ivec low_bytes = {EACH_LANE(LOW_BYTES, )}, flips = {EACH_LANE(FLIPS, )};
  for (Input* patch = patches; patch < patches + count * pitch; patch += pitch)
    for (i64 i = 0; i < columns; i += INPUTS)
      store_integers(patch + i, pick(load_integers(patch + i), low_bytes) ^ flips);
}

typedef struct {
  ivec weights, picks;
} Quads;

INLINE Quads load_quads(const int8_t* values, i64 plane_bytes, const int half, const int vector) {
  const int plane = 2 * half + vector;
  const ivec places = (ivec)((uvec)load_integers(values + 4 * plane_bytes) >> 2 * plane) & 0x03030303;
  ivec weights = load_integers(values + plane * plane_bytes);
  IN_REGISTER(weights);
  if (DEPTH == 4) return (Quads){weights, places | (half ? 0x0c0c0808 : 0x04040000)};
#if defined(HAS_AVX) && LANES == 8
  ivec quads;
  __asm__("vpblendvb %1, %3, %2, %0\n\tvpabsb %1, %1"
          : "=x"(quads), "+x"(weights)
          : "x"(splat_integer(0x04040000)), "xm"(splat_integer(0x0c0c0808)));
  return (Quads){weights, places | quads};
#else
  const bytes negative = (bytes)weights < 0;
  return (Quads){(ivec)(((bytes)weights ^ negative) - negative), places | 0x04040000 | ((ivec)negative & 0x08080808)};
#endif
}

INLINE ivec add_quads(ivec sums, ivec window, Quads quads) {
  ivec x = pick(window, quads.picks);
#if DEPTH == 4
  return add_products(sums, x, quads.weights);
#elif defined(HAS_AVX)
  __asm__("vpmaddubsw %0, %1, %0" : "+v"(x) : "v"(quads.weights));
  return add_products(sums, x, splat_integer(0x00010001));
#else
  const shorts even = (shorts)((unsigned_shorts)x << 8) >> 8, odd = (shorts)x >> 8, weights = (shorts)quads.weights;
  const ivec pairs = (ivec)(even * (weights & 0xff) + odd * (weights >> 8));
  return (ivec)((uvec)sums + (uvec)(((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16)));
#endif
}
