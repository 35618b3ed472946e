// A convolution as a matrix product: which input element a weight column meets at an output position.
#pragma once
#include "epilogue.cuh"

struct Strides {
  i64 batch, channel, row, column;
};

// Written by `layer_bytes` in _kernels/cuda.py.
struct Layer {
  Strides x, residual, y;
  int batch, height, width, out_height, out_width, positions;
  int group_channels, filter_height, filter_width;
  int stride_rows, stride_columns, padding_rows, padding_columns, dilation_rows, dilation_columns;
  int activation, bias_is_float, batch_runs_fastest;
};

// One output pixel of one sample.
struct Position {
  int sample, row, column;
  __device__ i64 offset(const Strides& s) const { return sample * s.batch + row * s.row + column * s.column; }
};

INLINE Position position_of(const Layer& layer, u32 n) {
  u32 batch = layer.batch, pixels = layer.out_height * layer.out_width;
  if (pixels == 1) return {(int)n, 0, 0};
  u32 sample = layer.batch_runs_fastest ? n % batch : n / pixels;
  u32 pixel = layer.batch_runs_fastest ? n / batch : n % pixels;
  return {(int)sample, (int)(pixel / layer.out_width), (int)(pixel % layer.out_width)};
}

// Taps as bits: bit r for filter row r, and bit 15 + s for filter column s. Filters are at most 15 x 15.
constexpr int COLUMN_TAP_SHIFT = 15;
constexpr u32 NO_TAP = 1u << 31;

// A weight column: its input's offset from the corner of a window, and the two bits of its tap.
struct Tap {
  i64 offset;
  u32 bits;
};

// Where the filter lies for one position: its corner, and the taps that fall inside the image.
struct Window {
  i64 corner;
  u32 inside;
};

// A negative `column` stands for none, and it lies inside no window.
INLINE Tap tap_of(const Layer& layer, int column, int first_channel) {
  if (column < 0) return {0, NO_TAP};
  u32 channel = column, r = 0, s = 0;
  if (layer.filter_height * layer.filter_width > 1) {
    u32 tap = channel / layer.group_channels;
    channel -= tap * layer.group_channels;
    r = tap / layer.filter_width;
    s = tap - r * layer.filter_width;
  }
  return {(first_channel + channel) * layer.x.channel + r * layer.dilation_rows * layer.x.row +
              s * layer.dilation_columns * layer.x.column,
          1u << r | 1u << (COLUMN_TAP_SHIFT + s)};
}

INLINE Window window_of(const Layer& layer, u32 n) {
  if (n >= layer.positions) return {0, 0};
  Position out = position_of(layer, n);
  Position corner = {out.sample, out.row * layer.stride_rows - layer.padding_rows,
                     out.column * layer.stride_columns - layer.padding_columns};
  u32 inside = 0;
#pragma unroll 1
  for (int r = 0; r < layer.filter_height; r++)
    inside |= (u32)((u32)(corner.row + r * layer.dilation_rows) < layer.height) << r;
#pragma unroll 1
  for (int s = 0; s < layer.filter_width; s++)
    inside |= (u32)((u32)(corner.column + s * layer.dilation_columns) < layer.width) << (COLUMN_TAP_SHIFT + s);
  return {corner.offset(layer.x), inside};
}
