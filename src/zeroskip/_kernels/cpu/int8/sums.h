// The epilogue alone, for sums that another library made. They are float32, with adjacent channels.
#pragma once

#include "output.h"

// The units of work are LANES positions.
static void write_given_sums(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  const Int8Layer* layer = call->layer;
  i64 y[LANES], residual[LANES];
  float scales[LANES] = {0};
  const Places places = {y, residual, scales};
  for (i64 first = begin * LANES; first < end * LANES; first += LANES) {
    const i64 count = smaller(LANES, positions_of(layer) - first);
    const float* given[LANES];
    Position at = position_at(layer, first);
    for (i64 p = 0; p < count; p++, advance(layer, &at))
      given[p] = (const float*)call->tensors.x + offset_of(layer->x, at.sample, at.row, at.column);
    find_places(call, first, count, places);
    for (i64 filter = 0; filter < layer->filters; filter += LANES) {
      const i64 filters = smaller(LANES, layer->filters - filter);
      vec square[LANES];
      for (i64 p = 0; p < count; p++)
        square[p] = (vec) __builtin_convertvector(load_some(given[p] + filter, filters), ivec);
      if (writes_along_channels(layer)) {
        write_along_channels(call, square, 1, count, filters, filter, &places);
      } else {
        transpose_square(square, 1, square, 1);
        write_along_positions(call, square, 1, count, filters, filter, &places);
      }
    }
  }
}
