// What Python passes to the kernels. library.py mirrors these structures field by field.
#pragma once

#include "simd.h"

// In elements.
typedef struct {
  i64 sample, channel, row, column;
} Strides;

INLINE i64 offset_of(Strides strides, i64 sample, i64 row, i64 column) {
  return sample * strides.sample + row * strides.row + column * strides.column;
}

typedef struct {
  const float *x, *scale, *bias, *residual;
  float* y;
} Operands;

// A convolution or a product. See tiling.py for lines, tiles and panels, and arrangement.py for the weight.
typedef struct {
  Strides x, y, residual;
  i64 x_span, height, width;
  i64 stride_y, stride_x;
  i64 activation;

  i64 batch, line_height, line_width;  // The line's three axes.
  i64 samples_run_fastest;
  i64 rows;  // Of the output, unless the line covers them: then one.
  i64 tile_rows, tile_vectors;
  i64 row_tiles, line_tiles;
  i64 copies, panel_rows;
  const i64* copy_shifts;  // [copies][2], down and right.
  const i64* row_shifts;   // [panel_rows]

  i64 groups, channels;  // The channels of one group.
  i64 block_channels, blocks;
  i64 share, kinds, reach;   // See slices.py.
  i64 chunk_slices, chunks;  // The chunks of one group.
  i64 chunks_at_once;
  const int32_t* output_rows;  // [groups][chunks][chunk_slices][share], or -1.
  const i64* starts;           // [groups][blocks][chunks], each one's first place and first value.
  const uint16_t* runs;        // [groups][blocks][chunks][chunk_slices], a slice and its count of each kind.
  const uint16_t* places;      // [entries], in vectors from the start of the panel.
  const float* values;         // For each entry, one for each row that it serves.

  i64 grain;  // The fewest chunks of a tile that are worth a thread.
} Layer;

// A matrix times one vector. See one_token.py for bands and the table.
typedef struct {
  Strides x, y, residual;
  i64 features, activation;
  i64 share, paired, reordered, bands;
  const uint16_t* orders;      // [reordered], a multiple of LANES.
  const int32_t* output_rows;  // [bands][LANES]
  const i64* starts;           // [bands + 1], in steps.
  const uint16_t* places;      // [steps][LANES / share], in the table.
  const float* values;         // [steps][LANES][paired ? 2 : 1]
  i64 grain;
} OneToken;

// A dense or 2:4 matrix times a few tokens. See few_tokens.h.
typedef struct {
  Strides x, y, residual;
  i64 tokens, features, rows, activation;
  i64 type, plane_bytes;
  const char* planes;     // [STREAMS][bands][steps][4][LANES], or null if dense.
  const uint32_t* codes;  // [bands][steps][LANES], likewise.
  i64 grain;
} FewTokens;

// A dense convolution, depthwise or ungrouped. It has LANES filters or more, whose outputs are adjacent.
typedef struct {
  Strides x, y, residual;
  i64 batch, channels, height, width, filters, output_height, output_width;
  i64 filter_height, filter_width, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
  i64 activation;
  const float* weights;  // [taps][channels] if depthwise, or else [blocks][taps * channels][2 * LANES].
  const i64* offsets;    // Unless depthwise: [2][taps * channels], in x and in a copy of one patch.
  i64 grain;
} ChannelsLast;

// A max pool from [planes][height][width][depth] to the same order.
typedef struct {
  i64 planes, height, width, depth;
  i64 pooled_height, pooled_width;
  i64 size, stride, padding;
  i64 grain;
} Pool;
