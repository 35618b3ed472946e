// A product with positions in the lanes, for a weight whose rows keep the same columns in teams.
//
// A tile's patches are transposed into a panel with one vector for each column. A step loads DEPTH of the
// columns that a team keeps, and interleaves them once for all of its rows. A team's rows may lie anywhere,
// so the sums of whole tiles are gathered before any is written.
#pragma once

#include "output.h"
#include "tiles.h"

// A slice is the rows whose sums fit in the registers. A team's values are [slices][steps][SLICE][DEPTH].
enum { TILE = INPUTS, SLICE = REGISTERS / DEPTH >= 8 ? 4 : 2, STRIPE = 64 };

// [DEPTH][filters and padding] vectors.
INLINE i64 sums_pitch(const Int8Layer* layer) { return (layer->filters / LANES + 1) * LANES + 1; }
INLINE i64 tile_sums(const Int8Layer* layer) { return DEPTH * sums_pitch(layer); }

// The patches, whose room then holds a team's interleaved columns, and the panel.
INLINE size_t columns_scratch(const Int8Layer* layer) { return 2 * in_whole_lines(patches_bytes(layer, TILE)); }

static void fill_panel(const Int8Layer* layer, const Input* patches, vec* panel) {
  const i64 pitch = layer->pitch, columns = columns_of(layer);
  int positions[TILE];  // In the order that a second interleaving undoes.
  for (int i = 0; i < TILE; i++) positions[interleaved_from(i / LANES, i % LANES)] = i;
  for (i64 column = 0; column < columns; column += INPUTS) {
    vec squares[DEPTH][LANES];
    for (int lane = 0; lane < LANES; lane++) {
      ivec x[DEPTH];
      UNROLL for (int i = 0; i < DEPTH; i++) x[i] =
          load_integers(patches + positions[lane * DEPTH + i] * pitch + column);
      interleave(x);
      UNROLL for (int i = 0; i < DEPTH; i++) squares[i][lane] = (vec)x[i];
    }
    // The columns come out interleaved too. The places allow for that.
    for (int i = 0; i < DEPTH; i++) transpose_square(panel + column + i * LANES, 1, squares[i], 1);
  }
}

typedef struct {
  const char* panel;
  ivec* interleaved;
  const int32_t *places, *first_sums, *output_rows;
  const int8_t* values;
  i64 steps, pitch;
  vec* sums;
} Slice;

INLINE void multiply_slice(const Slice* given, const bool gathers, const bool keeps) {
  const Slice slice = *given;
  ivec sums[SLICE][DEPTH];
  UNROLL for (int row = 0; row < SLICE; row++) {
    UNROLL for (int i = 0; i < DEPTH; i++) sums[row][i] = splat_integer(slice.first_sums[row]);
  }
  for (i64 step = 0; step < slice.steps; step++) {
    ivec x[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) {
      x[i] = gathers ? load_integers(slice.panel + slice.places[step * DEPTH + i])
                     : slice.interleaved[step * DEPTH + i];
    }
    if (gathers) interleave(x);
    UNROLL for (int i = 0; i < DEPTH * keeps; i++) slice.interleaved[step * DEPTH + i] = x[i];
    UNROLL for (int row = 0; row < SLICE; row++) {
      const ivec weights = load_one_lane(slice.values + (step * SLICE + row) * 4);
      UNROLL for (int i = 0; i < DEPTH; i++) sums[row][i] = add_products(sums[row][i], x[i], weights);
    }
  }
  UNROLL for (int row = 0; row < SLICE; row++) {
    UNROLL for (int i = 0; i < DEPTH; i++) {
      IN_REGISTER(sums[row][i]);  // Or GCC copies some of them in every step.
      slice.sums[i * slice.pitch + slice.output_rows[row]] = (vec)sums[row][i];
    }
  }
}

// AMX takes the interleaved columns as they are. A team's values are then [slices of 16][runs][16][64].
INLINE void multiply_slices_in_tiles(const Slice* given, i64 share) {
  const Slice slice = *given;
  for (i64 step = 0; step < slice.steps; step++) {
    ivec x[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; i++) x[i] = load_integers(slice.panel + slice.places[step * DEPTH + i]);
    interleave(x);
    UNROLL for (int i = 0; i < DEPTH; i++) slice.interleaved[step * DEPTH + i] = x[i];
  }
  for (i64 first = 0; first < share; first += 16) {
    ivec sums[16][4];
    ZERO_TILE(0);
    ZERO_TILE(1);
    ZERO_TILE(2);
    ZERO_TILE(3);
    for (i64 step = 0; step < slice.steps; step += TILE_STEPS) {
      const ivec* x = slice.interleaved + step * DEPTH;
      STREAM_TILE(4, slice.values + (first * slice.steps + 16 * step) * 4, 64);
      LOAD_TILE(5, x, sizeof sums[0]);
      MULTIPLY_TILES("su", 0, 4, 5);
      LOAD_TILE(6, x + 1, sizeof sums[0]);
      MULTIPLY_TILES("su", 1, 4, 6);
      LOAD_TILE(7, x + 2, sizeof sums[0]);
      MULTIPLY_TILES("su", 2, 4, 7);
      LOAD_TILE(5, x + 3, sizeof sums[0]);
      MULTIPLY_TILES("su", 3, 4, 5);
    }
    STORE_TILE(0, sums[0], sizeof sums[0]);
    STORE_TILE(1, sums[0] + 1, sizeof sums[0]);
    STORE_TILE(2, sums[0] + 2, sizeof sums[0]);
    STORE_TILE(3, sums[0] + 3, sizeof sums[0]);
    for (i64 row = first; row < first + 16; row++) {
      const ivec first_sum = splat_integer(slice.first_sums[row]);
      vec* to = slice.sums + slice.output_rows[row];
      UNROLL for (int i = 0; i < DEPTH; i++) to[i * slice.pitch] = (vec)((uvec)sums[row - first][i] + (uvec)first_sum);
    }
  }
}

// The units of work run [tile][group][team].
static void run_teams(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  const Int8Layer* layer = call->layer;
  char* patches = scratch(context, call->own_bytes);
  if (!patches) return;
  char* panel = patches + call->own_bytes / 2;
  const i64 teams = layer->groups * layer->teams, share = layer->share;
  if (layer->uses_tiles) claim_tiles();
  for (i64 unit = begin; unit < end;) {
    const i64 tile = unit / teams, group = unit % teams / layer->teams, first = call->first + tile * TILE;
    const i64 last = smaller(end, tile * teams + (group + 1) * layer->teams);
    fill_patches(call, group, first, smaller(TILE, positions_of(layer) - first), (Input*)patches);
    fill_panel(layer, (Input*)patches, (vec*)panel);
    for (i64 index = unit - tile * teams; unit < last; unit++, index++) {
      const i64 start = layer->starts[index];
      Slice slice = {
          .panel = panel,
          .interleaved = (ivec*)patches,
          .places = layer->places + start * DEPTH,
          .first_sums = layer->first_sums + index * share,
          .output_rows = layer->output_rows + index * share,
          .values = layer->values + start * share * 4,
          .steps = layer->starts[index + 1] - start,
          .pitch = sums_pitch(layer),
          .sums = call->sums + tile * tile_sums(layer),
      };
      if (HAS_TILES && layer->uses_tiles) {
        multiply_slices_in_tiles(&slice, share);
        continue;
      }
      if (share == SLICE)
        multiply_slice(&slice, true, false);
      else
        multiply_slice(&slice, true, true);
      for (i64 row = SLICE; row < share; row += SLICE) {
        slice.first_sums += SLICE, slice.output_rows += SLICE, slice.values += slice.steps * SLICE * 4;
        multiply_slice(&slice, false, false);
      }
    }
  }
  if (layer->uses_tiles) release_tiles();
}

// The units of work run [tile][stripe of filters].
static void write_tiles(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  const Int8Layer* layer = call->layer;
  const i64 stripes = divided_up(layer->filters, STRIPE);
  i64 y[TILE], residual[TILE];
  float scales[TILE] = {0};
  for (i64 tile = begin / stripes; tile * stripes < end; tile++) {
    const i64 first = call->first + tile * TILE, count = smaller(TILE, positions_of(layer) - first);
    const i64 first_filter = larger(begin - tile * stripes, 0) * STRIPE;
    const i64 end_filter = smaller((end - tile * stripes) * STRIPE, layer->filters);
    find_places(call, first, count, (Places){y, residual, scales});
    if (writes_along_channels(layer)) {
      for (i64 p = 0; p < count; p += LANES) {
        const Places places = {y + p, residual + p, scales + p};
        const vec* sums = call->sums + tile * tile_sums(layer) + p / LANES * sums_pitch(layer);
        const i64 positions = smaller(LANES, count - p);
        for (i64 filter = first_filter; filter < end_filter; filter += LANES) {
          vec square[LANES];
          if (filter + STRIPE < end_filter) fetch_lines(call, &places, positions, filter + STRIPE, 1);
          transpose_square(square, 1, sums + filter, 1);
          write_along_channels(call, square, 1, positions, smaller(LANES, end_filter - filter), filter, &places);
        }
      }
      continue;
    }
    for (i64 filter = first_filter; filter < end_filter; filter += STRIPE)
      for (i64 p = 0; p < count; p += LANES)
        write_along_positions(call, call->sums + tile * tile_sums(layer) + p / LANES * sums_pitch(layer) + filter, 1,
                              smaller(LANES, count - p), smaller(STRIPE, end_filter - filter), filter,
                              &(Places){y + p, residual + p, scales + p});
  }
}
