// A depthwise convolution with channels in the lanes. A strip of one output row keeps its sums in registers.
#pragma once

#include "activation.h"
#include "threads.h"

// Most maps are a multiple of it wide. Its sums, a filter's row of seven and one input fill 16 registers.
enum { STRIP = 7 };

// Adds `taps` adjacent taps, loading each input once. Input i lies in column left + i * step.
INLINE void add_taps(vec sums[STRIP], const ChannelsLast* layer, const float* row, const float* filter,
                     i64 left, i64 step, const int taps, const int stride) {
  const i64 width = layer->width, pitch = layer->x.column;
  vec weights[7];
  UNROLL for (int tap = 0; tap < taps; tap++) weights[tap] = load(filter + tap * layer->channels);
  UNROLL for (int i = 0; i < STRIP + (taps - 1) / stride; i++) {
    UNROLL for (int phase = 0; phase < stride; phase++) {
      i64 column = left + (i * stride + phase) * step;
      if ((uint64_t)column >= (uint64_t)width) continue;
      vec x = load(row + column * pitch);
      UNROLL for (int k = 0; k < STRIP; k++) {
        int tap = (i - k) * stride + phase;
        if (tap >= 0 && tap < taps) sums[k] += x * weights[tap];
      }
    }
  }
}

// With one tap at a time it serves any width, stride and dilation.
INLINE void convolve_row(const ChannelsLast* layer, const Operands* operands, i64 sample, i64 row,
                         const int taps, const int stride) {
  const i64 channels = layer->channels, top = row * layer->stride_y - layer->padding_y;
  for (i64 column = 0; column < layer->output_width; column += STRIP) {
    const i64 left = column * layer->stride_x - layer->padding_x;
    const i64 count = smaller(STRIP, layer->output_width - column);
    for (i64 next = 0; next < channels; next += LANES) {
      const i64 channel = smaller(next, channels - LANES);  // The last vector may overlap the one before.
      vec sums[STRIP] = {0};
      for (i64 r = 0, down = top; r < layer->filter_height; r++, down += layer->dilation_y) {
        if (down < 0 || down >= layer->height) continue;
        const float* x = operands->x + sample * layer->x.sample + down * layer->x.row + channel;
        const float* filter = layer->weights + r * layer->filter_width * channels + channel;
        if (taps > 1)
          add_taps(sums, layer, x, filter, left, 1, taps, stride);
        else
          for (i64 s = 0; s < layer->filter_width; s++)
            add_taps(sums, layer, x, filter + s * channels, left + s * layer->dilation_x,
                     layer->stride_x, 1, 1);
      }
      vec scale = operands->scale ? load(operands->scale + channel) : splat(1);
      vec bias = operands->bias ? load(operands->bias + channel) : splat(0);
      UNROLL for (int k = 0; k < STRIP; k++) sums[k] = sums[k] * scale + bias;
      if (operands->residual) {
        const float* residual = operands->residual + offset_of(layer->residual, sample, row, column) + channel;
        UNROLL for (int k = 0; k < STRIP; k++)
          if (k < count) sums[k] += load(residual + k * layer->residual.column);
      }
      activate_all(sums, STRIP, layer->activation);
      float* y = operands->y + offset_of(layer->y, sample, row, column) + channel;
      UNROLL for (int k = 0; k < STRIP; k++) if (k < count) store(y + k * layer->y.column, sums[k]);
    }
  }
}

// The units of work are the rows of the output.
static void run_depthwise_rows(i64 begin, i64 end, void* context) {
  const Job* job = context;
  const ChannelsLast layer = *(const ChannelsLast*)job->plan;  // Copies, which no store can alias.
  const Operands operands = job->operands;
  const i64 taps = layer.dilation_x == 1 ? layer.filter_width : 1, stride = layer.stride_x;
  for (i64 unit = begin; unit < end; unit++) {
    i64 sample = unit / layer.output_height, row = unit % layer.output_height;
#define IF_FILTER(t, s) if (taps == t && stride == s) convolve_row(&layer, &operands, sample, row, t, s); else
    IF_FILTER(3, 1) IF_FILTER(3, 2) IF_FILTER(5, 1) IF_FILTER(5, 2) IF_FILTER(7, 1)
    convolve_row(&layer, &operands, sample, row, 1, 1);
  }
}
