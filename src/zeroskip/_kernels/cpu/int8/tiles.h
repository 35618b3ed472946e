// AMX: eight registers of 16 rows of 64 bytes. Four hold a square of sums, and two each of the operands.
#pragma once

#include "integers.h"

enum { TILE_STEPS = 16 };

#ifdef __AMX_INT8__
enum { HAS_TILES = true };

INLINE void claim_tiles(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } __attribute__((aligned(64))) shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void release_tiles(void) { __asm__ volatile("tilerelease"); }

#define TILE_MOVE(text, at, pitch) __asm__ volatile(text : : "r"(at), "r"((i64)(pitch)) : "memory")
#define LOAD_TILE(tile, from, pitch) TILE_MOVE("tileloadd (%0,%1,1), %%tmm" #tile, from, pitch)
// For what is read once, and should not push the other operand out of L1.
#define STREAM_TILE(tile, from, pitch) TILE_MOVE("tileloaddt1 (%0,%1,1), %%tmm" #tile, from, pitch)
#define STORE_TILE(tile, to, pitch) TILE_MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", to, pitch)
#define ZERO_TILE(tile) __asm__ volatile("tilezero %tmm" #tile)
// `signs` has a letter for each operand: "us" or "su".
#define MULTIPLY_TILES(signs, sums, a, b) __asm__ volatile("tdpb" signs "d %tmm" #b ", %tmm" #a ", %tmm" #sums)
#else
enum { HAS_TILES = false };

INLINE void claim_tiles(void) {}
INLINE void release_tiles(void) {}

#define LOAD_TILE(tile, from, pitch) (void)(from)
#define STREAM_TILE LOAD_TILE
#define STORE_TILE LOAD_TILE
#define ZERO_TILE(tile) (void)0
#define MULTIPLY_TILES(signs, sums, a, b) (void)0
#endif
