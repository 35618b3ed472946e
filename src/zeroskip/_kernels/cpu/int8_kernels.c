// The entries of the library for eight bits. Each returns zero on success.
// Beside LANES and REGISTERS the compiler is given DEPTH, which integers.h explains.
#include "int8/columns.h"
#include "int8/panels.h"
#include "int8/pool.h"
#include "int8/rounding.h"
#include "int8/sums.h"

#define TENSORS                                                                                             \
  const void *x, const float *scale, const float *bias, const void *residual, const float *weight_scales, \
      const float *sample_scales, const float *residual_scales, const float *output_scales, void *y
#define GIVEN \
  ((Tensors){x, scale, bias, residual, weight_scales, sample_scales, residual_scales, output_scales, y})

int run_rows(const Int8Layer* layer, TENSORS) {
  Call call;
  if (!begin_call(&call, layer, GIVEN, rows_scratch(layer), 0)) return 1;
  i64 panels = divided_up(positions_of(layer), layer->panel_positions);
  return share_out(run_blocks, panels * layer->groups * layer->teams, layer->grain, &call);
}

int run_columns(const Int8Layer* layer, TENSORS) {
  Call call;
  i64 rounds = layer->panel_positions / TILE;
  if (!begin_call(&call, layer, GIVEN, columns_scratch(layer), rounds * tile_sums(layer) * sizeof(vec))) return 1;
  for (; call.first < positions_of(layer); call.first += layer->panel_positions) {
    i64 tiles = smaller(rounds, divided_up(positions_of(layer) - call.first, TILE));
    if (share_out(run_teams, tiles * layer->groups * layer->teams, layer->grain, &call)) return 1;
    if (share_out(write_tiles, tiles * divided_up(layer->filters, STRIPE), layer->write_grain, &call)) return 1;
  }
  return 0;
}

int run_sums(const Int8Layer* layer, TENSORS) {
  Call call;
  if (!begin_call(&call, layer, GIVEN, 0, 0)) return 1;
  return share_out(write_given_sums, divided_up(positions_of(layer), LANES), layer->grain, &call);
}

int run_byte_pool(const Int8Layer* layer, TENSORS) {
  Call call = {.layer = layer, .tensors = GIVEN};
  return share_out(run_byte_pool_rows, layer->batch * layer->output_height, layer->grain, &call);
}

int run_rounding(const Rounding* plan, const float* x, const float* input_scales, int8_t* y, float* sample_scales) {
  return round_samples(plan, x, input_scales, y, sample_scales);
}
