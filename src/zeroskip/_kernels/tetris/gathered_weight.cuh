// The weight of gathered.cu, and its products.
//
// A warp holds HELD steps in registers, and has the first of them before the previous kernel ends. With RESIDENT
// the others then lie in shared memory, and otherwise in L2.
#pragma once
#include "gathered_plan.cuh"

// One step of a warp's filters, as a lane holds it.
struct Fragment {
  uint4 values[ROW_TILES];
  u32 metadata;  // Lanes q < 2 have that of the first row tile, and the others that of the second.
  u32 cell;      // The bytes to the input of column `lane`, at a patch's first pixel.
};

// In memory a step is uint4 [ROW_TILES, 32] of values, then uint2 [32] of the rest.
constexpr int STEP_UNITS = 32 * ROW_TILES + 16;

struct Steps {
  int first, count;  // The warp's first step in the weight, and the steps of the part from there on.
  uint4* resident;

  __device__ Steps(const Arguments& a, const Block& block, const Warp& warp, uint4* room)
      : count(a.steps - warp.split), resident(room + (warp.split * ROW_WARPS + warp.row) * (STEPS - HELD) * STEP_UNITS) {
    const int row_tile = block.group * a.row_tiles + min(block.filter_block * ROW_WARPS + warp.row, a.row_tiles - 1);
    first = (row_tile * CLUSTER + block.rank) * a.stages * a.steps + warp.split;
  }

  __device__ void advance(const Arguments& a) { first += a.steps; }
  __device__ bool has(int i) const { return i + 1 < STEPS || i * SPLITS < count; }
  __device__ const uint4* source(const Arguments& a, int i) const { return a.steps_at + first * STEP_UNITS + i * SPLITS * STEP_UNITS; }

  // A step past the end is made up. Were it read, all the blocks would queue for the same lines.
  __device__ Fragment load(const Arguments& a, int i) const {
    const int lane = threadIdx.x % 32;
    Fragment fragment = {{}, 0x44444444, 16u * (a.zeros_at + lane % 8)};
    if (!has(i)) return fragment;
    const uint4* step = RESIDENT && i >= HELD ? resident + (i - HELD) * STEP_UNITS : source(a, i);
    const uint2* rest = (const uint2*)(step + 32 * ROW_TILES) + lane;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      uint4& v = fragment.values[tile];
      if (RESIDENT && i >= HELD) v = step[32 * tile + lane];
      else asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                        : "l"(step + 32 * tile + lane));
    }
    if (RESIDENT && i >= HELD) fragment.metadata = rest->x, fragment.cell = rest->y;
    else asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(fragment.metadata), "=r"(fragment.cell) : "l"(rest));
    return fragment;
  }

  // Starts to fetch the steps that the registers do not hold.
  __device__ void fetch_others(const Arguments& a, const Warp& warp) const {
    const int lane = threadIdx.x % 32;
    if (warp.pixel > 0) return;
    if (RESIDENT) {
#pragma unroll
      for (int i = HELD; i < STEPS; i++)
#pragma unroll
        for (int unit = 0; unit < STEP_UNITS; unit += 32)
          if (has(i) && unit + lane < STEP_UNITS)
            copy_async(shared_address(resident + (i - HELD) * STEP_UNITS + unit + lane), source(a, i) + unit + lane, 16);
    } else if (STAGED || HELD < STEPS) {
#pragma unroll 1
      for (int i = HELD + lane / 16; i * SPLITS + warp.split < a.stages * a.steps; i += 2)
        if (lane % 16 * 8 < STEP_UNITS) asm volatile("prefetch.global.L2 [%0];" ::"l"(source(a, i) + lane % 16 * 8));
    }
  }
};

template <int TILE>
INLINE void multiply_tile(float (&sums)[4], const Fragment& fragment, const u32 (&x)[4]) {
  const uint4& v = fragment.values[TILE];
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." PTX_TYPE "." PTX_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"
      : BIND_4(sums)
      : "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(fragment.metadata), "n"(TILE));
}

// For one pixel of the 8 patches, whose first cell is at `pixel`.
INLINE void multiply_step(float (&sums)[ROW_TILES][4], const Fragment& fragment, u32 pixel) {
  u32 x[4];
  load_transposed(x, pixel + fragment.cell);
  multiply_tile<0>(sums[0], fragment, x);
  if (ROW_TILES == 2) multiply_tile<ROW_TILES - 1>(sums[ROW_TILES - 1], fragment, x);
}
