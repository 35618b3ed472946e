// The epilogue of tiled.cu, from sums in shared memory.
#pragma once
#include "tiled_plan.cuh"

// COUNT adjacent sums, added up over a filter's lists.
template <int COUNT>
INLINE void add_splits(float (&values)[COUNT], const float* parts, int splits) {
#pragma unroll 4
  for (int split = 0; split < splits; split++, parts += SUM_PITCH) {
    if constexpr (COUNT == 1) {
      values[0] += *parts;
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) {
        const float4 four = *(const float4*)(parts + i);
        values[i] += four.x, values[i + 1] += four.y, values[i + 2] += four.z, values[i + 3] += four.w;
      }
    }
  }
}

// A thread keeps its COUNT positions, and goes through the filters. It reads each residual one filter early.
template <int COUNT>
INLINE void store_outputs(const Arguments& a, const Place* outputs, const float* sums, const float4* filters, int count,
                          Position corner) {
  const Layer& layer = a.layer;
  for (int item = threadIdx.x; item < a.by_outputs.value * a.output_teams; item += blockDim.x) {
    const Quotient team = a.by_outputs.divide(item);
    const Place output = outputs[team.rest];
    const Position at = {corner.sample + output.sample, corner.row + output.row, corner.column + output.column};
    if (at.sample >= layer.batch || at.row >= layer.out_height || at.column >= layer.out_width) continue;
    const Element* const residual = a.operands.residual + at.offset(layer.residual);
    Element* const y = a.operands.y + at.offset(layer.y);
    auto load_residual = [&](int filter) -> uint4 {
      if (!a.operands.residual || filter >= count) return {};
      const Element* source = residual + max(__float_as_int(filters[filter].z), 0) * layer.residual.channel;
      return COUNT == 1 ? uint4{bits_or_zero(source, false)} : *(const uint4*)source;
    };
    uint4 next = load_residual(team.whole);
#pragma unroll 1
    for (int filter = team.whole; filter < count; filter += a.output_teams) {
      float added[RUN], values[COUNT] = {};
      widen(added, next);
      next = load_residual(filter + a.output_teams);
      const float4 about = filters[filter];
      add_splits(values, sums + filter * a.splits * SUM_PITCH + output.index, a.splits);
#pragma unroll
      for (int i = 0; i < COUNT; i++) values[i] = activate(fmaf(values[i], about.x, about.y) + added[i], layer.activation);
      const int row = __float_as_int(about.z);
      if (row < 0) continue;
      if constexpr (COUNT == 1)
        y[row * layer.y.channel] = to_element(values[0]);
      else
        *(uint4*)(y + row * layer.y.channel) = narrowed(values);
    }
  }
}
