// A product with too few tokens to fill the lanes. Each lane takes a row and gathers its own inputs, so
// no sum ever crosses lanes. Rows that share their columns share the loads too.
#pragma once

#include "activation.h"
#include "threads.h"

INLINE vec gather_inputs(const float* x, const uint16_t* columns, const int share) {
  uint16_t own[LANES];
  if (share == 1) {  // Loads are what limits it, so one fetches four columns.
    UNROLL for (int i = 0; i < LANES; i += 4) {
      uint64_t four;
      memcpy(&four, columns + i, sizeof four);
      __asm__("" : "+r"(four));
      UNROLL for (int k = 0; k < 4; k++) own[i + k] = four >> 16 * k;
    }
    columns = own;
  }
#define INPUT(lane, share) x[columns[(lane) / (share)]]
  return (vec){EACH_LANE(INPUT, share)};
}

INLINE vec band_product(const FewTokens* layer, i64 band, const float* x, const int share) {
  enum { CHAINS = 4 };
  const int pitch = LANES / share;
  vec sums[CHAINS] = {{0}};
  i64 step = layer->starts[band], end = layer->starts[band + 1];
  const uint16_t* columns = layer->columns + step * pitch;
  const float* values = layer->values + step * LANES;
  for (; step + CHAINS <= end; step += CHAINS) {
    UNROLL for (int c = 0; c < CHAINS; c++, columns += pitch, values += LANES)
      sums[c] += load(values) * gather_inputs(x, columns, share);
  }
  for (; step < end; step++, columns += pitch, values += LANES)
    sums[0] += load(values) * gather_inputs(x, columns, share);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

static void write_band(const FewTokens* layer, const Operands* operands, i64 band, i64 token, vec sums) {
  const int32_t* rows = layer->output_rows + band * LANES;
#define BY_ROW(lane, from) rows[lane] < 0 ? 0.0f : from[rows[lane] * pitch]
  i64 pitch = 1;
  if (operands->scale) sums *= (vec){EACH_LANE(BY_ROW, operands->scale)};
  if (operands->bias) sums += (vec){EACH_LANE(BY_ROW, operands->bias)};
  if (operands->residual) {
    const float* residual = operands->residual + token * layer->residual.sample;
    pitch = layer->residual.channel;
    sums += (vec){EACH_LANE(BY_ROW, residual)};
  }
  sums = activate(sums, layer->activation);
  float* y = operands->y + token * layer->y.sample;
  UNROLL for (int lane = 0; lane < LANES; lane++)
    if (rows[lane] >= 0) y[rows[lane] * layer->y.channel] = sums[lane];
}

static void run_bands(i64 begin, i64 end, void* context) {
  Job* job = context;
  const FewTokens* layer = job->plan;
  // Each token's features side by side, and then the zero that padding reads.
  i64 pitch = layer->features + 1;
  float* inputs = (float*)scratch(job, layer->tokens * pitch * sizeof(float));
  if (!inputs) return;
  for (i64 token = 0; token < layer->tokens; token++) {
    const float* x = job->operands.x + token * layer->x.sample;
    for (i64 i = 0; i < layer->features; i++) inputs[token * pitch + i] = x[i * layer->x.channel];
    inputs[token * pitch + layer->features] = 0;
  }
  for (i64 band = begin; band < end; band++)
    for (i64 token = 0; token < layer->tokens; token++) {
      const float* x = inputs + token * pitch;
      vec sums = layer->share == 1       ? band_product(layer, band, x, 1)
                 : layer->share == LANES ? band_product(layer, band, x, LANES)
                                         : band_product(layer, band, x, 4);
      write_band(layer, &job->operands, band, token, sums);
    }
}
