// The inner loop: each kept weight times a few adjacent vectors of the panel, summed in registers.
// Loads set the pace, not multiplies, so the rows of a slice share the inputs that they have in common.
#pragma once

#include "simd.h"

// A kind of entry says which rows of its slice it serves, one bit for each.
#define SERVES(kind, row) ((kind) >> (row) & 1)
#define EACH_VECTOR UNROLL for (int t = 0; t < vectors; t++)
#define EACH_ROW UNROLL for (int v = 0; v < share; v++)

typedef struct {
  const vec* panel;
  const uint16_t* places;
  const float* values;
} Entries;

INLINE void add_to_one(vec* sums, const vec* x, vec value, const int vectors) {
  OPAQUE(x);  // Its loads then get a plain address. An indexed one costs Intel's cores a second slot.
  EACH_VECTOR sums[t] += x[t] * value;
}

// One load brings the places of four entries, and one their values.
INLINE void add_to_row(vec* sums, Entries* entries, i64 count, const int vectors) {
  // A multiply-add takes four cycles and two start in each, so few sums are split into two chains.
  vec spare[4], *odd = vectors <= 4 ? spare : sums;
  if (vectors <= 4) {
    EACH_VECTOR spare[t] = (vec){0};
  }
  const uint16_t *places = entries->places, *end = places + count;
  const float* values = entries->values;
  for (const uint16_t* fours = places + (count & ~3); places != fours; places += 4, values += 4) {
    i64 place[4];
    read_places(place, places, 4);
    vec four = load_repeating_four(values);
    add_to_one(sums, entries->panel + place[0], SPREAD(four, 0), vectors);
    add_to_one(odd, entries->panel + place[1], SPREAD(four, 1), vectors);
    add_to_one(sums, entries->panel + place[2], SPREAD(four, 2), vectors);
    add_to_one(odd, entries->panel + place[3], SPREAD(four, 3), vectors);
  }
  if (vectors <= 4) {
    EACH_VECTOR sums[t] += spare[t];
  }
  ROLLED while (places != end) add_to_one(sums, entries->panel + *places++, splat(*values++), vectors);
  entries->places = places, entries->values = values;
}

INLINE void add_to_rows(vec* sums, Entries* entries, i64 count, const int kind, const int share,
                        const int vectors) {
  const uint16_t *places = entries->places, *end = places + count;
  const float* values = entries->values;
  ROLLED while (places != end) {
    const vec* x = entries->panel + *places++;
    OPAQUE(x);
    // Whichever are fewer wait in registers, the values or the inputs.
    vec held[4];
    if (vectors < 4 && kind == 15) {
      EACH_VECTOR held[t] = x[t];
      EACH_ROW if (SERVES(kind, v)) {
        vec value = splat(*values++);
        EACH_VECTOR sums[v * vectors + t] += held[t] * value;
      }
    } else {
      EACH_ROW if (SERVES(kind, v)) held[v] = splat(*values++);
      EACH_VECTOR {
        vec input = x[t];
        IN_REGISTER(input);
        EACH_ROW if (SERVES(kind, v)) sums[v * vectors + t] += input * held[v];
      }
    }
  }
  entries->places = places, entries->values = values;
}

// Adds one run to sums[share][vectors]. The kinds are the last `kinds` numbers of `share` bits.
INLINE void add_run(vec* sums, Entries* entries, const uint16_t* counts, const int share, const int kinds,
                    const int vectors) {
  UNROLL for (int i = 0; i < kinds; i++) {
    const int kind = (1 << share) - kinds + i;
    if (kind & (kind - 1))
      add_to_rows(sums, entries, counts[i], kind, share, vectors);
    else
      add_to_row(sums + __builtin_ctz(kind) * vectors, entries, counts[i], vectors);
  }
}
