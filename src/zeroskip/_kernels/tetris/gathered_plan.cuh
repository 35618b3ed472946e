// The arguments of gathered.cu, and the shares of its blocks and warps.
#pragma once
#include "hopper.cuh"
#include "layer.cuh"
#include "warp.cuh"

constexpr int THREADS = 256, SPLITS = THREADS / 32 / (ROW_WARPS * COLUMN_WARPS), FILTERS = 16 * ROW_TILES * ROW_WARPS;
constexpr int PATCHES = 8, PIXELS = PATCH_HEIGHT * PATCH_WIDTH, COLUMN_TILES = (PIXELS + COLUMN_WARPS - 1) / COLUMN_WARPS;

// Written by gathered.py. Every tensor has fewer than 2^31 elements.
struct Arguments {
  Operands operands;
  const uint4* steps_at;  // [groups, row_tiles, parts, steps], where a part is one stage of one block of a cluster
  Layer layer;
  int group_filters, row_tiles;
  int stages, stage_channels, steps;
  int row_unit, column_unit;                // input pixels from one cell to the next
  int row_cells, column_cells;              // cells from one output pixel to the next
  int plane_cells, plane_pitch, plane_gap;  // A plane is one channel, and a gap follows every 8.
  int zeros_at, resident_at;                // in cells
  int loaders, channels_run_fastest;        // Threads that share out the channels of a cell, and whether they are neighbours.
  int stores_runs;
  Divisor by_filter_blocks, by_tiles, by_patches_across, by_patches_fastest, by_plane_width, by_loaders_fastest;
};

struct Block {
  int rank, filter_block, first_patch, group;
};

INLINE Block block_of(const Arguments& a) {
  const Quotient filters = a.by_filter_blocks.divide(blockIdx.x / CLUSTER), tile = a.by_tiles.divide(filters.whole);
  return {int(blockIdx.x % CLUSTER), filters.rest, tile.rest * PATCHES, tile.whole};
}

struct Warp {
  int row, pixel, split;
};

INLINE Warp this_warp() {
  const u32 warp = warp_index();
  return {int(warp % ROW_WARPS), int(warp / ROW_WARPS % COLUMN_WARPS * COLUMN_TILES), int(warp / (ROW_WARPS * COLUMN_WARPS))};
}

// A patch's first output. Past the last patch, its sample or its row lies outside y.
INLINE Position corner_of(const Arguments& a, int patch) {
  const Quotient split = a.by_patches_fastest.divide(patch);
  const Quotient place = a.by_patches_across.divide(a.layer.batch_runs_fastest ? split.whole : split.rest);
  return {a.layer.batch_runs_fastest ? split.rest : split.whole, place.whole * PATCH_HEIGHT, place.rest * PATCH_WIDTH};
}
