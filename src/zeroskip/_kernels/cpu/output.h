// The epilogue for sums that cannot go straight from registers to the output.
#pragma once

#include "activation.h"
#include "panel.h"

// The sums of some rows, [count][pitch].
typedef struct {
  const Layer* layer;
  const Operands* operands;
  const Tile* tile;
  const vec* sums;
  i64 pitch;
  const int32_t* output_rows;
} Summed;

INLINE vec scaled(const Operands* operands, i64 row, vec sum) {
  return sum * (operands->scale ? operands->scale[row] : 1) + (operands->bias ? operands->bias[row] : 0);
}

INLINE void scatter(float* to, const Lanes* lanes, int adjacent, vec value) {
  const int half = LANES / 2;
  float parts[LANES];
  if (adjacent == LANES) {
    store(to + lanes->offsets[0], value);
    return;
  }
  store(parts, value);
  if (adjacent >= half) {  // Two halves that overlap.
    memcpy(to + lanes->offsets[0], parts, half * sizeof(float));
    memcpy(to + lanes->offsets[0] + adjacent - half, parts + adjacent - half, half * sizeof(float));
  } else {
    for (int lane = 0; lane < LANES && lanes->offsets[lane] >= 0; lane++)
      to[lanes->offsets[lane]] = parts[lane];
  }
}

static void write_by_position(const Summed* done, i64 first, i64 end) {
  const Layer* layer = done->layer;
  const Operands* operands = done->operands;
  const Tile* tile = done->tile;
  int adjacent[MOST_VECTORS];
  for (i64 vector = 0; vector < tile->vectors; vector++) adjacent[vector] = adjacent_lanes(&tile->y[vector]);
  for (i64 slot = first; slot < end; slot++) {
    i64 row = done->output_rows[slot];
    if (row < 0) continue;
    for (i64 i = 0, vector = 0; i < tile->rows * tile->vectors; i++) {
      vec value = scaled(operands, row, done->sums[slot * done->pitch + i]);
      if (operands->residual) {
        const float* residual = operands->residual + row * layer->residual.channel + tile->residual_rows[i];
        value += gather(residual, &tile->residual[vector]);
      }
      float* y = operands->y + row * layer->y.channel + tile->y_rows[i];
      scatter(y, &tile->y[vector], adjacent[vector], activate(value, layer->activation));
      if (++vector == tile->vectors) vector = 0;
    }
  }
}

// Writes vector i of the first `count` rows, which are consecutive, to an output whose channels are adjacent.
INLINE void write_transposed(const Summed* done, i64 count, i64 i, i64 vector) {
  const Operands operands = *done->operands;
  const Tile* tile = done->tile;
  const i64 first_row = done->output_rows[0], activation = done->layer->activation, pitch = done->pitch;
  const vec* sums = done->sums + i;
  // A lane past the end of the line stands in for the first lane, which is written last.
  i64 y[LANES], residual[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    int used = lane_offset(&tile->y[vector], lane) < 0 ? 0 : lane;
    y[lane] = tile->y_rows[i] + lane_offset(&tile->y[vector], used);
    residual[lane] =
        operands.residual ? tile->residual_rows[i] + lane_offset(&tile->residual[vector], used) : 0;
  }
  for (i64 row = first_row; row < first_row + count; row += LANES, sums += LANES * pitch) {
    vec square[LANES];
    UNROLL for (int k = 0; k < LANES; k++) square[k] = sums[k * pitch];
    transpose(square);
    vec scale = operands.scale ? load(operands.scale + row) : splat(1);
    vec bias = operands.bias ? load(operands.bias + row) : splat(0);
    UNROLL for (int k = 0; k < LANES; k++) square[k] = square[k] * scale + bias;
    if (operands.residual) {
      UNROLL for (int k = 0; k < LANES; k++) square[k] += load(operands.residual + residual[k] + row);
    }
    activate_all(square, LANES, activation);
    UNROLL for (int k = LANES - 1; k >= 0; k--) store(operands.y + y[k] + row, square[k]);
  }
}

OUT_OF_LINE void write_output(const Summed* done, i64 count) {
  const Layer* layer = done->layer;
  const int32_t* rows = done->output_rows;
  i64 squared = 0;
  if (layer->y.channel == 1 && (!done->operands->residual || layer->residual.channel == 1)) {
    while (squared < count && rows[squared] >= 0 && rows[squared] == rows[0] + squared) squared++;
    squared -= squared % LANES;
  }
  for (i64 row = 0, i = 0; squared && row < done->tile->rows; row++)
    for (i64 vector = 0; vector < done->tile->vectors; vector++) write_transposed(done, squared, i++, vector);
  if (squared < count) write_by_position(done, squared, count);
}
