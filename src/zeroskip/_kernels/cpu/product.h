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
  const Run* runs;
  const uint16_t* places;
  const float* values;
  vec* sums;  // [chunk_slices][share][pitch], what the blocks before gave.
  i64 pitch;
  bool is_first;
  bool writes_output;  // In the last block of a whole tile, the sums go from registers to the output.
  const int32_t* output_rows;
  const i64 *y_firsts, *residual_firsts;
} Pass;

INLINE void write_row(const Pass* pass, i64 row, vec* sums, const int vectors) {
  const Layer* layer = pass->layer;
  const Operands* operands = pass->operands;
  float scale = operands->scale ? operands->scale[row] : 1, bias = operands->bias ? operands->bias[row] : 0;
  UNROLL for (int t = 0; t < vectors; t++) sums[t] = sums[t] * scale + bias;
  if (operands->residual) {
    const float* residual = operands->residual + row * layer->residual.channel;
    UNROLL for (int t = 0; t < vectors; t++) sums[t] += load(residual + pass->residual_firsts[t]);
  }
  if (layer->activation == RELU) {
    UNROLL for (int t = 0; t < vectors; t++) sums[t] = relu(sums[t]);
  }
  float* y = operands->y + row * layer->y.channel;
  UNROLL for (int t = 0; t < vectors; t++) store(y + pass->y_firsts[t], sums[t]);
}

INLINE void add_entry(vec* sums, const vec* x, const float* values, const int share, const int vectors) {
  // Hides where x came from, so that its loads get a plain address: an indexed one costs Intel a slot.
  __asm__("" : "+r"(x));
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

INLINE void multiply(const Pass* pass, const int share, const int vectors) {
  // A multiply-add takes four cycles and two start in each, so few sums are split into several chains.
  const int size = share * vectors, chains = size <= 2 ? 4 : size <= 4 ? 2 : 1;
  const vec* panel = pass->panel;
  const uint16_t* place = pass->places;
  const float* values = pass->values;
  const i64 pitch = pass->pitch;
  const bool is_first = pass->is_first, writes_output = pass->writes_output;
  for (const Run *run = pass->runs, *last = run + pass->layer->chunk_slices; run < last; run++) {
    if (!run->count && !is_first && !writes_output) continue;
    vec sums[4 * REACH_OF_FOUR > MOST_VECTORS ? 4 * REACH_OF_FOUR : MOST_VECTORS];
    UNROLL for (int c = 0; c < chains * share; c++) {
      UNROLL for (int t = 0; t < vectors; t++) sums[c * vectors + t] = (vec){0};
    }
    const uint16_t* end = place + run->count;
    if (chains > 1) {
      for (; end - place >= chains; place += chains, values += chains * share) {
        UNROLL for (int c = 0; c < chains; c++)
          add_entry(sums + c * size, panel + place[c], values + c * share, share, vectors);
      }
      UNROLL for (int i = size; i < chains * size; i++) sums[i % size] += sums[i];
    }
    for (; place < end; place++, values += share) add_entry(sums, panel + *place, values, share, vectors);

    i64 slot = run->slice * share;
    UNROLL for (int v = 0; v < share; v++) {
      vec *kept = pass->sums + (slot + v) * pitch, *own = sums + v * vectors;
      if (!is_first) {
        UNROLL for (int t = 0; t < vectors; t++) own[t] += kept[t];
      }
      if (!writes_output) {
        UNROLL for (int t = 0; t < vectors; t++) kept[t] = own[t];
      } else if (pass->output_rows[slot + v] >= 0) {
        write_row(pass, pass->output_rows[slot + v], own, vectors);
      }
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

#define DEFINE(share, vectors) \
  static void multiply_##share##_##vectors(const Pass* pass) { multiply(pass, share, vectors); }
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
