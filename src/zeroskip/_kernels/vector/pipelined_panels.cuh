// How a consumer warp in half precision moves its 16 rows between its patch and y or the residual, in panels of 64
// positions. Where the tensors' rows are not in whole, aligned runs, it moves pairs of elements or single ones.
#pragma once
#include "pipelined_sizes.cuh"

constexpr int PANEL = 64, PITCH = PATCH_PITCH<Element>;

// Written out because the compiler would branch, and make each store wait for the last.
template <typename Unit>
INLINE void store_if(bool wanted, const void* destination, Unit unit) {
  if constexpr (sizeof(Unit) == 16)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.u32 [%0], {%2,%3,%4,%5};}" ::"l"(destination),
                 "r"((int)wanted), "r"(unit.x), "r"(unit.y), "r"(unit.z), "r"(unit.w));
  else if constexpr (sizeof(Unit) == 4)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u32 [%0], %2;}" ::"l"(destination), "r"((int)wanted), "r"(unit));
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u16 [%0], %2;}" ::"l"(destination), "r"((int)wanted), "h"(unit));
}

// A warp's part of a tile.
struct Rows {
  int lane_row;  // Lane i has the tensors' row for row i of the patch, or -1.
  u32 start;
  int count;  // of positions

  // The first positions, whose panels have only whole runs.
  __device__ int count_in_runs(const TiledArguments& a) const { return a.unit < 8 ? 0 : count % 8 ? count & -PANEL : count; }

  // Where a position of the patch lies in a row of the tensors, or -1 if it is only padding of x.
  __device__ int place_of(const TiledArguments& a, int position) const {
    const Quotient pixel = a.layer.by_fastest.divide(start + position);
    return position < count && pixel.rest < a.samples ? pixel.whole * a.samples + pixel.rest : -1;
  }

  template <typename Unit>
  __device__ void store_units(const TiledArguments& a, const char* patch, int panel_start) const {
    constexpr int SIZE = sizeof(Unit) / 2;
    const int first = panel_start + threadIdx.x % 32 * SIZE, places[] = {place_of(a, first), place_of(a, first + 32)};
#pragma unroll 4
    for (int slot = 0; slot < 16; slot++) {
      const int row = __shfl_sync(ALL_LANES, lane_row, slot);
#pragma unroll
      for (int i = 0; i < 2 / SIZE; i++)
        store_if((row | places[i]) >= 0, a.operands.y + row * a.layer.y.channel + places[i],
                 *(const Unit*)(patch + slot * PITCH + (first + 32 * i) * 2));
    }
  }

  // What `Runs` leaves.
  __device__ void store_rest(const TiledArguments& a, const char* patch) const {
#pragma unroll 1
    for (int first = count_in_runs(a); first < count; first += PANEL)
      if (a.unit == 2)
        store_units<u32>(a, patch, first);
      else
        store_units<u16>(a, patch, first);
  }

  __device__ void load_residual(const TiledArguments& a, char* patch) const;
};

// A lane's runs of a tensor's first `count` positions: one of each panel, in each of four rows.
struct Runs {
  const uint4* first;
  int rows[4];  // in runs, or -1
  int left;     // positions, from the lane's first

  __device__ Runs(const Rows& warp, const Element* tensor, const Strides& strides, int count)
      : first((const uint4*)(tensor + warp.start) + threadIdx.x % 8), left(count - threadIdx.x % 8 * 8) {
    asm("" : "+l"(first));  // Or each row puts it together again.
    const int own = warp.lane_row < 0 ? -1 : warp.lane_row * (int)((u64)strides.channel / 8);
#pragma unroll
    for (int i = 0; i < 4; i++) rows[i] = __shfl_sync(ALL_LANES, own, 4 * i + threadIdx.x % 32 / 8);
  }

  // Calls visit(bytes into the patch, address in the tensor, whether it exists).
  template <typename Visit>
  __device__ void for_each(int panel, Visit visit) const {
    const int offset = threadIdx.x % 32 / 8 * PITCH + threadIdx.x % 8 * 16 + panel * PANEL * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) visit(offset + 4 * i * PITCH, first + rows[i] + panel * 8, rows[i] >= 0 && panel * PANEL < left);
  }

  __device__ void store(const char* patch, int panel) const {
    for_each(panel, [&](int offset, const uint4* place, bool exists) { store_if(exists, place, *(const uint4*)(patch + offset)); });
  }
};

__device__ __forceinline__ void Rows::load_residual(const TiledArguments& a, char* patch) const {
  const Element* residual = a.operands.residual;
  const Runs runs(*this, residual, a.layer.residual, count_in_runs(a));
  int first = 0;
#pragma unroll 1
  for (; first < count_in_runs(a); first += PANEL)
    runs.for_each(first / PANEL, [&](int offset, const uint4* place, bool exists) {
      copy_async(shared_address(patch) + offset, exists ? place : (const uint4*)residual, exists ? 16 : 0);
    });
#pragma unroll 1
  for (; first < count; first += PANEL) {
    const int own = first + threadIdx.x % 32, places[] = {max(0, place_of(a, own)), max(0, place_of(a, own + 32))};
    Element values[16][2];  // All are in flight at once.
#pragma unroll
    for (int slot = 0; slot < 16; slot++) {
      const Element* row = residual + max(0, __shfl_sync(ALL_LANES, lane_row, slot)) * a.layer.residual.channel;
      values[slot][0] = row[places[0]], values[slot][1] = row[places[1]];
    }
#pragma unroll
    for (int i = 0; i < 32; i++) ((Element*)(patch + i / 2 * PITCH))[own + i % 2 * 32] = values[i / 2][i % 2];
  }
}
