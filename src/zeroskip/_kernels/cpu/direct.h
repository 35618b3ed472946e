// A dense convolution with filters in the lanes. It writes channels-last and reads any layout in place.
#pragma once

#include "activation.h"
#include "threads.h"

// The sums of a tile: this many positions, times two vectors of filters.
enum { POSITIONS = 6, SUMS = 2 * POSITIONS };
// A weight too large for L2 meets this many tiles at a time, one block of filters after another.
enum { MOST_TILES = 10, LARGE_WEIGHT_BYTES = 1 << 18 };

// Input k of position p is x[p][offsets[k]].
typedef struct {
  const float* x[POSITIONS];
  const i64* offsets;
  i64 y[POSITIONS], residual[POSITIONS];
} Patches;

INLINE i64 depth_of(const ChannelsLast* layer) {
  return layer->filter_height * layer->filter_width * layer->channels;
}

INLINE i64 positions_of(const ChannelsLast* layer) {
  return layer->batch * layer->output_height * layer->output_width;
}

// For the block of filters from `next` on. Meanwhile it fetches `step` bytes for each input, from `ahead` on.
INLINE void multiply_patches(const ChannelsLast* layer, const Operands* operands, const Patches* patches, i64 next,
                             const char* ahead, i64 step) {
  const i64 depth = depth_of(layer), filters = layer->filters;
  const float* weights = layer->weights + next * depth;
  vec sums[SUMS] = {0};
  for (i64 k = 0; k < depth; k++, weights += 2 * LANES) {
    const vec low = load(weights), high = load(weights + LANES);
    const i64 offset = patches->offsets[k];
    if (step) __builtin_prefetch(ahead + k * step, 0, 2);
    UNROLL for (int p = 0; p < POSITIONS; p++) {
      vec x = splat(patches->x[p][offset]);
      sums[2 * p] += x * low, sums[2 * p + 1] += x * high;
    }
  }
  // The last vectors may overlap those before.
  const i64 first[2] = {smaller(next, filters - LANES), smaller(next + LANES, filters - LANES)};
  UNROLL for (int half = 0; half < 2; half++) {
    vec scale = operands->scale ? load(operands->scale + first[half]) : splat(1);
    vec bias = operands->bias ? load(operands->bias + first[half]) : splat(0);
    UNROLL for (int i = half; i < SUMS; i += 2) sums[i] = sums[i] * scale + bias;
  }
  if (operands->residual) {
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] += load(operands->residual + patches->residual[i / 2] + first[i % 2]);
  }
  activate_all(sums, SUMS, layer->activation);
  UNROLL for (int i = 0; i < SUMS; i++) store(operands->y + patches->y[i / 2] + first[i % 2], sums[i]);
}

// Inside a model the weight comes from memory, so each tile fetches its share of the next block.
static void multiply_tiles(const ChannelsLast* layer, const Operands* given, const Patches* tiles, i64 count) {
  const Operands operands = *given;
  const i64 depth = depth_of(layer), step = (2 * LANES * sizeof(float) + count - 1) / count;
  for (i64 next = 0; next < layer->filters; next += 2 * LANES) {
    const char* ahead = (const char*)(layer->weights + (next + 2 * LANES) * depth);
    if (count == 1)
      multiply_patches(layer, &operands, tiles, next, 0, 0);
    else
      for (i64 i = 0; i < count; i++) multiply_patches(layer, &operands, tiles + i, next, ahead + i * depth * step, step);
  }
}

// With zeros for the padding.
static void copy_patch(const ChannelsLast* layer, const float* x, i64 top, i64 left, float* to) {
  for (i64 r = 0, row = top; r < layer->filter_height; r++, row += layer->dilation_y) {
    for (i64 s = 0, column = left; s < layer->filter_width; s++, column += layer->dilation_x) {
      bool is_inside = row >= 0 && row < layer->height && column >= 0 && column < layer->width;
      const i64 start = row * layer->x.row + column * layer->x.column, channels = layer->channels;
      i64 channel = 0;
      for (; layer->x.channel == 1 && channel + LANES <= channels; channel += LANES)
        store(to + channel, is_inside ? load(x + start + channel) : splat(0));
      for (; channel < channels; channel++) to[channel] = is_inside ? x[start + channel * layer->x.channel] : 0;
      to += channels;
    }
  }
}

// The units of work are tiles.
static void run_direct_tiles(i64 begin, i64 end, void* context) {
  Job* job = context;
  const ChannelsLast* layer = job->plan;
  const i64 depth = depth_of(layer), positions = positions_of(layer);
  const i64 most = depth * layer->filters * sizeof(float) > LARGE_WEIGHT_BYTES ? MOST_TILES : 1;
  const i64 rounds = (end - begin + most - 1) / most, at_once = (end - begin + rounds - 1) / rounds;
  float* copies = (float*)scratch(job, at_once * POSITIONS * depth * sizeof(float));
  if (!copies) return;
  const i64 last_top = layer->height - 1 - (layer->filter_height - 1) * layer->dilation_y;
  const i64 last_left = layer->width - 1 - (layer->filter_width - 1) * layer->dilation_x;
  i64 column = begin * POSITIONS % layer->output_width, line = begin * POSITIONS / layer->output_width;
  i64 row = line % layer->output_height, sample = line / layer->output_height;
  Patches waiting[MOST_TILES];
  for (i64 tile = begin, count = 0; tile < end; tile++) {
    Patches patches;
    i64 images[POSITIONS], tops[POSITIONS], lefts[POSITIONS];
    bool is_inside = true;
    for (int p = 0; p < POSITIONS; p++) {
      i64 top = tops[p] = row * layer->stride_y - layer->padding_y;
      i64 left = lefts[p] = column * layer->stride_x - layer->padding_x;
      is_inside &= top >= 0 && top <= last_top && left >= 0 && left <= last_left;
      images[p] = sample * layer->x.sample;
      patches.x[p] = job->operands.x + images[p] + top * layer->x.row + left * layer->x.column;
      patches.y[p] = offset_of(layer->y, sample, row, column);
      patches.residual[p] = offset_of(layer->residual, sample, row, column);
      if (tile * POSITIONS + p + 1 >= positions) continue;  // The last position fills the last tile.
      if (++column == layer->output_width && (column = 0, ++row == layer->output_height)) row = 0, sample++;
    }
    patches.offsets = layer->offsets + (is_inside ? 0 : depth);
    for (int p = 0; p < POSITIONS && !is_inside; p++) {
      float* copy = copies + (count * POSITIONS + p) * depth;
      copy_patch(layer, job->operands.x + images[p], tops[p], lefts[p], copy);
      patches.x[p] = copy;
    }
    waiting[count++] = patches;
    if (count == at_once || tile + 1 == end) multiply_tiles(layer, &job->operands, waiting, count), count = 0;
  }
}
