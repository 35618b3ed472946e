// The argument of the vector kernels. `Groups` in groups.py describes the tables.
#pragma once
#include "layer.cuh"

constexpr bool IN_BYTES = sizeof(XElement) == 1;

struct Arguments {
  Operands operands;
  const XElement* values;    // [vectors, LENGTH]
  const int* columns;        // [vectors]
  const int* rows;           // [groups, LENGTH]
  const int* first;          // [groups]
  const int* last;           // [groups]
  const int* first_channel;  // [groups], or null for all zeros
  Layer layer;
  Divisor by_groups;
  int groups_in_conv_group;
#if HAS_SCALES
  Divisor by_sample_scales;
#endif
};

// One group's run of vectors.
struct Span {
  int first, count, first_channel;
};

INLINE Span span_of(const Arguments& a, int group) {
  int first = __ldg(a.first + group);
  return {first, __ldg(a.last + group) - first, a.first_channel ? __ldg(a.first_channel + group) : 0};
}

// The column of the span's vector `k`, or -1 past its end.
INLINE int column_of(const Arguments& a, const Span& span, int k) {
  return k < span.count ? __ldg(a.columns + span.first + k) : -1;
}
