// A convolution as a matrix product: which input element a weight column meets at an output position.
//
// Small layers are bound by this arithmetic, so it has no loop and no division. `Offset` is int where the
// host has checked that the tensors are small.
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
  Divisor by_fastest;  // the batch, or the pixels of one sample
  Divisor by_out_width, by_group_channels, by_filter_width, by_dilation_rows, by_dilation_columns;
};

// One output pixel of one sample.
struct Position {
  int sample, row, column;

  template <typename Offset = i64>
  __device__ Offset offset(const Strides& s) const {
    return sample * (Offset)s.batch + row * (Offset)s.row + column * (Offset)s.column;
  }
};

INLINE Position position_of(const Layer& layer, u32 n) {
  const Quotient split = layer.by_fastest.divide(n);
  const Quotient pixel = layer.by_out_width.divide(layer.batch_runs_fastest ? split.whole : split.rest);
  return {layer.batch_runs_fastest ? split.rest : split.whole, pixel.whole, pixel.rest};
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
template <typename Offset = i64>
INLINE Tap tap_of(const Layer& layer, int column, int first_channel) {
  const Quotient channel = layer.by_group_channels.divide(max(column, 0));
  const Quotient tap = layer.by_filter_width.divide(channel.whole);
  const Position place = {0, tap.whole * layer.dilation_rows, tap.rest * layer.dilation_columns};
  return {(first_channel + channel.rest) * (Offset)layer.x.channel + place.offset<Offset>(layer.x),
          column < 0 ? NO_TAP : 1u << tap.whole | 1u << COLUMN_TAP_SHIFT << tap.rest};
}

// The taps t along one axis with 0 <= start + t dilation < size.
INLINE u32 taps_inside(int start, int size, const Divisor& by_dilation) {
  auto taps_before = [&](int distance) {
    return min(by_dilation.divide(max(0, distance + by_dilation.value - 1)).whole, COLUMN_TAP_SHIFT);
  };
  return (1u << taps_before(size - start)) - (1u << taps_before(-start));
}

template <typename Offset = i64>
INLINE Window window_at(const Layer& layer, const Position& out, bool exists) {
  const Position corner = {out.sample, out.row * layer.stride_rows - layer.padding_rows,
                           out.column * layer.stride_columns - layer.padding_columns};
  const u32 inside = taps_inside(corner.row, layer.height, layer.by_dilation_rows) |
                     taps_inside(corner.column, layer.width, layer.by_dilation_columns) << COLUMN_TAP_SHIFT;
  return {corner.offset<Offset>(layer.x), exists ? inside : 0};
}

template <typename Offset = i64>
INLINE Window window_of(const Layer& layer, u32 n) {
  return window_at<Offset>(layer, position_of(layer, n), n < layer.positions);
}
