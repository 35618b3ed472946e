// The tiles, stages and patches of pipelined.cu.
#pragma once
#include "groups.cuh"
#include "tma.cuh"

struct TiledArguments : Arguments {
  i64 are_tokens;      // so that there are no windows to work out
  int splits_sectors;  // whether some runs of x may start in the middle of 32 bytes
  int stages;
  int tile_positions;  // at most OUT_TILE
  int strips;          // tiles of one group
  int samples;         // of y. x may have more, to fill its runs.
  int unit;            // adjacent, aligned elements in the rows of y and the residual: 8, 2 or 1
};

constexpr int ROW_TEAMS = LENGTH > 64 && !IN_BYTES ? 2 : 1, CONSUMERS = ROW_TEAMS * COLUMN_TEAMS, TILE = WIDTH * COLUMN_TEAMS;
constexpr int CORNERS = POOLS ? 4 : 1, OUT_WIDTH = WIDTH / CORNERS, OUT_TILE = TILE / CORNERS;

// A stage has its rows of x in swizzled panels, and then its weights.
constexpr int PANEL_BYTES = DEPTH * 128, X_BYTES = DEPTH * TILE * sizeof(XElement);
constexpr int STAGE_BYTES = X_BYTES + (IN_BYTES ? DEPTH * LENGTH : ROW_TEAMS * PANEL_BYTES);
static_assert(X_BYTES % PANEL_BYTES == 0);

// A team's patch has its rows of y. WARP_ROWS of them are loaded and stored by each of its first warps.
constexpr int TEAM_ROWS = LENGTH / ROW_TEAMS, WARP_ROWS = TEAM_ROWS > 64 ? 32 : 16;
template <typename T>
constexpr int PATCH_PITCH = WIDTH * sizeof(T) + 16;  // The padding spreads eight rows over all banks.
// The result takes the residual's place, unless their elements differ in size.
constexpr int RESIDUAL_AT = sizeof(ResidualElement) == sizeof(YElement) ? 0 : TEAM_ROWS * PATCH_PITCH<YElement>;
constexpr int TERMS_AT = RESIDUAL_AT + TEAM_ROWS * PATCH_PITCH<ResidualElement>;
constexpr int PATCH_BYTES = TERMS_AT + (IN_BYTES ? 16 * TEAM_ROWS : 0);

// If a consumer is short of registers, the producer gives up some. In eight bits it has operands in them too.
constexpr int EVEN_REGISTERS = 512 / ((CONSUMERS + 1) * BLOCKS) / 8 * 8, ALL_REGISTERS = EVEN_REGISTERS * (CONSUMERS + 1);
constexpr bool MOVES_REGISTERS = EVEN_REGISTERS < (IN_BYTES ? WIDTH * LENGTH / 128 + 48 : WIDTH / 2 + (SMOOTH_ACTIVATION ? 48 : 40));
constexpr int CONSUMER_REGISTERS = (ALL_REGISTERS - (EVEN_REGISTERS > (IN_BYTES ? 128 : 120) ? 72 : 56)) / CONSUMERS / 8 * 8;
constexpr int PRODUCER_REGISTERS = ALL_REGISTERS - CONSUMERS * CONSUMER_REGISTERS;

INLINE void await_stage(u32 barrier, u32 parity) { (MOVES_REGISTERS ? barrier_wait_or_fault : barrier_wait)(barrier, parity); }

// The ring, and a place in it. A stage's two barriers lie in the padding of a row of the first patch: on their own they
// would leave some configurations a stage short.
struct Stages {
  u32 first, barriers, count, stage = 0, parity = 0;
  __device__ u32 address() const { return first + stage * STAGE_BYTES; }
  __device__ u32 full() const { return barriers + stage * PATCH_PITCH<YElement>; }
  __device__ u32 empty() const { return full() + 8; }
  __device__ void advance() {
    if (++stage == count) stage = 0, parity ^= 1;
  }
};

// A consumer warp.
struct Member {
  int warp, team, row_team, column_team;
  char* patch;  // its team's
};

struct Tile {
  int group;
  u32 start;
  bool exists;
};

INLINE Tile tile_in_round(const TiledArguments& a, u32 round) {
  const Quotient strip = a.by_groups.divide(number_in_round(round));
  return {strip.rest, (u32)strip.whole * a.tile_positions, strip.whole < a.strips};
}

INLINE u32 end_of(const TiledArguments& a, const Tile& tile) { return min(tile.start + a.tile_positions, a.layer.positions); }

// A span that is still on its way, a word in each of three lanes. A load that all lanes agree on is waited for at once.
struct Bounds {
  int word;
  __device__ Span span() const {
    const int first = __shfl_sync(ALL_LANES, word, 0);
    return {first, __shfl_sync(ALL_LANES, word, 1) - first, __shfl_sync(ALL_LANES, word, 2)};
  }
};

INLINE Bounds bounds_of(const Arguments& a, int group) {
  const int* table = threadIdx.x % 32 == 0 ? a.first : threadIdx.x % 32 == 1 ? a.last : a.first_channel;
  return {table ? __ldg(table + group) : 0};
}

// An empty group still takes a step.
INLINE int steps_of(const Span& span) { return max(1, (span.count + DEPTH - 1) / DEPTH); }

// The row of y that a lane looks after, or -1.
INLINE int row_of(const Arguments& a, const Member& own, const Tile& tile) {
  const int slot = own.row_team * TEAM_ROWS + own.warp * WARP_ROWS + threadIdx.x % WARP_ROWS;
  return slot < LENGTH ? __ldg(a.rows + tile.group * LENGTH + slot) : -1;
}
