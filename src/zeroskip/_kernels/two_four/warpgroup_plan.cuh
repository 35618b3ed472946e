// What the parts of warpgroup.cu agree on: the argument, the shared memory and the order of tiles.
#pragma once
#include "tma.cuh"
#include "weight.cuh"

enum Input { BOXES, SLIDING, GATHERED };

// Written by warpgroup.py.
struct Arguments {
  TensorMap values_map, codes_map, x_map, residual_map, y_map;
  Operands operands;
  Weight weight;
  Layer layer;
  int tile_rows, tile_positions;  // of a tile's ROWS x WIDTH sums, those that are results
  int x_is_matrix;
  // A unit is a tile, or the two tiles of a pair. A band is the rows whose weights stay in L2 as x passes.
  u32 units, whole_bands;
  Divisor by_band_units, by_band_height, by_last_band_height;
  Divisor by_line;  // the image's width plus one
};

constexpr int ROWS = 64 * TEAMS * STACK;

// A sliding input serves three steps. It is free again by the time that the stage of its next load is.
constexpr int X_STAGES = INPUT == SLIDING ? (STAGES + 4) / 3 : STAGES;
constexpr int X_BYTES = (INPUT == SLIDING ? WIDTH + 8 : WIDTH) * 128;
constexpr int VALUE_BYTES = ROWS * 64, CODE_BYTES = ROWS * 8;
constexpr int PANEL_BYTES = (PANEL_WIDTH + 15) / 16 * 16 * 128;

struct Shared {
  u32 base;
  __device__ u32 x(u32 stage) const { return base + stage * X_BYTES; }
  __device__ u32 panel(u32 team) const { return x(X_STAGES) + team * PANEL_BYTES; }
  __device__ u32 values(u32 stage) const { return panel(TEAMS) + stage * VALUE_BYTES; }
  __device__ u32 codes(u32 stage) const { return values(STAGES) + stage * CODE_BYTES; }
  __device__ u32 full(u32 stage) const { return codes(STAGES) + 8 * stage; }
  __device__ u32 empty(u32 stage) const { return full(STAGES) + 8 * stage; }
  __device__ u32 residual_landed(u32 team) const { return empty(STAGES) + 8 * team; }
};

struct Tile {
  int row, start;
};

INLINE u32 first_unit() { return blockIdx.x / PAIR; }
INLINE u32 unit_stride() { return gridDim.x / PAIR; }

// A pair's second tile may lie outside the layer. It then loads zeros and stores nothing.
INLINE Tile tile_of(const Arguments& a, u32 unit) {
  const Quotient band = a.by_band_units.divide(unit);
  const Quotient place = (band.whole < a.whole_bands ? a.by_band_height : a.by_last_band_height).divide(band.rest);
  const u32 row = band.whole * a.by_band_height.value + place.rest, strip = PAIR * place.whole + blockIdx.x % PAIR;
  return {(int)row * a.tile_rows, (int)strip * a.tile_positions};
}
