// The tiles, stages and patches of pipelined.cu.
#pragma once
#include "groups.cuh"
#include "tma.cuh"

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

// In eight bits a consumer has operands in registers too. If it is short of them, the producer gives up some.
constexpr int EVEN_REGISTERS = 512 / ((CONSUMERS + 1) * BLOCKS) / 8 * 8, ALL_REGISTERS = EVEN_REGISTERS * (CONSUMERS + 1);
constexpr bool MOVES_REGISTERS = IN_BYTES && EVEN_REGISTERS < WIDTH * LENGTH / 128 + 48;
constexpr int CONSUMER_REGISTERS = (ALL_REGISTERS - (EVEN_REGISTERS > 128 ? 72 : 56)) / CONSUMERS / 8 * 8;
constexpr int PRODUCER_REGISTERS = ALL_REGISTERS - CONSUMERS * CONSUMER_REGISTERS;

INLINE void await_stage(u32 barrier, u32 parity) { (MOVES_REGISTERS ? barrier_wait_or_fault : barrier_wait)(barrier, parity); }

// A consumer warp.
struct Member {
  int warp, team, row_team, column_team;
  char* patch;  // its team's
};
