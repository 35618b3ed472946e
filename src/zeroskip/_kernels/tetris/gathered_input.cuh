// How gathered.cu fills its cells from an x of any strides.
#pragma once
#include "gathered_plan.cuh"

template <int COUNT>
INLINE void load_elements(u32* words, const Element* source) {
  if constexpr (COUNT == 8)
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(source));
  if constexpr (COUNT == 4) asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
  if constexpr (COUNT == 2) asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[0]) : "l"(source));
  if constexpr (COUNT == 1) asm volatile("ld.global.u16 %0, [%1];" : "=r"(words[0]) : "l"(source));
}

// A thread keeps to one cell of the planes, so it works out its 8 pixels before the previous kernel ends. It then
// goes through its channels in BATCHES, with the loads of CELLS in flight. With WIDE a batch is 8 adjacent
// channels, which come 16 bytes at a time. Otherwise a load takes a pixel of SAMPLES adjacent samples.
struct Inputs {
  int plane;          // The offset of its first channel.
  int channel, left;  // That channel in the stage, and the channels from it to the end of the group.
  u32 cell;
  int offsets[PATCHES];        // Padding reads the nearest pixel,
  u32 selectors[PATCHES / 2];  // which these replace by zero as they pair the patches up.

  __device__ Inputs(const Arguments& a, const Block& block, u32 cells) {
    const Layer& layer = a.layer;
    const Quotient thread = a.by_loaders_fastest.divide(threadIdx.x);
    const int loader = a.channels_run_fastest ? thread.rest : thread.whole;
    const int number = a.channels_run_fastest ? thread.whole : thread.rest;
    channel = number < a.plane_cells && loader < a.loaders ? loader * (WIDE ? 8 : 1) : a.stage_channels;
    const int in_group = block.rank * a.stages * a.stage_channels + channel;
    left = layer.group_channels - in_group;
    plane = (block.group * layer.group_channels + in_group) * (u32)layer.x.channel;
    cell = cells + 16 * number;
    const Quotient place = a.by_plane_width.divide(number);
#pragma unroll
    for (int i = 0; i < PATCHES; i++) {
      const Position corner = corner_of(a, block.first_patch + i);
      const int row = corner.row * layer.stride_rows - layer.padding_rows + place.whole * a.row_unit;
      const int column = corner.column * layer.stride_columns - layer.padding_columns + place.rest * a.column_unit;
      const Position nearest = {min(corner.sample, layer.batch - 1), max(0, min(row, layer.height - 1)),
                                max(0, min(column, layer.width - 1))};
      const bool is_inside = nearest.row == row && nearest.column == column;
      offsets[i] = nearest.offset<int>(layer.x);
      if (i % 2 == 0) selectors[i / 2] = 0;
      if (WIDE || SAMPLES > 1) selectors[i / 2] |= is_inside ? 0xffffu << i % 2 * 16 : 0;
      else selectors[i / 2] |= (!is_inside ? 0x32 : i % 2 ? 0x54 : 0x10) << i % 2 * 8;
    }
  }

  // Depends on all the set-up, so that the wait can come after it.
  __device__ u32 digest() const {
    u32 all = plane ^ left;
#pragma unroll
    for (int i = 0; i < PATCHES; i++) all ^= (i % SAMPLES ? 0 : offsets[i]) ^ selectors[i / 2] << i % 2;
    return all;
  }

  __device__ void advance(const Arguments& a) { plane += a.stage_channels * (u32)a.layer.x.channel, left -= a.stage_channels; }

  // The gap after every 8 planes spreads WIDE's stores over the banks.
  __device__ void store(const Arguments& a, int later, int next, const u32 (&pairs)[4], bool wanted) const {
    const u32 address = cell + 16 * ((channel + later + next) * a.plane_pitch + (channel + later >> 3) * a.plane_gap);
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.u32 [%0], {%1,%2,%3,%4};}" ::"r"(address), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"((int)wanted)
                 : "memory");
  }

  // Calls `meanwhile` with the first loads in flight. A branch would make loads wait for each other,
  // so those past the stage's end read its last channel.
  template <typename Call>
  __device__ void copy(const Arguments& a, Call meanwhile) const {
    const int count = min(left, a.stage_channels - channel);
#pragma unroll
    for (int batch = 0; batch < BATCHES; batch++) {
#if WIDE
      const int later = 8 * batch * a.loaders;
      u32 runs[PATCHES][4];
#pragma unroll
      for (int i = 0; i < PATCHES; i++) load_elements<8>(runs[i], a.operands.x + (plane + min(later, count - 8) + offsets[i]));
      if (batch == 0) meanwhile();
#pragma unroll
      for (int c = 0; c < 8; c++) {
        u32 pairs[PATCHES / 2];
#pragma unroll
        for (int i = 0; i < PATCHES / 2; i++)
          pairs[i] = __byte_perm(runs[2 * i][c / 2], runs[2 * i + 1][c / 2], c % 2 ? 0x7632 : 0x5410) & selectors[i];
        store(a, later, c, pairs, later < count);
      }
#else
      u32 elements[CELLS][PATCHES];
#pragma unroll
      for (int c = 0; c < CELLS; c++) {
        const int later = (batch * CELLS + c) * a.loaders;
        const int source = plane + min(later, count - 1) * (u32)a.layer.x.channel;
#pragma unroll
        for (int i = 0; i < PATCHES; i += SAMPLES)
          load_elements<SAMPLES>(elements[c] + (SAMPLES > 1 ? i / 2 : i), a.operands.x + (u32)(source + offsets[i]));
      }
      if (batch == 0) meanwhile();
#pragma unroll
      for (int c = 0; c < CELLS; c++) {
        const int later = (batch * CELLS + c) * a.loaders;
        u32 pairs[PATCHES / 2];
#pragma unroll
        for (int i = 0; i < PATCHES / 2; i++)
          if constexpr (SAMPLES > 1) pairs[i] = elements[c][i] & selectors[i];
          else asm volatile("prmt.b32 %0, %1, %2, %3;" : "=r"(pairs[i])
                            : "r"(elements[c][2 * i]), "r"(elements[c][2 * i + 1]), "r"(selectors[i]));
        store(a, later, 0, pairs, later < count);
      }
#endif
    }
  }
};
