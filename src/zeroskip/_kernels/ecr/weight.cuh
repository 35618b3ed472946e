// The input-major weight: [groups, channels of a group, taps, pitch], where `pitch` is a group's filters
// rounded up to 8. The weights that one activation meets are adjacent, so a zero skips whole rows.
#pragma once
#include "output_tile.cuh"

// COUNT adjacent weights, as they come from memory.
template <int COUNT>
struct WeightRun {
  static constexpr int BYTES = COUNT * sizeof(Element);
  u32 words[(BYTES + 3) / 4];

  __device__ static WeightRun at(const Element* source) {
    if constexpr (BYTES == 16) {
      const uint4 run = __ldg((const uint4*)source);
      return {{run.x, run.y, run.z, run.w}};
    } else if constexpr (BYTES == 8) {
      const uint2 run = __ldg((const uint2*)source);
      return {{run.x, run.y}};
    } else if constexpr (BYTES == 4) {
      return {{__ldg((const u32*)source)}};
    } else {
      return {{__ldg((const u16*)source)}};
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
