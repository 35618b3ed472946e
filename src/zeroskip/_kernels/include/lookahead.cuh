// Keeps memory busy between two layers of few tokens, which are bound by reading their weights.
//
// Before it waits for the previous kernel, a layer has L2 fetch the start of its weight. That gains only if memory
// would else be idle, so a layer lets the next kernel start neither early nor late, but as its own loads run out.
#pragma once
#include "common.cuh"

// Written by _kernels/lookahead.py. A turn is one pass of a block's loop over the columns.
struct Lookahead {
  int blocks, turns;  // that are prefetched
  int handover;       // turns before the end, or 2^30 for as soon as the previous kernel is done
  int evicts;
  __device__ u64 policy() const {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return evicts ? first : normal;
  }

  __device__ int prefetched(int all_turns) const { return blockIdx.x < blocks ? min(turns, all_turns) : 0; }
  // Negative if that is before the wait.
  __device__ int handover_turn(int all_turns) const { return handover == 1 << 30 ? 0 : all_turns - handover - 1; }
};

INLINE void copy_hinted(u32 destination, const void* source, int bytes, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination), "l"(source), "r"(bytes), "l"(policy)
               : "memory");
}

// Both the address and the size are multiples of 16.
INLINE void prefetch_to_l2(const void* source, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}
