// One pass from any strides to any strides: y = pool(activation(x * scale + bias + residual)).
//
// The host orders the four axes so that y runs fastest along axis 0, and a thread handles a run of up
// to eight elements along it. Where x runs fastest along another axis, that is axis 1, and a thread of
// `transpose` turns an 8 x 8 block, so both sides move 16 bytes at a time. If one of those two is short,
// it is axis 0 and `stream` does the work.
#include "epilogue.cuh"

constexpr int RUN = 8, THREADS = 128;

struct Arguments {
  Operands operands;
  i64 x_strides[4], residual_strides[4], y_strides[4];
  int sizes[4];  // of y
  int channel_axis, activation, bias_is_float;
  int run, pool_size, pool_stride, pool_padding, row_axis, column_axis, height, width;  // for `pool`
  Divisor by_steps[3];  // How many threads, or warps of `transpose`, lie along each of the first axes.
};

struct Index {
  int along[4];
  __device__ i64 offset(const i64 (&strides)[4]) const {
    return along[0] * strides[0] + along[1] * strides[1] + along[2] * strides[2] + along[3] * strides[3];
  }
  // These two keep `along` in registers, where a run-time subscript would not.
  __device__ int get(int axis) const {
    return axis == 0 ? along[0] : axis == 1 ? along[1] : axis == 2 ? along[2] : along[3];
  }
  __device__ void set(int axis, int value) {
#pragma unroll
    for (int i = 0; i < 4; i++) along[i] = i == axis ? value : along[i];
  }
};

constexpr int RUN_WORDS = RUN * sizeof(Element) / 4;

struct Run {
  union {
    uint4 vectors[RUN_WORDS / 4];
    u32 words[RUN_WORDS];
    Element elements[RUN];
  };
};

INLINE Run load_run(const Element* source, i64 stride, int count) {
  Run run = {};
  bool whole = stride == 1 && count == RUN;
  if (whole && (u64)source % 16 == 0) {
#pragma unroll
    for (int i = 0; i < RUN_WORDS / 4; i++) run.vectors[i] = ((const uint4*)source)[i];
  } else if (whole && (u64)source % 4 == 0) {
#pragma unroll
    for (int i = 0; i < RUN_WORDS; i++) run.words[i] = ((const u32*)source)[i];
#if DTYPE != 2
  } else if (whole) {  // Starts in the middle of a word.
    u32 words[5] = {(u32)source[0] << 16, 0, 0, 0, source[7]};
#pragma unroll
    for (int i = 1; i < 4; i++) words[i] = ((const u32*)(source - 1))[i];
#pragma unroll
    for (int i = 0; i < 4; i++) run.words[i] = __byte_perm(words[i], words[i + 1], 0x5432);
#endif
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) run.elements[i] = source[i * stride];
  }
  return run;
}

INLINE void store_run(Element* destination, i64 stride, int count, const Run& run) {
  if (stride == 1 && count == RUN && (u64)destination % 16 == 0) {
#pragma unroll
    for (int i = 0; i < RUN_WORDS / 4; i++) ((uint4*)destination)[i] = run.vectors[i];
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) destination[i * stride] = run.elements[i];
  }
}

INLINE Run residual_run(const Arguments& a, const Index& index, int count) {
  if (!a.operands.residual) return {};
  return load_run(a.operands.residual + index.offset(a.residual_strides), a.residual_strides[0], count);
}

// The scale and the bias of each element of a run.
struct Terms {
  float scale[RUN], bias[RUN];
  __device__ Affine operator()(int i) const { return {scale[i], bias[i]}; }
};

INLINE void load_floats(float (&values)[RUN], const float* source, int count) {
  if (count == RUN && (u64)source % 16 == 0) {
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
      const float4 four = *(const float4*)(source + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < count) values[i] = source[i];
  }
}

// Of the run that starts at `index`. Loaded one by one, a run of channels would cost more than its values.
INLINE Terms terms_at(const Arguments& a, const Index& index, int count) {
  const Operands& operands = a.operands;
  const int channel = index.get(a.channel_axis);
  const Affine shared = a.channel_axis > 0 ? affine_of(operands, a.bias_is_float, channel) : Affine{};
  Terms terms;
#pragma unroll
  for (int i = 0; i < RUN; i++) terms.scale[i] = shared.scale, terms.bias[i] = shared.bias;
  if (a.channel_axis != 0) return terms;
  if (operands.scale) load_floats(terms.scale, operands.scale + channel, count);
  if (operands.bias && a.bias_is_float) {
    load_floats(terms.bias, (const float*)operands.bias + channel, count);
  } else if (operands.bias) {
    const Run bias = load_run((const Element*)operands.bias + channel, 1, count);
#pragma unroll
    for (int i = 0; i < RUN; i++) terms.bias[i] = to_float(bias.elements[i]);
  }
  return terms;
}

// All of the epilogue but the pool. `affine(i)` is that of the run's element i.
template <typename AffineAt>
INLINE Run apply_epilogue(const Arguments& a, AffineAt affine, Run run, const Run& residual) {
  const Operands& operands = a.operands;
  if (!operands.scale && !operands.bias && !operands.residual && a.activation == IDENTITY) return run;
  float values[RUN];
#pragma unroll
  for (int i = 0; i < RUN; i++) values[i] = affine(i)(to_float(run.elements[i])) + to_float(residual.elements[i]);
#pragma unroll
  for (int i = 0; i < RUN; i++) run.elements[i] = to_element(activate(values[i], a.activation));
  return run;
}

// Without the registers that Terms takes.
INLINE Run apply_epilogue(const Arguments& a, const Index& index, int count, Run run, const Run& residual) {
  const int channel = index.get(a.channel_axis);
  Affine affine;
  auto load = [&](int i) {
    if (i == 0 || (a.channel_axis == 0 && i < count)) affine = affine_of(a.operands, a.bias_is_float, channel + i);
    return affine;
  };
  return apply_epilogue(a, load, run, residual);
}

INLINE Index index_of(const Arguments& a, u32 number) {
  const Quotient first = a.by_steps[0].divide(number), second = a.by_steps[1].divide(first.whole);
  const Quotient third = a.by_steps[2].divide(second.whole);
  return {{first.rest, second.rest, third.rest, third.whole}};
}

template <bool RUNS_OF_CHANNELS>
INLINE void stream_run(const Arguments& a) {
  Index index = index_of(a, blockIdx.x * THREADS + threadIdx.x);
  index.along[0] *= RUN;
  await_previous_kernel();
  if (index.along[3] >= a.sizes[3]) return;
  int count = min(RUN, a.sizes[0] - index.along[0]);
  Run run = load_run(a.operands.x + index.offset(a.x_strides), a.x_strides[0], count);
  const Run residual = residual_run(a, index, count);
  run = RUNS_OF_CHANNELS ? apply_epilogue(a, terms_at(a, index, count), run, residual) : apply_epilogue(a, index, count, run, residual);
  store_run(a.operands.y + index.offset(a.y_strides), a.y_strides[0], count, run);
}

extern "C" __global__ void __launch_bounds__(THREADS) stream(const __grid_constant__ Arguments a) { stream_run<false>(a); }

extern "C" __global__ void __launch_bounds__(THREADS) stream_channels(const __grid_constant__ Arguments a) { stream_run<true>(a); }

INLINE bool is_aligned(const Element* first_run, i64 stride) { return ((u64)first_run | stride * sizeof(Element)) % 16 == 0; }

// Eight aligned runs, eight apart along axis 1. With no branch between them, all their loads are in flight at once.
template <typename RunOf>
INLINE void write_whole_runs(const Arguments& a, Index index, const Element* residual, Element* destination, RunOf run_of) {
  Run residuals[8] = {};
  if (a.operands.residual)
#pragma unroll
    for (int i = 0; i < 8; i++) residuals[i] = *(const Run*)(residual + 8 * i * a.residual_strides[1]);
#pragma unroll
  for (int i = 0; i < 8; i++, index.along[1] += 8)
    *(Run*)(destination + 8 * i * a.y_strides[1]) = apply_epilogue(a, index, RUN, run_of(i), residuals[i]);
}

// A warp turns 32 x 64 elements. It reads 128 adjacent bytes of each of 32 rows, and then trades runs
// through shared memory, so that neighbouring lanes also write neighbouring bytes.
extern "C" __global__ void __launch_bounds__(THREADS) transpose(const __grid_constant__ Arguments a) {
  __shared__ Run traded[THREADS / 32][4 * 8 * RUN];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Index corner = index_of(a, blockIdx.x * (THREADS / 32) + warp);
  corner.along[0] *= 4 * RUN, corner.along[1] *= 8 * RUN;
  await_previous_kernel();
  if (corner.along[3] >= a.sizes[3]) return;
  auto place = [](u32 run, u32 row) { return (row * 4 + run) ^ row / RUN; };

  Index from = corner;
  from.along[0] += lane / 8 * RUN, from.along[1] += lane % 8 * RUN;
  const Element* source = a.operands.x + from.offset(a.x_strides);
  const int length = min(RUN, a.sizes[1] - from.along[1]), rows = a.sizes[0] - from.along[0];
  Run block[RUN];
  if (length == RUN && rows >= RUN && is_aligned(source, a.x_strides[0])) {
#pragma unroll
    for (int i = 0; i < RUN; i++) block[i] = *(const Run*)(source + i * a.x_strides[0]);
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++) block[i] = load_run(source + i * a.x_strides[0], 1, i < rows ? length : 0);
  }
#pragma unroll
  for (int j = 0; j < RUN; j++) {
    Run run;
#pragma unroll
    for (int i = 0; i < RUN; i++) run.elements[i] = block[i].elements[j];
    traded[warp][place(lane / 8, lane % 8 * RUN + j)] = run;
  }
  __syncwarp();

  Index to = corner;
  to.along[0] += lane % 4 * RUN, to.along[1] += lane / 4;
  Element* destination = a.operands.y + to.offset(a.y_strides);
  const int count = min(RUN, a.sizes[0] - to.along[0]);
  if (count <= 0) return;
  const Element* residual = a.operands.residual + to.offset(a.residual_strides);
  const bool is_whole = count == RUN && to.along[1] + 56 < a.sizes[1] && a.y_strides[0] == 1 && is_aligned(destination, a.y_strides[1]);
  if (is_whole && (!a.operands.residual || (a.residual_strides[0] == 1 && is_aligned(residual, a.residual_strides[1])))) {
    write_whole_runs(a, to, residual, destination, [&](int i) { return traded[warp][place(lane % 4, lane / 4 + 8 * i)]; });
    return;
  }
#pragma unroll 1
  for (u32 row = lane / 4; row < 8 * RUN && to.along[1] < a.sizes[1]; row += 8) {
    const Run run = apply_epilogue(a, to, count, traded[warp][place(lane % 4, row)], residual_run(a, to, count));
    store_run(destination, a.y_strides[0], count, run);
    to.along[1] += 8, destination += 8 * a.y_strides[1];
  }
}

// NaN wins, as in PyTorch.
INLINE Run larger(Run a, const Run& b) {
#if DTYPE != 2 && __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < RUN_WORDS; i++) a.words[i] = larger_pair(a.words[i], b.words[i]);
#else
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    float value = to_float(b.elements[i]);
    if (value > to_float(a.elements[i]) || value != value) a.elements[i] = b.elements[i];
  }
#endif
  return a;
}

// A run lies along the batch or the channels. Where y runs fastest along a pooled axis, `run` is 1.
extern "C" __global__ void __launch_bounds__(THREADS, DTYPE == 2 ? 4 : 5) pool(const __grid_constant__ Arguments a) {
  Index index = index_of(a, blockIdx.x * THREADS + threadIdx.x);
  index.along[0] *= a.run;
  await_previous_kernel();
  if (index.along[3] >= a.sizes[3]) return;
  int count = min(a.run, a.sizes[0] - index.along[0]);
  Element* destination = a.operands.y + index.offset(a.y_strides);
  int top = index.get(a.row_axis) * a.pool_stride - a.pool_padding;
  int left = index.get(a.column_axis) * a.pool_stride - a.pool_padding;
  const Terms terms = terms_at(a, index, count);
  Run best;
#pragma unroll
  for (int i = 0; i < RUN; i++) best.elements[i] = to_element(MINUS_INFINITY);
  for (int row = max(top, 0); row < min(top + a.pool_size, a.height); row++)
    for (int first = 0; first < a.pool_size; first += 3) {
      // Three loads in flight. Reading an edge twice leaves a maximum as it is.
      Index places[3];
      Run runs[3];
#pragma unroll
      for (int i = 0; i < 3; i++) {
        places[i] = index;
        places[i].set(a.row_axis, row);
        places[i].set(a.column_axis, max(0, min(left + min(first + i, a.pool_size - 1), a.width - 1)));
        runs[i] = load_run(a.operands.x + places[i].offset(a.x_strides), a.x_strides[0], count);
      }
#pragma unroll
      for (int i = 0; i < 3; i++)
        if (first + i < a.pool_size) best = larger(best, apply_epilogue(a, terms, runs[i], residual_run(a, places[i], count)));
    }
  store_run(destination, a.y_strides[0], count, best);
}

#if DTYPE != 2 && __CUDA_ARCH__ >= 800
// Reads a window in squares of SIDE runs, all in flight at once. Reading an edge twice changes no extreme.
template <int SIDE>
INLINE void find_extremes(const Arguments& a, const Element* x, int top, int left, Run& least, Run& most) {
  const i64 row_stride = a.x_strides[a.row_axis], column_stride = a.x_strides[a.column_axis];
  const int last_row = min(top + a.pool_size, a.height) - 1, last_column = min(left + a.pool_size, a.width) - 1;
  for (int row = max(top, 0); row <= last_row; row += SIDE)
    for (int column = max(left, 0); column <= last_column; column += SIDE) {
#pragma unroll
      for (int i = 0; i < SIDE * SIDE; i++) {
        const i64 offset = min(row + i / SIDE, last_row) * row_stride + min(column + i % SIDE, last_column) * column_stride;
        const Run run = *(const Run*)(x + offset);
        most = larger(most, run);
#pragma unroll
        for (int w = 0; w < RUN_WORDS; w++) least.words[w] = smaller_pair(least.words[w], run.words[w]);
      }
    }
}

// `pool` for whole, aligned runs and a monotonic epilogue, which then need only see a window's extremes.
extern "C" __global__ void __launch_bounds__(THREADS) pool_extremes(const __grid_constant__ Arguments a) {
  Index index = index_of(a, blockIdx.x * THREADS + threadIdx.x);
  index.along[0] *= RUN;
  await_previous_kernel();
  if (index.along[3] >= a.sizes[3]) return;
  const int top = index.get(a.row_axis) * a.pool_stride - a.pool_padding;
  const int left = index.get(a.column_axis) * a.pool_stride - a.pool_padding;
  Index map = index;
  map.set(a.row_axis, 0), map.set(a.column_axis, 0);
  const Element* x = a.operands.x + map.offset(a.x_strides);
  Run least, most;
#pragma unroll
  for (int i = 0; i < RUN; i++) least.elements[i] = to_element(-MINUS_INFINITY), most.elements[i] = to_element(MINUS_INFINITY);
  if (a.pool_size <= 2)
    find_extremes<2>(a, x, top, left, least, most);
  else
    find_extremes<3>(a, x, top, left, least, most);
  const Terms terms = terms_at(a, index, RUN);
  most = apply_epilogue(a, terms, most, {});
  if (a.operands.scale) most = larger(most, apply_epilogue(a, terms, least, {}));  // It may be negative.
  store_run(a.operands.y + index.offset(a.y_strides), a.y_strides[0], RUN, most);
}
#endif
