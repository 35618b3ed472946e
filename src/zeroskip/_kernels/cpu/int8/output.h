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

#define PLACES_FROM(places, first) \
  (&(Places){(places).y + (first), (places).residual + (first), (places).scales + (first)})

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
  i64 count, first, step;
  const i64* offsets;  // Null where they are `step` apart.
  bool is_whole;       // Whether all lanes are used, and adjacent.
} Spread;

INLINE Spread evenly(i64 count, i64 first, i64 step) {
  return (Spread){count, first, step, NULL, count == LANES && step == 1};
}

INLINE Spread listed(i64 count, const i64* offsets) {
  i64 strays = count != LANES;
  for (i64 lane = 1; lane < count; lane++) strays |= offsets[lane] - offsets[0] - lane;
  return (Spread){count, offsets[0], 0, offsets, !strays};
}

INLINE i64 lane_offset(Spread spread, i64 lane) {
  return spread.offsets ? spread.offsets[lane] : spread.first + lane * spread.step;
}

INLINE vec gather_lanes(const void* from, bool is_rounded, i64 line, Spread spread) {
  const int8_t* rounded = (const int8_t*)from + line;
  const float* floats = (const float*)from + line;
  if (spread.is_whole) return is_rounded ? load_bytes(rounded + spread.first) : load(floats + spread.first);
  float lanes[LANES] = {0};
  for (i64 lane = 0; lane < spread.count; lane++)
    lanes[lane] = is_rounded ? rounded[lane_offset(spread, lane)] : floats[lane_offset(spread, lane)];
  return load(lanes);
}

INLINE void scatter_lanes(void* to, bool is_rounded, i64 line, Spread spread, vec value) {
  if (is_rounded) {
    int8_t lanes[LANES], *rounded = (int8_t*)to + line;
    store_rounded(spread.is_whole ? rounded + spread.first : lanes, value);
    for (i64 lane = 0; !spread.is_whole && lane < spread.count; lane++)
      rounded[lane_offset(spread, lane)] = lanes[lane];
  } else {
    float lanes[LANES], *floats = (float*)to + line;
    store(spread.is_whole ? floats + spread.first : lanes, value);
    for (i64 lane = 0; !spread.is_whole && lane < spread.count; lane++) floats[lane_offset(spread, lane)] = lanes[lane];
  }
}

// Some vectors of sums, `pitch` apart. Along the channels each is a position, and has `lanes` filters from `filter`
// on. Along the positions each is a filter.
typedef struct {
  const vec* sums;
  i64 pitch, filter;
  Places places;
  Spread y, residual;
} Lines;

enum { AT_ONCE = REGISTERS / 4 };

// With `is_whole` it takes AT_ONCE lines at a time, and their lanes are adjacent in y and in the residual.
INLINE void write_some(const Call* call, const Lines lines, i64 begin, i64 end, const bool along_channels,
                       const bool is_whole) {
  const Tensors tensors = call->tensors;
  const i64 y_step = call->layer->y.channel, residual_step = call->layer->residual.channel;
  const i64 activation = call->layer->activation;
  const int count = is_whole ? AT_ONCE : 1;
#define TERM_OF_FILTERS(name)                        \
  const float* name##s = call->name + lines.filter; \
  const vec name = along_channels ? load(name##s) : splat(0);
  TERM_OF_FILTERS(factor) TERM_OF_FILTERS(bias) TERM_OF_FILTERS(residual_factor) TERM_OF_FILTERS(output_factor)
#define OF_FILTER(name) (along_channels ? name : splat(name##s[line + k]))
#define LINE_IN(tensor) (along_channels ? lines.places.tensor[line + k] : (lines.filter + line + k) * tensor##_step)
#define START_IN(type, tensor) ((type*)tensors.tensor + lines.tensor.first + LINE_IN(tensor))
#define EACH_LINE UNROLL for (int k = 0; k < count; k++)
  for (i64 line = begin; line < end; line += count) {
    vec v[AT_ONCE];
    EACH_LINE v[k] = __builtin_convertvector((ivec)lines.sums[(line + k) * lines.pitch], vec);
    if (tensors.sample_scales) {
      EACH_LINE v[k] *= along_channels ? splat(lines.places.scales[line + k]) : load(lines.places.scales);
    }
    EACH_LINE v[k] = v[k] * OF_FILTER(factor) + OF_FILTER(bias);
    if (tensors.residual && !is_whole) {
      EACH_LINE v[k] += gather_lanes(tensors.residual, tensors.residual_scales, LINE_IN(residual), lines.residual) *
                        OF_FILTER(residual_factor);
    } else if (tensors.residual_scales) {
      EACH_LINE v[k] += load_bytes(START_IN(const int8_t, residual)) * OF_FILTER(residual_factor);
    } else if (tensors.residual) {
      EACH_LINE v[k] += load(START_IN(const float, residual));
    }
    activate_all(v, count, activation);
    if (tensors.output_scales) {
      EACH_LINE v[k] *= OF_FILTER(output_factor);
    }
    if (!is_whole) {
      EACH_LINE scatter_lanes(tensors.y, tensors.output_scales, LINE_IN(y), lines.y, v[k]);
    } else if (tensors.output_scales) {
      EACH_LINE store_rounded(START_IN(int8_t, y), v[k]);
    } else {
      EACH_LINE store(START_IN(float, y), v[k]);
    }
  }
}

INLINE void write_lines(const Call* call, const Lines lines, i64 count, const bool along_channels) {
  const bool is_whole = lines.y.is_whole && (lines.residual.is_whole || !call->tensors.residual);
  const i64 most = is_whole ? count / AT_ONCE * AT_ONCE : 0;
  write_some(call, lines, 0, most, along_channels, true);
  if (most < count) write_some(call, lines, most, count, along_channels, false);
}

OUT_OF_LINE void write_along_channels(const Call* call, const vec* sums, i64 pitch, i64 positions, i64 filters,
                                      i64 filter, const Places* places) {
  const i64 y = call->layer->y.channel, residual = call->layer->residual.channel;
  const Lines lines = {
      sums, pitch, filter, *places, evenly(filters, filter * y, y), evenly(filters, filter * residual, residual)};
  write_lines(call, lines, positions, true);
}

OUT_OF_LINE void write_along_positions(const Call* call, const vec* sums, i64 pitch, i64 positions, i64 filters,
                                       i64 filter, const Places* places) {
  const Lines lines = {sums, pitch, filter, *places, listed(positions, places->y), listed(positions, places->residual)};
  write_lines(call, lines, filters, false);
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
INLINE void fetch_lines(const Call* call, const Places* places, i64 count, i64 filter, const int filters) {
  const Tensors* tensors = &call->tensors;
  const i64 y_size = tensors->output_scales ? 1 : 4, residual_size = tensors->residual_scales ? 1 : 4;
  for (i64 done = 0; done < filters * y_size; done += CACHE_LINE)
    for (i64 p = 0; p < count; p++)
      __builtin_prefetch((char*)tensors->y + (places->y[p] + filter) * y_size + done, 1, 2);
  for (i64 done = 0; tensors->residual && done < filters * residual_size; done += CACHE_LINE)
    for (i64 p = 0; p < count; p++)
      __builtin_prefetch((const char*)tensors->residual + (places->residual[p] + filter) * residual_size + done, 0, 2);
}
