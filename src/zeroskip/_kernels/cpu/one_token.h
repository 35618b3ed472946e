// A matrix times one vector. Each lane takes a row and gathers its own inputs, so the loads set the pace,
// and there are two ways to save some: rows that keep the same columns share a load, and a load of 64 bits
// brings two inputs of one row. For the latter the input is laid out in several orders; see one_token.py.
#pragma once

#include "activation.h"
#include "threads.h"

typedef double pair_vec __attribute__((vector_size(4 * LANES)));
typedef double unaligned_pair __attribute__((aligned(4), may_alias));

INLINE vec gather_shared(const float* table, const uint16_t* from, const int share) {
  i64 places[LANES];
  read_places(places, from, LANES / share);
#define SHARED(lane, share) table[places[(lane) / (share)]]
  return (vec){EACH_LANE(SHARED, share)};
}

INLINE vec gather_pairs(const float* table, const uint16_t* from) {
  i64 places[LANES / 2];
  read_places(places, from, LANES / 2);
#define PAIR(i, table) *(const unaligned_pair*)(table + places[i])
  return (vec)(pair_vec){EACH_PAIR(PAIR, table)};
}

INLINE vec sum_shared(const float* table, const uint16_t* places, const float* values, i64 steps,
                      const int share) {
  enum { CHAINS = 4 };
  vec sums[CHAINS] = {{0}};
  for (; steps >= CHAINS; steps -= CHAINS) {
    UNROLL for (int c = 0; c < CHAINS; c++, places += LANES / share, values += LANES)
      sums[c] += load(values) * gather_shared(table, places, share);
  }
  for (; steps > 0; steps--, places += LANES / share, values += LANES)
    sums[0] += load(values) * gather_shared(table, places, share);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINE vec sum_pairs(const float* table, const uint16_t* places, const float* values, i64 steps) {
  vec first = {0}, second = {0};
  UNROLL_TWICE for (; steps > 0; steps--, places += LANES, values += 2 * LANES) {
    first += load(values) * gather_pairs(table, places);
    second += load(values + LANES) * gather_pairs(table, places + LANES / 2);
  }
  return EVERY_OTHER(first, second, 0) + EVERY_OTHER(first, second, 1);
}

INLINE void write_band(const OneToken* layer, const Operands* operands, const int32_t* rows, vec sums) {
#define BY_ROW(lane, from) from[rows[lane]]
#define RESIDUAL(lane, pitch) operands->residual[rows[lane] * pitch]
  if (operands->scale) sums *= (vec){EACH_LANE(BY_ROW, operands->scale)};
  if (operands->bias) sums += (vec){EACH_LANE(BY_ROW, operands->bias)};
  if (operands->residual) sums += (vec){EACH_LANE(RESIDUAL, layer->residual.channel)};
  sums = activate(sums, layer->activation);
  UNROLL for (int lane = 0; lane < LANES; lane++) operands->y[rows[lane] * layer->y.channel] = sums[lane];
}

// The table starts with the input and two zeros, which padding reads. The other orders are made from those.
static void fill_table(const OneToken* layer, const float* x, float* table) {
  i64 features = layer->features, pitch = layer->x.channel;
  if (pitch == 1)
    memcpy(table, x, features * sizeof(float));
  else
    for (i64 i = 0; i < features; i++) table[i] = x[i * pitch];
  table[features] = table[features + 1] = 0;
  for (i64 i = 0; i < layer->reordered; i += LANES)
    store(table + features + 2 + i, gather_shared(table, layer->orders + i, 1));
}

static void run_bands(i64 begin, i64 end, void* context) {
  Job* job = context;
  const OneToken* layer = job->plan;
  float* table = (float*)scratch(job, (layer->features + 2 + layer->reordered) * sizeof(float));
  if (!table) return;
  fill_table(layer, job->operands.x, table);
  i64 places_in_step = LANES / layer->share, values_in_step = LANES * (layer->paired ? 2 : 1);
  for (i64 band = begin; band < end; band++) {
    i64 start = layer->starts[band], steps = layer->starts[band + 1] - start;
    const uint16_t* places = layer->places + start * places_in_step;
    const float* values = layer->values + start * values_in_step;
    vec sums = layer->paired           ? sum_pairs(table, places, values, steps)
               : layer->share == 1     ? sum_shared(table, places, values, steps, 1)
               : layer->share == LANES ? sum_shared(table, places, values, steps, LANES)
                                       : sum_shared(table, places, values, steps, 4);
    write_band(layer, &job->operands, layer->output_rows + band * LANES, sums);
  }
}
