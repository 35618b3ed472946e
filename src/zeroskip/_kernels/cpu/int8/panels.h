// Leads the teams of rows.h over one panel of patches after another, and writes their outputs.
#pragma once

#include "nonzeros.h"
#include "rows.h"

static void write_team(const Outputs* own) {
  for (i64 done = 0; done < own->filters; done += LANES)
    write_along_channels(own->call, own->sums + done / LANES, 2, own->positions, smaller(LANES, own->filters - done),
                         own->filter + done, &own->places);
}

// Their sums must have whole squares of LANES positions to read.
static void write_team_transposed(const Outputs* own) {
  for (i64 done = 0; done < own->filters; done += LANES) {
    for (i64 p = 0; p < own->positions; p += LANES) {
      vec square[LANES];
      transpose_square(square, 1, own->sums + 2 * p + done / LANES, 2);
      write_along_positions(own->call, square, 1, smaller(LANES, own->positions - p),
                            smaller(LANES, own->filters - done), own->filter + done, PLACES_FROM(own->places, p));
    }
  }
}

INLINE Outputs outputs_of(const Call* call, i64 team, vec* sums, Places places, i64 positions) {
  const Int8Layer* layer = call->layer;
  const i64 group_filters = layer->filters / layer->groups, within = team % layer->teams * TEAM;
  const i64 filter = team / layer->teams * group_filters + within;
  return (Outputs){call, sums, places, positions, filter, smaller(TEAM, group_filters - within)};
}

enum { LISTED_POSITIONS = 64 };

INLINE size_t panel_sums_bytes(const Int8Layer* layer) {
  return 2 * larger(layer->panel_positions + LANES, MOST_TEAMS * LISTED_POSITIONS) * sizeof(vec);
}

INLINE size_t lengths_bytes(const Int8Layer* layer) {
  return layer->panel_positions * divided_up(columns_of(layer), DEPTH * BLOCK_STEPS);
}

INLINE size_t rows_scratch(const Int8Layer* layer) {
  const i64 count = layer->panel_positions;
  return in_whole_lines(patches_bytes(layer, count)) + in_whole_lines(panel_sums_bytes(layer)) + places_bytes(count) +
         in_whole_lines(lengths_bytes(layer));
}

static void run_team(const Call* call, i64 index, const char* patches, i64 count, Places places, vec* sums) {
  const Int8Layer* layer = call->layer;
  const Outputs all = outputs_of(call, index, sums, places, count);
  const i64 start = layer->starts[index], steps = layer->starts[index + 1] - start;
  const i64 size = layer->plane_bytes ? VECTOR_BYTES : step_bytes(layer->places);
  const i64 tiles = divided_up(count, layer->uses_tiles ? 32 : MOST_POSITIONS);
  Team team = {
      .values = layer->values + start * size,
      .places = layer->places ? layer->places + start : NULL,
      .first_sums = layer->first_sums + index * TEAM,
      .steps = steps,
      .pitch = layer->pitch * sizeof(Input),
      .ahead = (const char*)layer->values + (tiles > 1 ? start + steps : start + 16) * size,
      .ahead_step = divided_up(size, tiles),
      .plane_bytes = layer->plane_bytes,
  };
  const i64 at_once = MOST_POSITIONS == 12 && !layer->uses_tiles ? 24 : 32;
  const bool along_channels = writes_along_channels(layer);
  Outputs waiting = {0};  // They are written one turn late, when their lines have come.
  for (i64 p = 0; p < count; p += at_once) {
    vec* own = !along_channels ? sums + 2 * p : waiting.sums == sums ? sums + 2 * at_once : sums;
    const Outputs outputs = {call, own, *PLACES_FROM(places, p), smaller(at_once, count - p), all.filter, all.filters};
    multiply_team(&team, patches + p * team.pitch, &outputs, along_channels);
    write_team(&waiting);
    if (along_channels) waiting = outputs;
  }
  write_team(&waiting);
  if (!along_channels) write_team_transposed(&all);
}

INLINE void write_at_one_position(const Call* call, i64 team, const vec* sums, Places places) {
  const Int8Layer* layer = call->layer;
  const i64 y = layer->y.channel, residual = layer->residual.channel;
  for (i64 filter = team * TEAM; filter < smaller(layer->filters, (team + 1) * TEAM); filter += LANES, sums++) {
    const i64 count = smaller(LANES, layer->filters - filter);
    const Lines lines = {
        sums, 0, filter, places, evenly(count, filter * y, y), evenly(count, filter * residual, residual)};
    write_some(call, lines, 0, 1, true, false);
  }
}

// Some teams of a dense or 2:4 weight without groups. Each takes so little time that `run_team` would add a third.
OUT_OF_LINE void run_one_position(const Call* call, i64 begin, i64 count, const char* patch, Places places) {
  const Int8Layer* layer = call->layer;
  const i64 steps = layer->starts[1], length = divided_up(count, STREAMS);
  vec sums[2 * STREAMS];
  for (i64 index = begin; layer->plane_bytes && index < begin + count; index++) {
    const Team team = {.values = layer->values + index * steps * VECTOR_BYTES,
                       .first_sums = layer->first_sums + index * TEAM,
                       .steps = steps,
                       .plane_bytes = layer->plane_bytes};
    multiply_quads(&team, patch, sums, 1);
    write_at_one_position(call, index, sums, places);
  }
  for (i64 first = 0; !layer->plane_bytes && first < length; first++) {
    i64 teams[STREAMS];
    UNROLL for (int i = 0; i < STREAMS; i++) teams[i] = begin + smaller(first + i * length, count - 1);
    multiply_streams(layer, teams, patch, sums);
    for (int i = 0; i < STREAMS && first + i * length < count; i++)
      write_at_one_position(call, teams[i], sums + 2 * i, places);
  }
}

#ifdef SKIPS_INPUTS
static void run_listed_teams(const Call* call, i64 index, i64 teams, const Input* patches, const uint8_t* lengths,
                             i64 count, Places places, vec* sums) {
  const Int8Layer* layer = call->layer;
  const i64 start = layer->starts[index], steps = layer->starts[index + 1] - start;
  const bool along_channels = writes_along_channels(layer);
  for (i64 p = 0; p < count; p += LISTED_POSITIONS) {
    const i64 positions = smaller(LISTED_POSITIONS, count - p);
    const Outputs first = outputs_of(call, index, sums, *PLACES_FROM(places, p), positions);
    if (along_channels) fetch_lines(call, &first.places, positions, first.filter, MOST_TEAMS * TEAM);
    const Lists lists = {
        patches + p * layer->pitch, lengths + p, layer->values + start * step_bytes(false), layer->pitch, count, steps};
    multiply_lists(lists, positions, teams, sums, 2 * LISTED_POSITIONS);
    for (i64 t = 0; t < teams; t++) {
      const Outputs own = outputs_of(call, index + t, sums + t * 2 * LISTED_POSITIONS, first.places, positions);
      (along_channels ? write_team : write_team_transposed)(&own);
    }
  }
}
#endif

// Returns whether the patches have become lists.
static bool prepare_patches(const Call* call, i64 group, i64 first, i64 count, Input* patches, uint8_t* lengths) {
  const i64 pitch = call->layer->pitch, columns = columns_of(call->layer);
  fill_patches(call, group, first, count, patches);
  if (DEPTH == 2 && call->layer->plane_bytes) append_complements(patches, count, pitch, columns);
  if (!PAIRS_STEPS || call->layer->places || call->layer->plane_bytes) return false;
  for (i64 p = 0; p < count; p++) pad_run(patches + p * pitch + columns, 1);
#ifdef SKIPS_INPUTS
  const bool is_wide = call->layer->teams >= MOST_TEAMS && columns >= 64;
  if (is_wide && suits_lists(patches, count, pitch, columns)) {
    list_nonzeros(patches, count, pitch, columns, lengths);
    return true;
  }
#endif
  append_own_products(patches, count, pitch, columns);
  return false;
}

// The units of work run [panel][group][team]. A panel's patches stay in a cache while the teams pass over them.
static void run_blocks(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  const Int8Layer* layer = call->layer;
  char* memory = scratch(context, call->own_bytes);
  if (!memory) return;
  char* patches = carve(&memory, patches_bytes(layer, layer->panel_positions));
  vec* sums = carve(&memory, panel_sums_bytes(layer));
  const Places places = carve_places(&memory, layer->panel_positions);
  uint8_t* lengths = carve(&memory, lengths_bytes(layer));
  const i64 teams = layer->groups * layer->teams;
  bool is_listed = false;
  if (layer->uses_tiles) claim_tiles();
  for (i64 unit = begin, taken; unit < end; unit += taken) {
    const i64 index = unit % teams, first = unit / teams * layer->panel_positions;
    const i64 count = smaller(layer->panel_positions, positions_of(layer) - first);
    if (unit == begin || index == 0) find_places(call, first, count, places);
    if (unit == begin || index % layer->teams == 0)
      is_listed = prepare_patches(call, index / layer->teams, first, count, (Input*)patches, lengths);
    const i64 left = smaller(end - unit, layer->teams - index % layer->teams);
    const bool is_one = !is_listed && count == 1 && layer->groups == 1 && !layer->places;
    taken = is_listed ? smaller(MOST_TEAMS, left) : is_one ? left : 1;
    if (is_one) run_one_position(call, index, left, patches, places);
    if (!is_listed && !is_one) run_team(call, index, patches, count, places, sums);
#ifdef SKIPS_INPUTS
    if (is_listed) run_listed_teams(call, index, taken, (Input*)patches, lengths, count, places, sums);
#endif
  }
  if (layer->uses_tiles) release_tiles();
}
