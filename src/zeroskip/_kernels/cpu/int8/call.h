// What Python passes to the kernels, and what the threads of one call share. library.py mirrors the plan.
#pragma once

#include "../threads.h"
#include "integers.h"

typedef struct {
  Strides x, y, residual;
  i64 batch, channels, height, width, filters, output_height, output_width;
  i64 filter_height, filter_width, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
  i64 activation, groups;
  i64 samples_run_fastest;  // Positions then run (row, column, sample), and else (sample, row, column).
  i64 sample_step;          // From one sample's scale to the next: 1, or 0 where all share one.

  i64 pitch;            // Of a patch, in inputs. It has a vector to spare.
  i64 panel_positions;  // How many are taken at a time.
  i64 teams, share;     // The teams of one group, and the rows in each.
  i64 uses_tiles;       // Those of AMX.
  i64 plane_bytes;      // Zero unless the weight is in the planes of quads.h.
  const i64* starts;            // [groups][teams], and the end, in steps.
  const int32_t* places;        // For each step, where its inputs lie, in bytes. See rows.h and columns.h.
  const int8_t* values;         // For each step, its weights.
  const int32_t* first_sums;    // [groups][teams][share]
  const int32_t* output_rows;   // The same, with `filters` for padding. Only columns.h has them.
  i64 grain, write_grain;
} Int8Layer;

// The four kinds of scales are those of `Scales` in problem.py. Any but the first may be absent.
typedef struct {
  const void* x;
  const float *scale, *bias;
  const void* residual;
  const float *weight_scales, *sample_scales, *residual_scales, *output_scales;
  void* y;
} Tensors;

typedef struct {
  const Int8Layer* layer;
  Tensors tensors;
  const int8_t *x, *x_end;  // With adjacent channels.
  Strides x_strides;
  float *factor, *bias, *residual_factor, *output_factor;  // For each filter, and a vector to spare.
  size_t own_bytes;                                        // Of each thread's scratch.
  vec* sums;
  i64 first;  // The position at which `sums` start.
} Call;

typedef struct {
  i64 sample, row, column;
} Position;

INLINE i64 positions_of(const Int8Layer* layer) {
  return layer->batch * layer->output_height * layer->output_width;
}

INLINE i64 columns_of(const Int8Layer* layer) {
  return layer->filter_height * layer->filter_width * layer->channels / layer->groups;
}

INLINE Position position_at(const Int8Layer* layer, i64 index) {
  const i64 width = layer->output_width, area = layer->output_height * width;
  const i64 pixel = layer->samples_run_fastest ? index / layer->batch : index % area;
  return (Position){layer->samples_run_fastest ? index % layer->batch : index / area, pixel / width, pixel % width};
}

INLINE void advance(const Int8Layer* layer, Position* at) {
  if (layer->samples_run_fastest) {
    if (++at->sample < layer->batch) return;
    at->sample = 0;
  }
  if (++at->column < layer->output_width) return;
  at->column = 0;
  if (++at->row == layer->output_height) at->row = 0, at->sample++;
}

INLINE int share_out(Work work, i64 count, i64 grain, const void* call) {
  return run_job(work, count, grain, call, (Operands){0});
}

// Takes the next part of a scratch.
INLINE void* carve(char** memory, size_t size) {
  *memory += in_whole_lines(size);
  return *memory - in_whole_lines(size);
}
