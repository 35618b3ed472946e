// The epilogue. Its vectors lie along the channels or along the positions, whichever are adjacent in y.
#pragma once

#include "patches.h"

// Where some positions lie in y and in the residual, and the scales of their samples.
typedef struct {
  i64 *y, *residual;
  float* scales;
} Places;

INLINE size_t places_bytes(i64 count) { return 3 * in_whole_lines((count + LANES) * sizeof(i64)); }

INLINE Places carve_places(char** memory, i64 count) {
  Places places;
  places.y = carve(memory, (count + LANES) * sizeof(i64));
  places.residual = carve(memory, (count + LANES) * sizeof(i64));
  places.scales = carve(memory, (count + LANES) * sizeof(i64));
  return places;
}

INLINE Places places_from(Places places, i64 first) {
  return (Places){places.y + first, places.residual + first, places.scales + first};
}

static void find_places(const Call* call, i64 first, i64 count, Places places) {
  const Int8Layer layer = *call->layer;
  const float* scales = call->tensors.sample_scales;
  Position at = position_at(&layer, first);
  for (i64 p = 0; p < count; p++, advance(&layer, &at)) {
    places.y[p] = offset_of(layer.y, at.sample, at.row, at.column);
    places.residual[p] = offset_of(layer.residual, at.sample, at.row, at.column);
    places.scales[p] = scales ? scales[at.sample * layer.sample_step] : 1;
  }
}

// The first `count` floats, and zeros.
INLINE vec load_some(const float* from, i64 count) {
  if (count >= LANES) return load(from);
  vec some = {0};
  memcpy(&some, from, count * sizeof(float));
  return some;
}

// What the threads share lies behind the calling thread's own part of its scratch.
static bool begin_call(Call* call, const Int8Layer* layer, Tensors tensors, size_t own_bytes, size_t sums_bytes) {
  const size_t terms = in_whole_lines((layer->filters + LANES) * sizeof(float));
  char* memory = scratch(&(Job){0}, own_bytes + 4 * terms + in_whole_lines(sums_bytes) + staged_bytes(layer));
  if (!memory) return false;
  memory += own_bytes;
  *call = (Call){.layer = layer, .tensors = tensors, .own_bytes = own_bytes};
  call->factor = carve(&memory, terms), call->bias = carve(&memory, terms);
  call->residual_factor = carve(&memory, terms), call->output_factor = carve(&memory, terms);
  call->sums = carve(&memory, sums_bytes);
  for (i64 i = 0, left = layer->filters; left > 0; i += LANES, left -= LANES) {
#define TERM(given, absent) (tensors.given ? load_some(tensors.given + i, left) : splat(absent))
    store(call->factor + i, TERM(weight_scales, 1) * TERM(scale, 1));
    store(call->bias + i, TERM(bias, 0));
    store(call->residual_factor + i, TERM(residual_scales, 1));
    if (tensors.output_scales) store(call->output_factor + i, 1 / TERM(output_scales, 1));
  }
  return !find_input(call, (int8_t*)memory);
}

// Where the lanes of a vector lie in a tensor.
typedef struct {
  i64 count;
  const i64* offsets;  // Null where they are evenly spaced.
  i64 first, step;
} Spread;

INLINE i64 lane_offset(Spread spread, i64 lane) {
  return spread.offsets ? spread.offsets[lane] : spread.first + lane * spread.step;
}

INLINE bool is_whole_vector(Spread spread) {
  bool is_whole = spread.count == LANES && (spread.offsets || spread.step == 1);
  for (i64 lane = 1; spread.offsets && is_whole && lane < LANES; lane++)
    is_whole = spread.offsets[lane] == spread.first + lane;
  return is_whole;
}

OUT_OF_LINE vec gather_lanes(const void* from, bool is_rounded, i64 line, const Spread* spread) {
  float lanes[LANES] = {0};
  for (i64 lane = 0; lane < spread->count; lane++) {
    const i64 offset = line + lane_offset(*spread, lane);
    lanes[lane] = is_rounded ? ((const int8_t*)from)[offset] : ((const float*)from)[offset];
  }
  return load(lanes);
}

OUT_OF_LINE void scatter_lanes(void* to, bool is_rounded, i64 line, const Spread* spread, vec value) {
  int8_t rounded[LANES];
  store_rounded(rounded, value);
  for (i64 lane = 0; lane < spread->count; lane++) {
    const i64 offset = line + lane_offset(*spread, lane);
    if (is_rounded)
      ((int8_t*)to)[offset] = rounded[lane];
    else
      ((float*)to)[offset] = value[lane];
  }
}

// Writes `lines` vectors, `pitch` apart. With `along_channels` each is a position and has `lanes` filters from
// `filter` on. Otherwise each is a filter and has `lanes` positions.
INLINE void write_lines(const Call* call, const vec* sums, i64 pitch, i64 lines, i64 lanes, i64 filter,
                        Places places, const bool along_channels, const int at_once) {
  const Call own = *call;
  const i64 y_step = own.layer->y.channel, residual_step = own.layer->residual.channel;
  const i64 activation = own.layer->activation;
  const bool rounds = own.tensors.output_scales, has_rounded_residual = own.tensors.residual_scales;
  const Spread y = along_channels ? (Spread){lanes, NULL, filter * y_step, y_step} : (Spread){lanes, places.y, *places.y};
  const Spread residual = along_channels ? (Spread){lanes, NULL, filter * residual_step, residual_step}
                                         : (Spread){lanes, places.residual, *places.residual};
  const bool y_is_whole = is_whole_vector(y), residual_is_whole = own.tensors.residual && is_whole_vector(residual);
#define OF_FILTER(terms) (along_channels ? load(own.terms + filter) : splat(own.terms[filter + line + k]))
#define LINE_IN(tensor) (along_channels ? places.tensor[line + k] : (filter + line + k) * tensor##_step)
#define EACH_LINE UNROLL for (int k = 0; k < at_once; k++)
  for (i64 line = 0; line < lines; line += at_once) {
    vec v[at_once];
    EACH_LINE v[k] = __builtin_convertvector((ivec)sums[(line + k) * pitch], vec);
    if (own.tensors.sample_scales) {
      EACH_LINE v[k] *= along_channels ? splat(places.scales[line + k]) : load(places.scales);
    }
    EACH_LINE v[k] = v[k] * OF_FILTER(factor) + OF_FILTER(bias);
    if (residual_is_whole && has_rounded_residual) {
      const int8_t* from = (const int8_t*)own.tensors.residual + residual.first;
      EACH_LINE v[k] += load_bytes(from + LINE_IN(residual)) * OF_FILTER(residual_factor);
    } else if (residual_is_whole) {
      EACH_LINE v[k] += load((const float*)own.tensors.residual + residual.first + LINE_IN(residual));
    } else if (own.tensors.residual) {
      const Spread spread = residual;
      EACH_LINE v[k] += gather_lanes(own.tensors.residual, has_rounded_residual, LINE_IN(residual), &spread) *
                        OF_FILTER(residual_factor);
    }
    activate_all(v, at_once, activation);
    if (rounds) {
      EACH_LINE v[k] *= OF_FILTER(output_factor);
    }
    if (y_is_whole && rounds) {
      EACH_LINE store_rounded((int8_t*)own.tensors.y + y.first + LINE_IN(y), v[k]);
    } else if (y_is_whole) {
      EACH_LINE store((float*)own.tensors.y + y.first + LINE_IN(y), v[k]);
    } else {
      const Spread spread = y;
      EACH_LINE scatter_lanes(own.tensors.y, rounds, LINE_IN(y), &spread, v[k]);
    }
  }
}

OUT_OF_LINE void write_along_channels(const Call* call, const vec* sums, i64 pitch, i64 positions, i64 filters,
                                      i64 filter, Places places) {
  const i64 most = positions / 4 * 4;
  if (most) write_lines(call, sums, pitch, most, filters, filter, places, true, 4);
  if (most < positions)
    write_lines(call, sums + most * pitch, pitch, positions - most, filters, filter, places_from(places, most), true, 1);
}

OUT_OF_LINE void write_along_positions(const Call* call, const vec* sums, i64 pitch, i64 positions, i64 filters,
                                       i64 filter, Places places) {
  write_lines(call, sums, pitch, filters, positions, filter, places, false, 1);
}

INLINE bool writes_along_channels(const Int8Layer* layer) {
  return layer->y.channel == 1 || positions_of(layer) < LANES / 2;
}

OUT_OF_LINE void transpose_square(vec* to, i64 to_pitch, const vec* from, i64 from_pitch) {
  vec square[LANES];
  UNROLL for (int i = 0; i < LANES; i++) square[i] = from[i * from_pitch];
  transpose(square);
  UNROLL for (int i = 0; i < LANES; i++) to[i * to_pitch] = square[i];
}

// Fetches what the epilogue will touch at these positions, from `filter` on. Rows of y are too far apart for
// the processor to foresee.
INLINE void fetch_lines(const Call* call, Places places, i64 count, i64 filter, const int filters) {
  const Tensors* tensors = &call->tensors;
  const i64 y_size = tensors->output_scales ? 1 : 4, residual_size = tensors->residual_scales ? 1 : 4;
  for (i64 done = 0; done < filters * y_size; done += CACHE_LINE)
    for (i64 p = 0; p < count; p++) __builtin_prefetch((char*)tensors->y + (places.y[p] + filter) * y_size + done, 1, 2);
  for (i64 done = 0; tensors->residual && done < filters * residual_size; done += CACHE_LINE)
    for (i64 p = 0; p < count; p++)
      __builtin_prefetch((const char*)tensors->residual + (places.residual[p] + filter) * residual_size + done, 0, 2);
}
