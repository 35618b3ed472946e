// How tiled.cu brings a stage into shared memory.
#pragma once
#include "tiled_plan.cuh"

INLINE int plane_bytes(const Arguments& a) { return (a.stage_channels * a.plane * CELL_BYTES + 15) / 16 * 16; }

INLINE void copy_planes(const Arguments& a, const Place* cells, char* stage, Position corner, int first_channel, int channels) {
  const Layer& layer = a.layer;
  for (int item = threadIdx.x; item < a.by_cells.value * a.copy_teams; item += blockDim.x) {
    const Quotient team = a.by_cells.divide(item);
    const Place cell = cells[team.rest];
    const Position at = {corner.sample + cell.sample, corner.row * layer.stride_rows - layer.padding_rows + cell.row,
                         corner.column * layer.stride_columns - layer.padding_columns + cell.column};
    const bool inside = at.sample < layer.batch && (u32)at.row < layer.height && (u32)at.column < layer.width;
    const int count = inside ? min(WIDE, layer.batch - at.sample) : 0, jump = a.copy_teams * a.plane * CELL_BYTES;
    const i64 stride = inside ? a.copy_teams * layer.x.channel : 0;
    const Element* source = a.operands.x + (inside ? at.offset(layer.x) + (first_channel + team.whole) * layer.x.channel : 0);
    char* destination = stage + (team.whole * a.plane + cell.index) * CELL_BYTES;
#if VECTOR || (DTYPE == 2 && __CUDA_ARCH__ >= 800)
#pragma unroll 2
    for (int channel = team.whole; channel < channels; channel += a.copy_teams, source += stride, destination += jump) {
      if (VECTOR)
        start_copy(destination, source, count);
      else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)), "l"(source),
                     "r"(4 * count)
                     : "memory");
    }
#else
    constexpr int AT_ONCE = LOADS > 8 ? 10 : 16;
    for (int channel = team.whole; channel < channels; channel += AT_ONCE * a.copy_teams) {
      u32 inputs[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++, source += stride)
        inputs[i] = bits_or_zero(source, i * a.copy_teams >= count * (channels - channel));
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++, destination += jump)
        if (channel + i * a.copy_teams < channels) *(float*)destination = from_bits(inputs[i]);
    }
#endif
  }
}

// Starts the copies of a stage. The lists of the first may go ahead of the kernel before this one.
INLINE void load_stage(const Arguments& a, const Tables& tables, int stage, int buffer, Position corner, int first_channel) {
  char* const planes = tables.buffers + buffer * a.stage_bytes;
  uint4* const lists = (uint4*)(planes + plane_bytes(a));
  const int first = tables.list_starts[stage], count = tables.list_starts[stage + 1] - first;
  const int done = stage * a.stage_channels, channels = min(a.stage_channels, a.channels - done);
#if IS_HOPPER
  const u32 barrier = shared_address(tables.barriers + buffer);
  const bool loads_box = HAS_TMA && a.loads_boxes;
  if (threadIdx.x == 0) {
    barrier_expect(barrier, 16 * count + (loads_box ? plane_bytes(a) : 0));
    load_bytes(shared_address(lists), a.lists + first, 16 * count, barrier);
  }
  if (stage == 0) await_previous_kernel();
#if HAS_TMA
  if (loads_box && threadIdx.x == 0)
    load_box(shared_address(planes), a.x_map, barrier, corner.sample, corner.column * a.layer.stride_columns - a.layer.padding_columns,
             corner.row * a.layer.stride_rows - a.layer.padding_rows, first_channel + done);
#endif
  if (!loads_box) copy_planes(a, tables.places, planes, corner, first_channel + done, channels);
  if (STORES_PLANES) barrier_arrive(barrier);
  barrier_arrive_after_copies(barrier);
  __syncwarp();
#else
  for (int i = threadIdx.x; i < count; i += blockDim.x) start_copy(lists + i, a.lists + first + i);
  if (stage == 0) await_previous_kernel();
  copy_planes(a, tables.places, planes, corner, first_channel + done, channels);
  close_copy_group();
#endif
}

// Afterwards the next buffer is free. Of three, every thread had left it when it began to load this stage.
INLINE void await_stage(const Arguments& a, u64* barrier, u32 parity) {
#if IS_HOPPER
  if (a.buffers == 2) __syncthreads();
  barrier_wait(shared_address(barrier), parity);
#else
  await_copy_groups<0>();
  __syncthreads();
#endif
}
