// Passes a chunk of rows over the panel. Their sums wait for the next block, or go to the output.
#pragma once

#include "activation.h"
#include "sums.h"
#include "tile.h"

// One chunk of rows times one block of channels, for some of a tile's vectors.
typedef struct {
  const Layer* layer;
  const Operands* operands;
  Entries entries;
  const uint16_t *runs, *runs_end;
  vec* sums;  // [chunk_slices][share][pitch], what the blocks before gave.
  i64 pitch;
  bool is_first;
  bool writes_output;  // In the last block the sums may go from registers to the output.
  const int32_t* output_rows;
  uint16_t mask;
  const i64 *y_firsts, *residual_firsts;
} Pass;

enum { MOST_SUMS = 24, ROWS_AHEAD = 4 };

#define EACH_SUM EACH_ROW EACH_VECTOR
#define SUM sums[v * vectors + t]

// Stores that miss the cache would hold up the rows that follow. Fetching the inputs early gains nothing.
INLINE void fetch_output(const Pass* pass, const int32_t* rows, const int share, const int vectors) {
  ROLLED for (int v = 0; v < share; v++) {
    const float* y = pass->operands->y + larger(rows[v], 0) * pass->layer->y.channel;
    EACH_VECTOR __builtin_prefetch(y + pass->y_firsts[t], 0, 2);
  }
}

INLINE void write_row(const Pass* pass, vec* sums, i64 row, const int vectors) {
  const Operands* operands = pass->operands;
  const uint16_t mask = pass->mask;
  if (row < 0) return;
  if (operands->scale || operands->bias) {
    float scale = operands->scale ? operands->scale[row] : 1;
    float bias = operands->bias ? operands->bias[row] : 0;
    EACH_VECTOR sums[t] = sums[t] * scale + bias;
  }
  if (operands->residual) {
    const float* residual = operands->residual + row * pass->layer->residual.channel;
    OPAQUE(residual);
    EACH_VECTOR sums[t] += load_masked(residual + pass->residual_firsts[t], mask);
  }
  if (pass->layer->activation != NO_ACTIVATION) {
    const vec ceiling = splat(pass->layer->activation == RELU6 ? 6 : __builtin_inff());
    EACH_VECTOR sums[t] = at_most(ceiling, at_least(splat(0), sums[t]));
  }
  float* y = operands->y + row * pass->layer->y.channel;
  OPAQUE(y);
  EACH_VECTOR store_masked(y + pass->y_firsts[t], sums[t], mask);
}

INLINE void multiply(const Pass* restrict pass, const int share, const int kinds, const int vectors) {
  Entries entries = pass->entries;
  for (const uint16_t* run = pass->runs; run < pass->runs_end; run += 1 + kinds) {
    i64 slot = run[0] * share;
    const int32_t* rows = pass->output_rows + slot;
    if (rows[0] < 0) continue;
    const uint16_t* later = run + ROWS_AHEAD / share * (1 + kinds);
    if (pass->writes_output && later < pass->runs_end)
      fetch_output(pass, pass->output_rows + later[0] * share, share, vectors);
    vec sums[MOST_SUMS], *kept = pass->sums + slot * pass->pitch;
    if (pass->is_first) {
      EACH_SUM SUM = (vec){0};
    } else {
      EACH_SUM SUM = kept[v * pass->pitch + t];
    }
    add_run(sums, &entries, run + 1, share, kinds, vectors);
    if (pass->writes_output) {
      // Clang would leave a loop here rolled, and then keep every sum in memory.
      write_row(pass, sums, rows[0], vectors);
      if (share > 1) write_row(pass, sums + vectors, rows[1], vectors);
      if (share > 2) write_row(pass, sums + 2 * vectors, rows[2], vectors);
      if (share > 3) write_row(pass, sums + 3 * vectors, rows[3], vectors);
    } else {
      EACH_SUM kept[v * pass->pitch + t] = SUM;
    }
  }
}

// The slicings of slices.py, each with as many vectors as fit in the registers.
#define UP_TO_3(f, s, k) f(s, k, 1) f(s, k, 2) f(s, k, 3)
#define UP_TO_6(f, s, k) UP_TO_3(f, s, k) f(s, k, 4) f(s, k, 5) f(s, k, 6)
#define UP_TO_10(f, s, k) UP_TO_6(f, s, k) f(s, k, 7) f(s, k, 8) f(s, k, 9) f(s, k, 10)
#define UP_TO_14(f, s, k) UP_TO_10(f, s, k) f(s, k, 11) f(s, k, 12) f(s, k, 13) f(s, k, 14)
#if REGISTERS == 32
#define EACH_SHAPE(f) UP_TO_14(f, 1, 1) UP_TO_6(f, 4, 15) UP_TO_6(f, 4, 1)
#else
#define EACH_SHAPE(f) UP_TO_14(f, 1, 1) UP_TO_6(f, 2, 3) UP_TO_3(f, 4, 1)
#endif

// In two steps, since Clang unrolls the loops in the first and only then finds registers for the sums.
#define DEFINE(share, kinds, vectors)                                    \
  INLINE void unrolled_##share##_##kinds##_##vectors(const Pass* pass) { \
    multiply(pass, share, kinds, vectors);                               \
  }                                                                      \
  static void multiply_##share##_##kinds##_##vectors(const Pass* pass) { \
    unrolled_##share##_##kinds##_##vectors(pass);                        \
  }
EACH_SHAPE(DEFINE)

#define LIST(share, kinds, vectors) [share][kinds > 1][vectors] = multiply_##share##_##kinds##_##vectors,
static void (*const MULTIPLY[5][2][MOST_VECTORS + 1])(const Pass*) = {EACH_SHAPE(LIST)};

// Covers a tile's vectors in equal parts that fit in the registers.
static void multiply_tile(Pass pass, int vectors) {
  const Layer* layer = pass.layer;
  for (int parts = (vectors + (int)layer->reach - 1) / (int)layer->reach; parts > 0; parts--) {
    int part = vectors / parts;
    MULTIPLY[layer->share][layer->kinds > 1][part](&pass);
    pass.entries.panel += part, pass.sums += part, pass.y_firsts += part, pass.residual_firsts += part;
    vectors -= part;
  }
}
