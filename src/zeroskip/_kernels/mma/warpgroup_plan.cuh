// What the parts of warpgroup.cu agree on: the argument, the shared memory and the order of tiles.
#pragma once
#include "streaming.cuh"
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
  int last_row, last_start;        // where a tile may begin at the latest
  int tap_columns;                 // of the weight, which may pad the channels
  int x_is_matrix, x_rows;         // those that one load brings
  int keeps_weights;  // loads them once, a step in each stage, since all of a block's tiles have the same rows
  // A unit is a tile, or the two tiles of a pair. A band is the rows whose weights stay in L2 as x passes.
  u32 units, whole_bands;
  Divisor by_band_units, by_band_height, by_last_band_height;
  Divisor by_line;  // the image's width plus one
  Streaming streaming;
};

// Whether it is for few tokens, and so keeps to `streaming`.
constexpr bool STREAMS = WIDTH <= 32;

INLINE void await_inputs() { STREAMS ? await_previous_kernel_only() : await_previous_kernel(); }

constexpr int TILE_TEAMS = ALTERNATES ? 1 : TEAMS, ROWS = 64 * TILE_TEAMS * STACK;

// A sliding input serves three steps. It is free again by the time that the stage of its next load is.
constexpr int X_STAGES = INPUT == SLIDING ? (STAGES + 4) / 3 : STAGES;
constexpr int X_BYTES = (INPUT == SLIDING ? WIDTH + 8 : WIDTH) * STEP_BYTES;
// A step of more than 128 bytes comes as several boxes.
constexpr int X_ROW_BYTES = STEP_BYTES < 128 ? STEP_BYTES : 128, X_BOXES = STEP_BYTES / X_ROW_BYTES;
constexpr int VALUE_BYTES = ROWS * STEP_VALUES, CODE_BYTES = ROWS * 8 * STEP_CODES;

constexpr int PARTS = WIDTH / PANEL_WIDTH, ROUNDS = STACK * PARTS;
// A residual of y's size lies where y will, and any other behind it.
constexpr int PANEL_ELEMENTS = (PANEL_WIDTH + 15) / 16 * 16 * 64;
constexpr int RESIDUAL_AT = sizeof(ResidualElement) == sizeof(YElement) ? 0 : PANEL_ELEMENTS * sizeof(YElement);
constexpr int SLOT_BYTES = RESIDUAL_AT + PANEL_ELEMENTS * sizeof(ResidualElement);

// A slab is 64 rows of sums. Those of other blocks have room of their own if they are small, and else land in the spent stages.
constexpr int SLABS = TEAMS * STACK, SLAB_BYTES = 64 * WIDTH * 4;
constexpr bool SUMS_IN_RING = SPLITS > 1 && !STREAMS;
static_assert(SUMS_IN_RING ? (SLABS + SPLITS - 1) / SPLITS * (SPLITS - 1) * SLAB_BYTES <= STAGES * (VALUE_BYTES + X_BYTES)
                           : SPLITS == 1 || SLABS == 1);

struct Shared {
  u32 base;
  __device__ u32 panel(u32 team) const { return base + team * SLOTS * SLOT_BYTES; }
  __device__ u32 values(u32 stage) const { return panel(TEAMS) + stage * VALUE_BYTES; }
  __device__ u32 x(u32 stage) const { return values(STAGES) + stage * X_BYTES; }
  __device__ u32 codes(u32 stage) const { return x(X_STAGES) + stage * CODE_BYTES; }
  __device__ u32 sums(u32 slab) const { return (SUMS_IN_RING ? values(0) : codes(STAGES)) + slab * SLAB_BYTES; }
  __device__ u32 samples(u32 team) const { return codes(STAGES) + !SUMS_IN_RING * (SPLITS - 1) * SLAB_BYTES + team * SAMPLE_SCALES * WIDTH * 4; }
  __device__ u32 full(u32 stage) const { return samples(TEAMS) + 8 * stage; }
  __device__ u32 empty(u32 stage) const { return full(STAGES) + 8 * stage; }
  __device__ u32 residual_landed(u32 slot) const { return empty(STAGES) + 8 * slot; }
  __device__ u32 turn(u32 team) const { return residual_landed(TEAMS * SLOTS) + 8 * team; }
  __device__ u32 weights_landed() const { return turn(2); }
  __device__ u32 sums_landed() const { return turn(0); }  // No configuration has both.
};

INLINE bool keeps_weights(const Arguments& a) { return HAS_SCALES && PAIR == 1 && a.keeps_weights; }

struct Tile {
  int row, start;
};

INLINE u32 first_unit() { return blockIdx.x / (PAIR * SPLITS); }
INLINE u32 unit_stride() { return gridDim.x / (PAIR * SPLITS); }

// The steps of a tile that this block takes.
static_assert(SPLITS == 1 || (PAIR == 1 && INPUT != SLIDING && (SLABS == 1 || !HAS_SCALES)));
INLINE u32 own_split() { return blockIdx.x % SPLITS; }
INLINE int first_step(const Arguments& a, u32 split = own_split()) { return a.weight.steps * split / SPLITS; }
INLINE int step_count(const Arguments& a) { return SPLITS == 1 ? a.weight.steps : first_step(a, own_split() + 1) - first_step(a); }
// The blocks of a cluster take turns to add up and write the slabs.
INLINE bool owns(int team, int level) { return (team * STACK + level) % SPLITS == own_split(); }

// A team's share of its block's work.
INLINE u32 first_unit_of(int team) { return first_unit() + (ALTERNATES ? team * unit_stride() : 0); }
INLINE u32 team_stride() { return TEAMS / TILE_TEAMS * unit_stride(); }
INLINE int first_row_of(int team) { return ALTERNATES ? 0 : team * STACK * 64; }

// TMA is several times slower at filling a row with zeros than at loading it. So the last tiles move back inside the
// layer where they can, and write some results twice. Elsewhere a pair's second tile may lie wholly outside.
INLINE Tile tile_of(const Arguments& a, u32 unit) {
  const Quotient band = a.by_band_units.divide(unit);
  const Quotient place = (band.whole < a.whole_bands ? a.by_band_height : a.by_last_band_height).divide(band.rest);
  const u32 row = band.whole * a.by_band_height.value + place.rest, strip = PAIR * place.whole + blockIdx.x % PAIR;
  return {min((int)row * a.tile_rows, a.last_row), min((int)strip * a.tile_positions, a.last_start)};
}
