// Walks a layer tile by tile. For each block of channels it fills the panel, which stays in the L1 cache
// while many rows pass over it. Their sums wait in the L2 cache for the next block.
#pragma once

#include "output.h"
#include "product.h"
#include "threads.h"

typedef struct {
  const Layer* layer;
  const Operands* operands;
  Tile tile;
  vec *panel, *sums;
  i64* block_rows;
} Worker;

static bool equip(Worker* worker, Job* job) {
  const Layer* layer = worker->layer;
  i64 block_rows = layer->block_channels * layer->panel_rows;
  i64 slots = layer->chunks_at_once * layer->chunk_slices * layer->share;
  size_t panel = in_whole_lines(layer->copies * block_rows * layer->tile_vectors * sizeof(vec));
  size_t sources = in_whole_lines(layer->copies * layer->tile_vectors * sizeof(Source));
  size_t rows = in_whole_lines(block_rows * sizeof(i64));
  size_t sums = slots * layer->tile_rows * layer->tile_vectors * sizeof(vec);
  char* memory = scratch(job, panel + sources + rows + sums);
  if (!memory) return false;
  worker->panel = (vec*)memory;
  worker->tile.sources = (Source*)(memory + panel);
  worker->block_rows = (i64*)(memory + panel + sources);
  worker->sums = (vec*)(memory + panel + sources + rows);
  return true;
}

static void run_chunks(const Worker* worker, i64 group, i64 first_chunk, i64 end_chunk) {
  const Layer* layer = worker->layer;
  const Tile* tile = &worker->tile;
  i64 slots = layer->chunk_slices * layer->share, vectors = tile->rows * tile->vectors;
  i64 runs = layer->chunk_slices * (1 + layer->kinds);
  bool is_direct = tile->is_adjacent && layer->activation <= RELU6;
  for (i64 block = 0; block < layer->blocks; block++) {
    i64 channel = block * layer->block_channels;
    i64 channels = smaller(layer->block_channels, layer->channels - channel);
    i64 offset = (group * layer->channels + channel) * layer->x.channel;
    Block input = {worker->operands->x + offset, layer->x_span - offset, channels, worker->block_rows,
                   channels * layer->panel_rows};
    fill_panel(layer, tile, input, worker->panel);

    bool is_last = block == layer->blocks - 1;
    for (i64 chunk = first_chunk; chunk < end_chunk; chunk++) {
      i64 index = (group * layer->blocks + block) * layer->chunks + chunk;
      const i64* start = layer->starts + 2 * index;
      Pass pass = {
          .layer = layer,
          .operands = worker->operands,
          .entries = {worker->panel, layer->places + start[0], layer->values + start[1]},
          .runs = layer->runs + index * runs,
          .runs_end = layer->runs + (index + 1) * runs,
          .sums = worker->sums + (layer->blocks > 1 ? chunk - first_chunk : 0) * slots * vectors,
          .pitch = vectors,
          .is_first = block == 0,
          .writes_output = is_last && is_direct,
          .output_rows = layer->output_rows + (group * layer->chunks + chunk) * slots,
          .mask = (1 << tile->lanes) - 1,
          .y_firsts = tile->y_firsts,
          .residual_firsts = tile->residual_firsts,
      };
      multiply_tile(pass, vectors);
      if (is_last && !is_direct)
        write_output(&(Summed){layer, worker->operands, tile, pass.sums, vectors, pass.output_rows}, slots);
    }
  }
}

// The units of work run [row tile][line tile][group][chunk].
static void run_tiles(i64 begin, i64 end, void* context) {
  Job* job = context;
  const Layer* layer = job->plan;
  Worker worker;
  worker.layer = layer, worker.operands = &job->operands;
  if (!equip(&worker, job)) return;
  bool has_residual = job->operands.residual;
  for (i64 unit = begin, line_tile = -1, row_tile = -1; unit < end;) {
    i64 chunk = unit % layer->chunks, group = unit / layer->chunks % layer->groups;
    i64 tile = unit / layer->chunks / layer->groups;
    bool moves_along = tile % layer->line_tiles != line_tile, moves_down = tile / layer->line_tiles != row_tile;
    line_tile = tile % layer->line_tiles, row_tile = tile / layer->line_tiles;
    if (moves_along) place_along_line(layer, line_tile, has_residual, &worker.tile);
    if (moves_along || moves_down) place_along_rows(layer, row_tile, has_residual, &worker.tile);
    if (moves_down) find_block_rows(layer, &worker.tile, worker.block_rows);
    i64 count = smaller(layer->chunks_at_once, smaller(layer->chunks - chunk, end - unit));
    run_chunks(&worker, group, chunk, chunk + count);
    unit += count;
  }
}
