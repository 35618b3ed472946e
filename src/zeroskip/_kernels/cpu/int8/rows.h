// A product with rows of the weight in the lanes. A team is two vectors of adjacent rows.
//
// In a step each row multiplies DEPTH inputs. With `places`, it picks them out of a window of 16 bytes of the
// patch, by one shuffle of bytes, so a row takes only the steps that its nonzeros fill. Without, all take the next ones.
// A step's values are INPUTS bytes for each vector, then any picks: the first vector's in the low nibbles.
// A 2:4 weight has a smaller form, in quads.h.
#pragma once

#include "output.h"
#include "quads.h"
#include "tiles.h"

enum { TEAM = 2 * LANES, MOST_POSITIONS = REGISTERS == 32 ? 12 : 4 };

INLINE i64 step_bytes(bool picks) { return 2 * INPUTS + (picks ? VECTOR_BYTES : 0); }

typedef struct {
  const int8_t* values;
  const int32_t *places, *first_sums;
  i64 steps, pitch;    // In bytes.
  const char* ahead;   // Inside a model the weight comes from memory, so tiles take turns to fetch the next team.
  i64 ahead_step, plane_bytes;
} Team;

INLINE void multiply_positions(Team* team, const char* patches, vec* to, const int count, const bool picks) {
  const i64 pitch = team->pitch, steps = team->steps, ahead_step = team->ahead_step;
  const int8_t* values = team->values;
  const int32_t* places = team->places;
  const char* ahead = team->ahead;
  i64 offsets[4] = {0, pitch, 2 * pitch, 3 * pitch};  // One register then addresses three patches.
  OPAQUE(offsets[2]);
  OPAQUE(offsets[3]);
  ivec sums[2 * MOST_POSITIONS];
  UNROLL for (int i = 0; i < count; i++) {
    sums[2 * i] = load_integers(team->first_sums), sums[2 * i + 1] = load_integers(team->first_sums + LANES);
  }
  for (i64 step = 0; step < steps; step++, values += step_bytes(picks), ahead += ahead_step) {
    ivec low = load_factors(values), high = load_factors(values + INPUTS), low_picks, high_picks;
    if (picks) {
      const ivec both = load_integers(values + 2 * INPUTS);
      low_picks = both & 0x0f0f0f0f, high_picks = both >> 4 & 0x0f0f0f0f;
    }
    __builtin_prefetch(ahead, 0, 2);
    const char* three = patches + (picks ? places[step] : 4 * step);
    UNROLL for (int p = 0; p < count; p++) {
      if (p % 3 == 0) {
        three += p ? offsets[3] : 0;
        OPAQUE(three);
      }
      const char* from = three + offsets[p % 3];
      const ivec x = picks ? load_window(from) : load_one_lane(from);
      sums[2 * p] = add_products(sums[2 * p], picks ? pick(x, low_picks) : x, low);
      sums[2 * p + 1] = add_products(sums[2 * p + 1], picks ? pick(x, high_picks) : x, high);
    }
  }
  team->ahead = ahead;
  UNROLL for (int i = 0; i < count; i++) to[2 * i] = (vec)sums[2 * i], to[2 * i + 1] = (vec)sums[2 * i + 1];
}

INLINE void multiply_quads(const Team* team, const char* patches, vec* to, const int count) {
  const i64 pitch = team->pitch, plane_bytes = team->plane_bytes;
  i64 offsets[4] = {0, pitch, 2 * pitch, 3 * pitch};
  OPAQUE(offsets[2]);
  OPAQUE(offsets[3]);
  ivec sums[2 * MOST_POSITIONS];
  UNROLL for (int i = 0; i < 2 * count; i++) sums[i] = load_integers(team->first_sums + i % 2 * LANES);
  const int8_t *values = team->values, *end = values + team->steps * VECTOR_BYTES;
  for (; values < end; values += VECTOR_BYTES, patches += QUAD_COLUMNS * sizeof(Input)) {
    UNROLL for (int i = 0; i < 5; i++) if (count < MOST_POSITIONS) fetch_ahead(values + i * plane_bytes);
    UNROLL for (int half = 0; half < 2; half++) {
      const Quads low = load_quads(values, plane_bytes, half, 0), high = load_quads(values, plane_bytes, half, 1);
      const char* three = patches + (DEPTH == 2 ? 16 * half : 0);
      UNROLL for (int p = 0; p < count; p++) {
        if (p % 3 == 0) {
          three += p ? offsets[3] : 0;
          OPAQUE(three);
        }
        const ivec window = load_window(three + offsets[p % 3]);
        sums[2 * p] = add_quads(sums[2 * p], window, low), sums[2 * p + 1] = add_quads(sums[2 * p + 1], window, high);
      }
    }
  }
  UNROLL for (int i = 0; i < 2 * count; i++) to[i] = (vec)sums[i];
}

// Winograd's inner product, for a dense weight and inputs of 16 bits. Two steps share one multiply, since
//
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
//
// and a core has more adders than multipliers. The last term is in `first_sums`, and the other follows each patch.
enum { PAIRS_STEPS = DEPTH == 2 };

static void append_own_products(Input* patches, i64 count, i64 pitch, i64 columns) {
  for (Input* patch = patches; patch < patches + count * pitch; patch += pitch) {
    ivec sums = {0};
    for (i64 i = 0; i < columns; i += INPUTS)
      sums = add_products(sums, load_integers(patch + i), load_integers(patch + i + DEPTH));
    uint32_t total = 0;
    UNROLL for (int lane = 0; lane < LANES; lane += 2) total += sums[lane];
    *(loose_int*)(patch + divided_up(columns, 2 * DEPTH) * 2 * DEPTH) = -total;
  }
}

INLINE ivec add_pair_of_products(ivec sums, ivec x0, ivec x1, ivec w0, ivec w1) {
#ifdef HAS_AVX  // The compiler would spill.
  ivec first, second;
  __asm__("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpmaddwd %1, %2, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(first), "=&v"(second)
          : "v"(x0), "v"(x1), "v"(w0), "v"(w1));
  return sums;
#else
  return add_products(sums, (ivec)((factors)x0 + (factors)w1), (ivec)((factors)x1 + (factors)w0));
#endif
}

INLINE void multiply_in_pairs(Team* team, const char* patches, vec* to, const int count) {
  const i64 pitch = team->pitch, steps = team->steps, ahead_step = 2 * team->ahead_step;
  const int8_t* values = team->values;
  const char* ahead = team->ahead;
  ivec sums[2 * MOST_POSITIONS];
  UNROLL for (int i = 0; i < 2 * count; i++) {
    const uvec own = (uvec)load_one_lane(patches + i / 2 * pitch + 4 * steps);
    sums[i] = (ivec)(own + (uvec)load_integers(team->first_sums + i % 2 * LANES));
  }
  for (const char* end = patches + 4 * steps; patches < end; patches += 8, values += 4 * INPUTS, ahead += ahead_step) {
    ivec w[4];
    UNROLL for (int i = 0; i < 4; i++) w[i] = load_factors(values + i * INPUTS);
    __builtin_prefetch(ahead, 0, 2);
    if (4 * INPUTS > CACHE_LINE) __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
    UNROLL for (int p = 0; p < count; p++) {
      const ivec x0 = load_one_lane(patches + p * pitch), x1 = load_one_lane(patches + p * pitch + 4);
      UNROLL for (int i = 0; i < 2; i++)
        sums[2 * p + i] = add_pair_of_products(sums[2 * p + i], x0, x1, w[i], w[2 + i]);
    }
  }
  team->ahead = ahead;
  UNROLL for (int i = 0; i < 2 * count; i++) to[i] = (vec)sums[i];
}

// One position times a dense weight waits for memory, so it reads several teams at once, which lie far apart.
INLINE void multiply_streams(const Int8Layer* layer, const i64 teams[STREAMS], const char* patch, vec* to) {
  const i64 steps = layer->starts[1];
  const uvec own = PAIRS_STEPS ? (uvec)load_one_lane(patch + 4 * steps) : (uvec){0};
  const int8_t* values[STREAMS];
  ivec sums[2 * STREAMS];
  UNROLL for (int i = 0; i < 2 * STREAMS; i++) {
    values[i / 2] = layer->values + teams[i / 2] * steps * step_bytes(false);
    sums[i] = (ivec)(own + (uvec)load_integers(layer->first_sums + teams[i / 2] * TEAM + i % 2 * LANES));
  }
  for (i64 step = 0; step < steps; step += 1 + PAIRS_STEPS) {
    const ivec x0 = load_one_lane(patch + 4 * step), x1 = load_one_lane(patch + 4 * step + 4);
    UNROLL for (int i = 0; i < 2 * STREAMS; i++) {
      const int8_t* from = values[i / 2] + step * step_bytes(false) + i % 2 * INPUTS;
      sums[i] = PAIRS_STEPS ? add_pair_of_products(sums[i], x0, x1, load_factors(from), load_factors(from + 2 * INPUTS))
                            : add_products(sums[i], x0, load_factors(from));
    }
  }
  UNROLL for (int i = 0; i < 2 * STREAMS; i++) to[i] = (vec)sums[i];
}

// Takes as many of `left` positions as one tile holds, and returns how many.
OUT_OF_LINE i64 multiply_tile(Team* team, const char* patches, vec* sums, i64 left) {
#define IF_LEFT(count)                                          \
  if (count <= MOST_POSITIONS && left >= count) {               \
    if (team->plane_bytes)                                      \
      multiply_quads(team, patches, sums, count);               \
    else if (team->places)                                      \
      multiply_positions(team, patches, sums, count, true);     \
    else if (PAIRS_STEPS)                                       \
      multiply_in_pairs(team, patches, sums, count);            \
    else                                                        \
      multiply_positions(team, patches, sums, count, false);    \
    return count;                                               \
  }
  IF_LEFT(12) IF_LEFT(8) IF_LEFT(4) IF_LEFT(2) IF_LEFT(1)
  return 0;
}

// The outputs of one team at some positions.
typedef struct {
  const Call* call;
  vec* sums;
  Places places;
  i64 positions, filter, filters;
} Outputs;

// Of 16 positions, or of 32. A dense team's values are the rows of its two tiles in turns.
// Meanwhile it fetches the lines of `fetched` outputs, a few at a time so that none waits for a buffer.
INLINE void multiply_in_tiles(Team* team, const char* patches, const Outputs* outputs, i64 fetched,
                              const bool is_double) {
  const i64 pitch = team->pitch, ahead_step = TILE_STEPS * team->ahead_step, turns = team->steps / TILE_STEPS;
  const i64 at_once = turns >= 8 ? 4 : turns >= 4 ? 8 : turns >= 2 ? 16 : 32;
  vec* sums = outputs->sums;
  LOAD_TILE(0, team->first_sums, 0);
  LOAD_TILE(1, team->first_sums + LANES, 0);
  if (is_double) LOAD_TILE(2, team->first_sums, 0);
  if (is_double) LOAD_TILE(3, team->first_sums + LANES, 0);
  for (i64 step = 0, p = 0; step < turns * TILE_STEPS; step += TILE_STEPS, p += at_once) {
    const int8_t* values = team->values + step * 2 * INPUTS;
    STREAM_TILE(4, patches + 4 * step, pitch);
    LOAD_TILE(6, values, 2 * INPUTS);
    MULTIPLY_TILES("us", 0, 4, 6);
    LOAD_TILE(7, values + INPUTS, 2 * INPUTS);
    MULTIPLY_TILES("us", 1, 4, 7);
    if (is_double) STREAM_TILE(5, patches + 16 * pitch + 4 * step, pitch);
    if (is_double) MULTIPLY_TILES("us", 2, 5, 6);
    if (is_double) MULTIPLY_TILES("us", 3, 5, 7);
    if (p < fetched)
      fetch_lines(outputs->call, PLACES_FROM(outputs->places, p), smaller(at_once, fetched - p), outputs->filter, TEAM);
    for (i64 done = 0; done < ahead_step; done += CACHE_LINE) __builtin_prefetch(team->ahead + done, 0, 2);
    team->ahead += ahead_step;
  }
  STORE_TILE(0, sums, 2 * sizeof(vec));
  STORE_TILE(1, sums + 1, 2 * sizeof(vec));
  if (is_double) STORE_TILE(2, sums + 32, 2 * sizeof(vec));
  if (is_double) STORE_TILE(3, sums + 33, 2 * sizeof(vec));
}

// Of up to 32 positions.
static void multiply_team(Team* team, const char* patches, const Outputs* outputs, bool fetches) {
  const i64 count = outputs->positions, fetched = fetches ? count : 0;
  if (!HAS_TILES || !outputs->call->layer->uses_tiles) {
    fetch_lines(outputs->call, &outputs->places, fetched, outputs->filter, TEAM);
    for (i64 p = 0; p < count;) p += multiply_tile(team, patches + p * team->pitch, outputs->sums + 2 * p, count - p);
  } else if (count > 16) {
    multiply_in_tiles(team, patches, outputs, fetched, true);
  } else {
    multiply_in_tiles(team, patches, outputs, fetched, false);
  }
}
