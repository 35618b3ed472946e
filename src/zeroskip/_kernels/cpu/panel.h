// Copies a tile's input for one block of channels into the panel, [copy][channel][row][vector].
// Padding, strides and the input's layout end here: the product sees only aligned, adjacent vectors.
#pragma once

#include "tile.h"

// One vector of each row of each channel of a block.
typedef struct {
  const float* x;  // At the block's first channel.
  i64 room;        // Elements from there to the end of the input.
  i64 channels;
  const i64* rows;  // [channels][panel_rows], an offset from x, or -1 in the padding.
  i64 count;        // Of those.
} Block;

static void find_block_rows(const Layer* layer, const Tile* tile, i64* rows) {
  for (i64 i = 0; i < layer->panel_rows; i++) {
    i64 row = tile->first_row * layer->stride_y + layer->row_shifts[i];
    bool inside = row >= 0 && row < layer->height;
    for (i64 channel = 0; channel < layer->block_channels; channel++)
      rows[channel * layer->panel_rows + i] = inside ? channel * layer->x.channel + row * layer->x.row : -1;
  }
}

INLINE vec gather(const float* from, const Lanes* lanes) {
#define GATHERED(lane, offsets) offsets[lane] < 0 ? 0.0f : from[offsets[lane]]
  return lanes->whole ? load(from + lanes->offsets[0]) : (vec){EACH_LANE(GATHERED, lanes->offsets)};
}

INLINE void copy_windows(Block block, const Source* source, int windows, vec* to, i64 pitch) {
  // A window may read past its lanes, but never past the input.
  i64 last_safe = block.room - source->reach, starts[MOST_WINDOWS];
  ivec indices[MOST_WINDOWS];
  for (int w = 0; w < windows; w++) starts[w] = source->windows[w], indices[w] = source->indices[w];
  for (i64 i = 0; i < block.count; i++, to += pitch) {
    i64 row = block.rows[i];
    if (row < 0 || row > last_safe) {
      *to = row < 0 ? (vec){0} : gather(block.x + row, &source->lanes);
      continue;
    }
    ivec bits = {0};
    for (int w = 0; w < windows; w++) bits |= (ivec)permute(load(block.x + row + starts[w]), indices[w]);
    *to = (vec)bits;
  }
}

// For an input whose channels are adjacent. The last square steps back, as the last vector of a line does.
static void copy_transposing(Block block, i64 panel_rows, const Lanes* lanes, vec* to, i64 pitch) {
  for (i64 row = 0; row < panel_rows; row++)
    for (i64 next = 0; next < block.channels; next += LANES) {
      i64 channel = smaller(next, block.channels - LANES);
      vec square[LANES];
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        bool inside = block.rows[row] >= 0 && lanes->offsets[lane] >= 0;
        square[lane] = inside ? load(block.x + block.rows[row] + lanes->offsets[lane] + channel) : (vec){0};
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) to[((channel + i) * panel_rows + row) * pitch] = square[i];
    }
}

// Row by row, so that memory is read in order. It does nothing unless every vector is whole.
INLINE bool copy_whole_rows(Block block, const Source* sources, i64 vectors, vec* to, i64 pitch) {
  i64 firsts[MOST_VECTORS];
  for (i64 vector = 0; vector < vectors; vector++) {
    if (!sources[vector].lanes.whole) return false;
    firsts[vector] = sources[vector].lanes.offsets[0];
  }
  for (i64 i = 0; i < block.count; i++, to += pitch) {
    i64 row = block.rows[i];
    for (i64 vector = 0; vector < vectors; vector++)
      to[vector] = row < 0 ? (vec){0} : load(block.x + row + firsts[vector]);
  }
  return true;
}

INLINE void copy_vector(const Layer* layer, Block block, const Source* source, vec* to, i64 pitch) {
  if (source->lanes.whole) {
    const float* from = block.x + source->lanes.offsets[0];
    for (i64 i = 0; i < block.count; i++)
      to[i * pitch] = block.rows[i] < 0 ? (vec){0} : load(from + block.rows[i]);
  } else if (layer->x.channel == 1 && block.channels >= LANES) {
    copy_transposing(block, layer->panel_rows, &source->lanes, to, pitch);
  } else if (source->window_count == 1) {
    copy_windows(block, source, 1, to, pitch);
  } else if (source->window_count == 2) {
    copy_windows(block, source, 2, to, pitch);
  } else if (source->window_count <= MOST_WINDOWS) {
    copy_windows(block, source, source->window_count, to, pitch);
  } else {
    for (i64 i = 0; i < block.count; i++)
      to[i * pitch] = block.rows[i] < 0 ? (vec){0} : gather(block.x + block.rows[i], &source->lanes);
  }
}

OUT_OF_LINE void fill_panel(const Layer* layer, const Tile* tile, Block block, vec* panel) {
  i64 pitch = layer->tile_vectors, copy_pitch = layer->block_channels * layer->panel_rows * pitch;
  for (i64 copy = 0; copy < layer->copies; copy++) {
    const Source* sources = tile->sources + copy * tile->vectors;
    vec* to = panel + copy * copy_pitch;
    if (tile->vectors > 2 && copy_whole_rows(block, sources, tile->vectors, to, pitch)) continue;
    for (i64 vector = 0; vector < tile->vectors; vector++)
      copy_vector(layer, block, &sources[vector], to + vector, pitch);
  }
}
