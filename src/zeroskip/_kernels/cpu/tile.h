// Where the vectors of a tile lie in the input, the residual and the output.
#pragma once

#include "layer.h"

enum { MOST_VECTORS = 14, MOST_WINDOWS = 4 };

typedef struct {
  i64 sample, row, column;
} Position;

// The offset of each lane of a vector, or -1 for a lane in the padding or past the end of the line.
typedef struct {
  bool whole;  // Every lane is there, and they are adjacent. Only the first offset is filled in.
  i64 offsets[LANES];
} Lanes;

// A vector of the input. One that is not whole is pieced together from a few windows of LANES floats,
// which covers padding, strides and the ends of rows. With more than MOST_WINDOWS, it is read lane by lane.
typedef struct {
  ivec indices[MOST_WINDOWS];
  i64 windows[MOST_WINDOWS];
  i64 window_count;
  i64 reach;  // Past the last element that a window reads.
  Lanes lanes;
} Source;

typedef struct {
  i64 first_row, rows, vectors;
  i64 lanes;         // Fewer than LANES only where the whole line is shorter than a vector.
  bool is_adjacent;  // Whether one load or store covers each vector of the output and of the residual.
  Lanes y[MOST_VECTORS], residual[MOST_VECTORS];
  Source* sources;  // [copies][vectors]
  // For each vector of each row, what to add to its lanes, and its first lane with that added.
  i64 y_rows[MOST_VECTORS], residual_rows[MOST_VECTORS];
  i64 y_firsts[MOST_VECTORS], residual_firsts[MOST_VECTORS];
} Tile;

INLINE i64 lane_offset(const Lanes* lanes, int lane) {
  return lanes->whole ? lanes->offsets[0] + lane : lanes->offsets[lane];
}

// How many lanes there are, if they come first and are adjacent. Otherwise zero.
INLINE int adjacent_lanes(const Lanes* lanes) {
  if (lanes->whole) return LANES;
  int count = 1;
  while (count < LANES && lanes->offsets[count] == lanes->offsets[0] + count) count++;
  return count == LANES || lanes->offsets[count] < 0 ? count : 0;
}

static Position position_at(const Layer* layer, i64 index) {
  i64 pixels = layer->line_height * layer->line_width;
  i64 sample = layer->samples_run_fastest ? index % layer->batch : index / pixels;
  i64 pixel = layer->samples_run_fastest ? index / layer->batch : index % pixels;
  return (Position){sample, pixel / layer->line_width, pixel % layer->line_width};
}

INLINE Position next_position(const Layer* layer, Position at) {
  if (layer->samples_run_fastest) {
    if (++at.sample < layer->batch) return at;
    at.sample = 0;
  }
  if (++at.column < layer->line_width) return at;
  at.column = 0;
  if (++at.row < layer->line_height || layer->samples_run_fastest) return at;
  return (Position){at.sample + 1, 0, 0};
}

// How a tensor is read at the positions of a line: at (row * stride_y + down, column * stride_x + right).
typedef struct {
  const Strides* strides;
  i64 height, width, stride_y, stride_x, down, right;
} View;

INLINE i64 offset_in(View view, Position at) {
  i64 row = at.row * view.stride_y + view.down, column = at.column * view.stride_x + view.right;
  if (row < 0 || row >= view.height || column < 0 || column >= view.width) return -1;
  return at.sample * view.strides->sample + row * view.strides->row + column * view.strides->column;
}

OUT_OF_LINE void find_lanes(const Layer* layer, const View* view, Position at, i64 count, Lanes* lanes) {
  Position last = at;
  bool by_sample = layer->samples_run_fastest;
  *(by_sample ? &last.sample : &last.column) += LANES - 1;
  bool in_one_run = by_sample ? last.sample < layer->batch : last.column < layer->line_width;
  i64 first = lanes->offsets[0] = offset_in(*view, at);
  lanes->whole = in_one_run && first >= 0 && offset_in(*view, last) == first + LANES - 1;
  if (lanes->whole) return;
  bool whole = first >= 0;
  for (int lane = 1; lane < LANES; lane++) {
    at = next_position(layer, at);
    lanes->offsets[lane] = lane < count ? offset_in(*view, at) : -1;
    whole &= lanes->offsets[lane] == first + lane;
  }
  lanes->whole = whole;
}

static void find_windows(Source* source) {
  const i64* offsets = source->lanes.offsets;
  source->window_count = source->reach = 0;
  while (source->window_count <= MOST_WINDOWS) {
    i64 start = INT64_MAX;
    for (int lane = 0; lane < LANES; lane++)
      if (offsets[lane] >= source->reach) start = smaller(start, offsets[lane]);
    if (start == INT64_MAX || source->window_count++ == MOST_WINDOWS) return;
    int32_t indices[LANES];
    for (int lane = 0; lane < LANES; lane++)
      indices[lane] = offsets[lane] >= start && offsets[lane] < start + LANES ? offsets[lane] - start : -1;
    memcpy(&source->indices[source->window_count - 1], indices, sizeof indices);
    source->windows[source->window_count - 1] = start;
    source->reach = start + LANES;
  }
}

// The last vector of a line steps back over the one before it, so that it too is full.
static void place_along_line(const Layer* layer, i64 line_tile, bool has_residual, Tile* tile) {
  i64 positions = layer->batch * layer->line_height * layer->line_width;
  i64 vectors = (positions + LANES - 1) / LANES, count = smaller(positions, LANES);
  i64 first = line_tile * vectors / layer->line_tiles, end = (line_tile + 1) * vectors / layer->line_tiles;
  // Taps reach the rows of a panel at a fixed pitch, so a short tile of several rows repeats a vector.
  tile->vectors = layer->panel_rows > 1 ? layer->tile_vectors : end - first;
  tile->lanes = count;
  tile->is_adjacent = count == LANES || HAS_MASKS;
  bool transposes = layer->x.channel == 1 && layer->block_channels >= LANES;
  View y = {&layer->y, layer->line_height, layer->line_width, 1, 1, 0, 0}, residual = y;
  residual.strides = &layer->residual;
  View x = {&layer->x, layer->height, layer->width, layer->stride_y, layer->stride_x, 0, 0};
  for (i64 vector = 0; vector < tile->vectors; vector++) {
    Position at = position_at(layer, smaller(smaller(first + vector, end - 1) * LANES, positions - count));
    find_lanes(layer, &y, at, count, &tile->y[vector]);
    if (has_residual) find_lanes(layer, &residual, at, count, &tile->residual[vector]);
    tile->is_adjacent &= adjacent_lanes(&tile->y[vector]) == count;
    if (has_residual) tile->is_adjacent &= adjacent_lanes(&tile->residual[vector]) == count;
    for (i64 copy = 0; copy < layer->copies; copy++) {
      Source* source = &tile->sources[copy * tile->vectors + vector];
      x.down = layer->copy_shifts[2 * copy], x.right = layer->copy_shifts[2 * copy + 1];
      find_lanes(layer, &x, at, count, &source->lanes);
      source->window_count = MOST_WINDOWS + 1;
      if (!source->lanes.whole && !transposes) find_windows(source);
    }
  }
}

static void place_along_rows(const Layer* layer, i64 row_tile, bool has_residual, Tile* tile) {
  tile->first_row = row_tile * layer->rows / layer->row_tiles;
  tile->rows = (row_tile + 1) * layer->rows / layer->row_tiles - tile->first_row;
  for (i64 row = tile->first_row, i = 0; row < tile->first_row + tile->rows; row++)
    for (i64 vector = 0; vector < tile->vectors; vector++, i++) {
      tile->y_rows[i] = row * layer->y.row;
      tile->residual_rows[i] = row * layer->residual.row;
      tile->y_firsts[i] = tile->y_rows[i] + tile->y[vector].offsets[0];
      tile->residual_firsts[i] = has_residual ? tile->residual_rows[i] + tile->residual[vector].offsets[0] : 0;
    }
}
