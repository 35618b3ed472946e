// A dense or 2:4 matrix times a few tokens in float32. Memory sets the pace, so the weight stays in its own type
// until it is in a register, and is read in several streams.
//
// A dense weight is read as it is stored, from rows that lie far apart. A 2:4 weight has a band of rows in the lanes,
// and each lane picks its inputs out of a quad. A step takes eight quads: two from each plane of values, and one
// vector of codes, with two bits for each value.
#pragma once

#include "activation.h"
#include "threads.h"

// few_tokens.py lists them in this order.
enum { FLOAT32, BFLOAT16, INT8 };
enum { STEP_COLUMNS = 8 * STREAMS, TILE_TOKENS = REGISTERS == 32 ? 4 : 3 };
// A Xeon gains a tenth or more by it, and an EPYC with AVX2 loses as much.
enum { FETCHES = LANES == 16 };

typedef struct {
  const FewTokens* layer;
  const char* values;  // The layer's planes, or a dense [rows][features].
  const float* row_scales;
} FewTokensCall;

INLINE i64 bytes_of(const int type) { return type == FLOAT32 ? 4 : type == BFLOAT16 ? 2 : 1; }

INLINE vec load_weights(const char* from, const int type) {
  if (type == INT8) return load_bytes((const int8_t*)from);
  return type == BFLOAT16 ? load_bfloat16(from) : load((const float*)from);
}

// Some tokens, with zeros up to a whole step, and where their sums go.
typedef struct {
  const float* x;
  float* sums;
  i64 x_pitch, sums_pitch;
} Tokens;

INLINE void multiply_rows(const FewTokensCall* call, i64 first, const i64 rows[STREAMS], Tokens tokens, const int count,
                          const int type) {
  const i64 features = call->layer->features, size = bytes_of(type);
  const int chains = count == 1 ? 2 : 1;  // Or each sum would wait for its last product.
  const char* values[STREAMS];
  vec sums[STREAMS][TILE_TOKENS] = {{{0}}};
#define EACH_STREAM UNROLL for (int s = 0; s < STREAMS; s++)
#define EACH_TOKEN UNROLL for (int t = 0; t < count; t++)
  EACH_STREAM values[s] = call->values + (first + rows[s]) * features * size;
  i64 i = 0;
  for (; i + chains * LANES <= features; i += chains * LANES) {
    UNROLL for (int c = 0; c < chains; c++) EACH_STREAM {
      if (FETCHES && c * LANES * size % CACHE_LINE == 0) fetch_ahead(values[s] + (i + c * LANES) * size);
      const vec weights = load_weights(values[s] + (i + c * LANES) * size, type);
      EACH_TOKEN sums[s][t + c] += weights * load(tokens.x + t * tokens.x_pitch + i + c * LANES);
    }
  }
  for (; i < features; i += LANES) {
    EACH_STREAM {
      char rest[sizeof(vec)] = {0};
      memcpy(rest, values[s] + i * size, smaller(LANES, features - i) * size);
      EACH_TOKEN sums[s][t] += load_weights(rest, type) * load(tokens.x + t * tokens.x_pitch + i);
    }
  }
  EACH_TOKEN EACH_STREAM {
    tokens.sums[t * tokens.sums_pitch + rows[s]] = sum_of_lanes(chains == 2 ? sums[s][0] + sums[s][1] : sums[s][t]);
  }
}

INLINE void multiply_band(const FewTokensCall* call, i64 band, Tokens tokens, const int count, const int type) {
  const FewTokens* layer = call->layer;
  const i64 steps = tokens.x_pitch / STEP_COLUMNS, vector_bytes = LANES * bytes_of(type), plane = layer->plane_bytes;
  const int chains = count == 1 ? 4 : 2;
  const char* values = call->values + band * steps * 4 * vector_bytes;
  vec sums[TILE_TOKENS][4] = {{{0}}};
  for (i64 step = 0; step < steps; step++, values += 4 * vector_bytes) {
    uvec codes;
    memcpy(&codes, layer->codes + (band * steps + step) * LANES, sizeof codes);
    const float* x = tokens.x + step * STEP_COLUMNS;
    ROLLED for (int s = 0; s < STREAMS; s++, codes >>= 8, x += 8) {
      UNROLL for (int i = 0; i < 4; i++) {
        if (FETCHES && i * vector_bytes % CACHE_LINE == 0) fetch_ahead(values + s * plane + i * vector_bytes);
        const vec weights = load_weights(values + s * plane + i * vector_bytes, type);
        EACH_TOKEN {
          const vec quad = load_repeating_four(x + t * tokens.x_pitch + i / 2 * 4);
          sums[t][i % chains] += weights * permute_wrapping(quad, (ivec)(codes >> 2 * i));
        }
      }
    }
  }
  EACH_TOKEN store(tokens.sums + t * tokens.sums_pitch, (sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]));
}

// Of the bands from `begin` to `end`, whose sums start at `tokens.sums`.
INLINE void multiply_bands(const FewTokensCall* call, i64 begin, i64 end, Tokens tokens, const int type) {
  const FewTokens* layer = call->layer;
  const i64 height = smaller(layer->rows, end * LANES) - begin * LANES;
  const i64 turns = layer->codes ? end - begin : (height + STREAMS - 1) / STREAMS;
  for (i64 turn = 0; turn < turns; turn++) {
    i64 rows[STREAMS];
    EACH_STREAM rows[s] = smaller(turn + s * turns, height - 1);
    for (i64 t = 0, taken; t < layer->tokens; t += taken) {
      Tokens own = tokens;
      own.x += t * own.x_pitch, own.sums += t * own.sums_pitch + (layer->codes ? turn * LANES : 0);
      taken = layer->tokens - t >= TILE_TOKENS ? TILE_TOKENS : smaller(2, layer->tokens - t);
#define IF_TAKEN(count)                                                \
  if (taken == count)                                                  \
    layer->codes ? multiply_band(call, begin + turn, own, count, type) \
                 : multiply_rows(call, begin * LANES, rows, own, count, type);
      IF_TAKEN(1) IF_TAKEN(2) IF_TAKEN(TILE_TOKENS)
    }
  }
}

// The first `count` lanes, which lie `step` apart.
INLINE vec load_lanes(const float* from, i64 step, i64 count) {
  if (step == 1 && count == LANES) return load(from);
  float lanes[LANES] = {0};
  for (i64 lane = 0; lane < count; lane++) lanes[lane] = from[lane * step];
  return load(lanes);
}

static void write_token(const Job* job, i64 token, i64 row, i64 end, const float* sums) {
  const FewTokensCall* call = job->plan;
  const Operands operands = job->operands;
  const Strides y = call->layer->y, residual = call->layer->residual;
  for (; row < end; row += LANES, sums += LANES) {
    const i64 count = smaller(LANES, end - row);
    vec value = load_lanes(sums, 1, count);
    if (call->row_scales) value *= load_lanes(call->row_scales + row, 1, count);
    if (operands.scale) value *= load_lanes(operands.scale + row, 1, count);
    if (operands.bias) value += load_lanes(operands.bias + row, 1, count);
    const i64 added = token * residual.sample + row * residual.channel;
    if (operands.residual) value += load_lanes(operands.residual + added, residual.channel, count);
    value = activate(value, call->layer->activation);
    float* to = operands.y + token * y.sample + row * y.channel;
    if (y.channel == 1 && count == LANES)
      store(to, value);
    else
      for (i64 lane = 0; lane < count; lane++) to[lane * y.channel] = value[lane];
  }
}

// The units of work are bands of LANES rows.
static void run_few_tokens_bands(i64 begin, i64 end, void* context) {
  Job* job = context;
  const FewTokensCall* call = job->plan;
  const FewTokens* layer = call->layer;
  const i64 x_pitch = (layer->features + STEP_COLUMNS - 1) / STEP_COLUMNS * STEP_COLUMNS, pitch = (end - begin) * LANES;
  float* x = (float*)scratch(job, layer->tokens * (x_pitch + pitch) * sizeof(float));
  if (!x) return;
  for (i64 t = 0; t < layer->tokens; t++) {
    for (i64 i = 0, step = layer->x.channel; i < x_pitch; i += LANES)
      store(x + t * x_pitch + i,
            load_lanes(job->operands.x + t * layer->x.sample + i * step, step, smaller(LANES, layer->features - i)));
  }
  const Tokens tokens = {x, x + layer->tokens * x_pitch, x_pitch, pitch};
  if (layer->type == FLOAT32) multiply_bands(call, begin, end, tokens, FLOAT32);
  if (layer->type == BFLOAT16) multiply_bands(call, begin, end, tokens, BFLOAT16);
  if (layer->type == INT8) multiply_bands(call, begin, end, tokens, INT8);
  for (i64 t = 0; t < layer->tokens; t++)
    write_token(job, t, begin * LANES, smaller(layer->rows, end * LANES), tokens.sums + t * pitch);
}
