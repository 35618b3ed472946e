// The arguments and the sizes of tiled.cu.
#pragma once
#include "unstructured.cuh"

struct __align__(8) Place {
  u16 sample, row, column;  // from the corner of the tile
  u16 index;                // in a plane, or in a row of sums
};

#define HAS_TMA (VECTOR && IS_HOPPER)

struct Arguments {
#if HAS_TMA
  TensorMap x_map;  // (sample, column, row, channel)
#endif
  Operands operands;
  const uint4* lists;
  const int* list_starts;  // [filter blocks, stages], and the end
  const int* rows;         // [filter blocks, filters]: each one's output channel, or -1
  const Place* places;     // the cells, and then the outputs
  const int* slots;        // [LOADS, LANES]: each load's cell when the offset is zero
  Layer layer;
  int tile_samples, tile_height, tile_width;
  int channels, stage_channels, stages, plane, stage_bytes, buffers, splits;
  int loads_boxes;               // whether a stage's planes are one box of `x_map`
  int stores_cells;              // whether an output is a whole cell, in one aligned run of y
  int copy_teams, output_teams;  // sets of threads that take turns at channels, and at filters
  Divisor by_filter_blocks, by_group_blocks, by_sample_tiles, by_column_tiles, by_cells, by_outputs;
};

// In shared memory, so that no stage waits for a load of its own.
struct Tables {
  u64* barriers;
  Place* places;
  int* list_starts;
  char* buffers;  // of stages, and at the end of sums
};

constexpr int WIDE = VECTOR ? RUN : 1, CELL_BYTES = VECTOR ? 16 : 4;
constexpr int LISTS = 32 / LANES, NONZEROS = RUN / 2;  // in a warp, and in 16 bytes
constexpr int SUM_PITCH = LOADS * LANES * WIDE | (LANES == 1 ? (VECTOR ? 4 : 1) : 0);
constexpr int HELD = PASSES * LOADS * WIDE;
constexpr bool STORES_PLANES = !VECTOR && DTYPE != 2;  // since it widens them on the way
