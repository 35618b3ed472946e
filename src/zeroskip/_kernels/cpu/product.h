// The inner loop: each kept weight times a few adjacent vectors of the panel, summed in registers.
#pragma once

#include "activation.h"
#include "tile.h"

// How many vectors of each row of a slice fit in the registers, beside the inputs that the rows share.
#define REACH_OF_TWO (REGISTERS == 32 ? 7 : 6)
#define REACH_OF_FOUR (REGISTERS == 32 ? 6 : 3)

// One chunk of rows times one block of channels, for some of a tile's vectors.
typedef struct {
  const Layer* layer;
  const Operands* operands;
  const vec* panel;
  const Run *runs, *runs_end;
  const uint16_t* places;
  const float* values;
  vec* sums;  // [chunk_slices][share][pitch], what the blocks before gave.
  i64 pitch;
  bool is_first;
  bool writes_output;  // In the last block of a whole tile, the sums go from registers to the output.
  const int32_t* output_rows;
  const i64 *y_firsts, *residual_firsts;
} Pass;

INLINE void add_entry(vec* sums, const vec* x, const float* values, const int share, const int vectors) {
  OPAQUE(x);  // Its loads then get a plain address. An indexed one costs Intel's cores a second slot.
  if (share < vectors && share < 4) {
    UNROLL for (int t = 0; t < vectors; t++) {
      UNROLL for (int v = 0; v < share; v++) sums[v * vectors + t] += x[t] * values[v];
    }
  } else {
    UNROLL for (int v = 0; v < share; v++) {
      UNROLL for (int t = 0; t < vectors; t++) sums[v * vectors + t] += x[t] * values[v];
    }
  }
}

// sums[share][vectors] = the products of `count` entries.
INLINE void sum_entries(vec* sums, const vec* panel, const uint16_t* places, const float* values, i64 count,
                        const int share, const int vectors) {
  // A multiply-add takes four cycles and two start in each, so few sums are split into several chains.
  const int size = share * vectors, chains = size <= 2 ? 4 : size <= 4 ? 2 : 1;
  UNROLL for (int c = 0; c < chains * share; c++) {
    UNROLL for (int t = 0; t < vectors; t++) sums[c * vectors + t] = (vec){0};
  }
  // The index rises to zero, which spares the loop a comparison.
  places += count, values += count * share;
  i64 i = -count;
  if (chains > 1) {
    for (; i + chains <= 0; i += chains) {
      UNROLL for (int c = 0; c < chains; c++)
        add_entry(sums + c * size, panel + places[i + c], values + (i + c) * share, share, vectors);
    }
    UNROLL for (int k = size; k < chains * size; k++) sums[k % size] += sums[k];
  }
  UNROLL_TWICE for (; i < 0; i++) add_entry(sums, panel + places[i], values + i * share, share, vectors);
}

#define EACH_SUM UNROLL for (int v = 0; v < share; v++) UNROLL for (int t = 0; t < vectors; t++)
#define MOST_SUMS (4 * REACH_OF_FOUR > MOST_VECTORS ? 4 * REACH_OF_FOUR : MOST_VECTORS)

INLINE void multiply_and_keep(const Pass pass, const int share, const int vectors) {
  const uint16_t* places = pass.places;
  const float* values = pass.values;
  for (const Run* run = pass.runs; run < pass.runs_end; run++) {
    i64 count = run->count;
    if (!count && !pass.is_first) continue;
    vec sums[MOST_SUMS], *kept = pass.sums + run->slice * share * pass.pitch;
    sum_entries(sums, pass.panel, places, values, count, share, vectors);
    places += count, values += count * share;
    if (!pass.is_first) {
      EACH_SUM sums[v * vectors + t] += kept[v * pass.pitch + t];
    }
    EACH_SUM kept[v * pass.pitch + t] = sums[v * vectors + t];
  }
}

INLINE void multiply_and_write(const Pass pass, const int share, const int vectors) {
  const uint16_t* places = pass.places;
  const float* values = pass.values;
  const Operands operands = *pass.operands;
  const i64 y_pitch = pass.layer->y.channel, residual_pitch = pass.layer->residual.channel;
  const bool is_affine = operands.scale || operands.bias, has_relu = pass.layer->activation == RELU;
  for (const Run* run = pass.runs; run < pass.runs_end; run++) {
    i64 count = run->count, slot = run->slice * share;
    const int32_t* rows = pass.output_rows + slot;
    if (rows[0] < 0) continue;
    vec sums[MOST_SUMS];
    sum_entries(sums, pass.panel, places, values, count, share, vectors);
    places += count, values += count * share;
    if (!pass.is_first) {
      EACH_SUM sums[v * vectors + t] += pass.sums[(slot + v) * pass.pitch + t];
    }
    // An unused slot stands in for the slice's first row, which is written last.
    i64 row[4];
    UNROLL for (int v = 0; v < share; v++) row[v] = v && rows[v] < 0 ? rows[0] : rows[v];
    if (is_affine) {
      UNROLL for (int v = 0; v < share; v++) {
        float scale = operands.scale ? operands.scale[row[v]] : 1;
        float bias = operands.bias ? operands.bias[row[v]] : 0;
        UNROLL for (int t = 0; t < vectors; t++) sums[v * vectors + t] = sums[v * vectors + t] * scale + bias;
      }
    }
    if (operands.residual) {
      EACH_SUM sums[v * vectors + t] +=
          load(operands.residual + row[v] * residual_pitch + pass.residual_firsts[t]);
    }
    if (has_relu) {
      EACH_SUM sums[v * vectors + t] = at_least(splat(0), sums[v * vectors + t]);
    }
    UNROLL for (int v = share - 1; v >= 0; v--) {
      float* y = operands.y + row[v] * y_pitch;
      OPAQUE(y);
      UNROLL for (int t = 0; t < vectors; t++) store(y + pass.y_firsts[t], sums[v * vectors + t]);
    }
  }
}

typedef void (*Multiply)(const Pass*);

#define UP_TO_3(f, share) f(share, 1) f(share, 2) f(share, 3)
#define UP_TO_6(f, share) UP_TO_3(f, share) f(share, 4) f(share, 5) f(share, 6)
#define UP_TO_7(f, share) UP_TO_6(f, share) f(share, 7)
#define UP_TO_14(f, share) \
  UP_TO_7(f, share) f(share, 8) f(share, 9) f(share, 10) f(share, 11) f(share, 12) f(share, 13) f(share, 14)
#if REGISTERS == 32
#define EACH_SHAPE(f) UP_TO_14(f, 1) UP_TO_7(f, 2) UP_TO_6(f, 4)
#else
#define EACH_SHAPE(f) UP_TO_14(f, 1) UP_TO_6(f, 2) UP_TO_3(f, 4)
#endif

#define DEFINE(share, vectors)                                 \
  static void multiply_##share##_##vectors(const Pass* pass) { \
    if (pass->writes_output)                                   \
      multiply_and_write(*pass, share, vectors);               \
    else                                                       \
      multiply_and_keep(*pass, share, vectors);                \
  }
EACH_SHAPE(DEFINE)

#define LIST(share, vectors) [share][vectors] = multiply_##share##_##vectors,
static const Multiply MULTIPLY[5][MOST_VECTORS + 1] = {EACH_SHAPE(LIST)};

// Covers a tile's vectors in equal parts that fit in the registers.
static void multiply_tile(Pass pass, i64 vectors) {
  i64 share = pass.layer->share, reach = share == 1 ? MOST_VECTORS : share == 2 ? REACH_OF_TWO : REACH_OF_FOUR;
  for (int parts = (vectors + reach - 1) / reach; parts > 0; parts--) {
    int part = (int)vectors / parts;
    MULTIPLY[share][part](&pass);
    pass.panel += part, pass.sums += part, pass.y_firsts += part, pass.residual_firsts += part;
    vectors -= part;
  }
}
