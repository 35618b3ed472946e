// For a layer of few tokens, whose time is that of reading its weight.
//
// The next layer fills its stages before it waits for this one. That gains only while memory would else be idle, so
// a layer lets the next kernel start as its own loads run out.
#pragma once
#include "common.cuh"

// Written by _kernels/streaming.py. A turn is one pass of a block's loop over the columns.
struct Streaming {
  int last_turns;    // that follow the next kernel's start. Negative to let it start with the first.
  int is_read_once;  // whether the weight leaves L2 first, so that it pushes nothing else out

  // Negative if that comes before the wait for the previous kernel.
  __device__ int handover_turn(int turns) const { return last_turns < 0 ? 0 : turns - last_turns - 1; }

  __device__ u64 cache_policy() const {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return is_read_once ? first : normal;
  }
};
