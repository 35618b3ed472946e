// A max pool in any of the three layouts: down the rows into one line, and then along that line.
#pragma once

#include <math.h>

#include "threads.h"

// NaN wins, as in PyTorch.
INLINE vec maximum(vec a, vec b) { return choose((a > b) | (a != a), a, b); }

// to[i] = the largest of from[i + k * pitch] for k < terms.
INLINE void reduce(float* to, const float* from, i64 count, i64 terms, i64 pitch) {
  if (count < LANES) {
    for (i64 i = 0; i < count; i++) {
      float best = from[i];
      for (i64 k = 1; k < terms; k++)
        best = best > from[i + k * pitch] || best != best ? best : from[i + k * pitch];
      to[i] = best;
    }
    return;
  }
  for (i64 next = 0; next < count; next += LANES) {
    i64 i = smaller(next, count - LANES);
    vec best = load(from + i);
    for (i64 k = 1; k < terms; k++) best = maximum(best, load(from + i + k * pitch));
    store(to + i, best);
  }
}

// to[i] = the largest of from[2 * i + k] for k < terms. It reads one element further.
INLINE void reduce_every_other(float* to, const float* from, i64 count, i64 terms) {
  for (i64 next = 0; next < count; next += LANES) {
    i64 i = smaller(next, count - LANES);
    vec best = splat(-INFINITY);
    for (const float* at = from + 2 * i; at < from + 2 * i + terms; at++)
      best = maximum(best, EVERY_OTHER(load(at), load(at + LANES), 0));
    store(to + i, best);
  }
}

// The units of work are the rows of the output.
static void run_pool_rows(i64 begin, i64 end, void* context) {
  Job* job = context;
  const Pool* pool = job->plan;
  i64 depth = pool->depth, pitch = pool->width * depth, margin = pool->padding * depth;
  i64 length = pitch + 2 * margin;
  float* line = (float*)scratch(job, 2 * length * sizeof(float));
  if (!line) return;
  float* windows = line + length;
  for (i64 i = 0; i < margin; i++) line[i] = line[length - 1 - i] = -INFINITY;
  for (i64 unit = begin; unit < end; unit++) {
    i64 plane = unit / pool->pooled_height, top = unit % pool->pooled_height * pool->stride - pool->padding;
    i64 first = larger(top, 0), rows = smaller(top + pool->size, pool->height) - first;
    reduce(line + margin, job->operands.x + (plane * pool->height + first) * pitch, pitch, rows, pitch);
    float* y = job->operands.y + unit * pool->pooled_width * depth;
    if (depth > 1) {
      for (i64 column = 0; column < pool->pooled_width; column++)
        reduce(y + column * depth, line + column * pool->stride * depth, depth, pool->size, depth);
    } else if (pool->stride == 2 && pool->pooled_width >= LANES) {
      reduce_every_other(y, line, pool->pooled_width, pool->size);
    } else {  // Whole vectors of windows, most of them then dropped, beat single windows.
      reduce(windows, line, length - pool->size + 1, pool->size, 1);
      for (i64 column = 0; column < pool->pooled_width; column++) y[column] = windows[column * pool->stride];
    }
  }
}
