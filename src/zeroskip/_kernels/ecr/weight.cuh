// The input-major weight: [groups, channels of a group, taps, pitch], where `pitch` is a group's filters
// rounded up to 8. The weights that one activation meets are adjacent, so a zero skips whole rows.
#pragma once
#include "output_tile.cuh"

// COUNT adjacent weights, as they come from memory.
template <int COUNT>
struct alignas(COUNT * sizeof(Element) < 4 ? 4 : COUNT * sizeof(Element)) WeightRun {
  static constexpr int BYTES = COUNT * sizeof(Element);
  u32 words[(BYTES + 3) / 4];

  template <bool IS_CONSTANT = true>
  __device__ static WeightRun at(const Element* source) {
    auto load = [](auto* address) { return IS_CONSTANT ? __ldg(address) : __ldca(address); };
    if constexpr (BYTES == 16) {
      const uint4 run = load((const uint4*)source);
      return {{run.x, run.y, run.z, run.w}};
    } else if constexpr (BYTES == 8) {
      const uint2 run = load((const uint2*)source);
      return {{run.x, run.y}};
    } else if constexpr (BYTES == 4) {
      return {{load((const u32*)source)}};
    } else {
      return {{load((const u16*)source)}};
    }
  }

  __device__ float operator[](int i) const {
#if DTYPE == 2
    return __uint_as_float(words[i]);
#else
    return i % 2 ? high_of(words[i / 2]) : low_of(words[i / 2]);
#endif
  }
};

// COUNT floats that move to and from shared memory together.
template <int COUNT>
struct alignas(COUNT < 4 ? 4 * COUNT : 16) Floats {
  float values[COUNT];
};
