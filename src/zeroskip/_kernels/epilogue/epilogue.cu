// One pass from any strides to any strides: y = pool(activation(x * scale + bias + residual)).
//
// The host orders the four axes so that y runs fastest along axis 0, and a thread handles a run of up
// to eight elements along it. Where x runs fastest along another axis, that is axis 1, and a thread of
// `transpose` turns an 8 x 8 block, so both sides move 16 bytes at a time. If one of those two is short,
// it is axis 0 and `stream` does the work.
//
// With HAS_SCALES, X_TYPE may be any type of runs.cuh, and each of the four scales may be null.
#include "epilogue.cuh"
#include "runs.cuh"

constexpr int THREADS = 128;

struct Arguments {
  Operands operands;
  i64 x_strides[4], residual_strides[4], y_strides[4];
  int sizes[4];  // of y
  int channel_axis, activation, bias_is_float;
  int run, pool_size, pool_stride, pool_padding, row_axis, column_axis, height, width;  // for `pool`
  Divisor by_steps[3];  // How many threads, or warps of `transpose`, lie along each of the first axes.
  int sample_axis;      // -1 where all samples have one scale.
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

// A result has this type until it is rounded to eight bits, which follows the pool.
constexpr int RESULT_TYPE = Y_TYPE >= INT8 ? FLOAT32 : Y_TYPE;
typedef Run<X_TYPE> XRun;
typedef Run<RESIDUAL_TYPE> ResidualRun;
typedef Run<RESULT_TYPE> Result;
typedef Run<Y_TYPE> YRun;

INLINE const XRun::Type* x_at(const Arguments& a, const Index& index) { return (const XRun::Type*)a.operands.x + index.offset(a.x_strides); }

INLINE ResidualRun residual_run(const Arguments& a, const Index& index, int count) {
  if (!a.operands.residual) return {};
  return load_run<RESIDUAL_TYPE>(a.operands.residual + index.offset(a.residual_strides), a.residual_strides[0], count);
}

// The scale and the bias of each element of a run.
struct Terms {
  float scale[RUN], bias[RUN], residual_scale[RUN];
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
INLINE Terms affine_at(const Arguments& a, const Index& index, int count) {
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
    const Run<DTYPE> bias = load_run<DTYPE>((const Element*)operands.bias + channel, 1, count);
#pragma unroll
    for (int i = 0; i < RUN; i++) terms.bias[i] = value_at(bias, i);
  }
  return terms;
}

// For each element of a run, from a vector that lies along `axis`. An absent one holds ones.
INLINE Run<FLOAT32> scales_at(const float* scales, int axis, const Index& index, int count) {
  const float shared = scales && axis != 0 ? scales[axis > 0 ? index.get(axis) : 0] : 1.f;
  Run<FLOAT32> run;
#pragma unroll
  for (int i = 0; i < RUN; i++) run.elements[i] = shared;
  if (scales && axis == 0) load_floats(run.elements, scales + index.along[0], count);
  return run;
}

INLINE Terms terms_at(const Arguments& a, const Index& index, int count) {
  Terms terms = affine_at(a, index, count);
#if HAS_SCALES
  const Run<FLOAT32> weight = scales_at(a.operands.weight_scale, a.channel_axis, index, count);
  const Run<FLOAT32> sample = scales_at(a.operands.sample_scale, a.sample_axis, index, count);
  const Run<FLOAT32> residual = scales_at(a.operands.residual_scale, a.channel_axis, index, count);
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    terms.scale[i] *= weight.elements[i] * sample.elements[i];
    terms.residual_scale[i] = residual.elements[i];
  }
#endif
  return terms;
}

INLINE bool is_copy(const Arguments& a) {
  const Operands& operands = a.operands;
#if HAS_SCALES
  if (X_TYPE != Y_TYPE || operands.weight_scale || operands.sample_scale || operands.output_scale) return false;
#endif
  return !operands.scale && !operands.bias && !operands.residual && a.activation == IDENTITY;
}

// The epilogue up to the pool. `affine(i)` is that of the run's element i.
template <typename AffineAt, int TYPE>
INLINE Result apply_epilogue(const Arguments& a, AffineAt affine, const Run<TYPE>& run, const ResidualRun& residual) {
  if constexpr (TYPE == RESULT_TYPE)
    if (is_copy(a)) return run;
  Run<FLOAT32> values;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    values.elements[i] = affine(i)(value_at(run, i));
    if constexpr (HAS_SCALES)
      values.elements[i] += value_at(residual, i) * affine.residual_scale[i];
    else
      values.elements[i] += value_at(residual, i);
  }
#pragma unroll
  for (int i = 0; i < RUN; i++) values.elements[i] = activate(values.elements[i], a.activation);
  return narrowed<RESULT_TYPE>(values);
}

// The epilogue after the pool.
INLINE YRun rounded(const Arguments& a, const Index& index, int count, Result result) {
#if Y_TYPE >= INT8
  if (a.operands.output_scale) {
    const Run<FLOAT32> scales = scales_at(a.operands.output_scale, a.channel_axis, index, count);
#pragma unroll
    for (int i = 0; i < RUN; i++) result.elements[i] *= reciprocal_of_scale(scales.elements[i]);
  }
  return narrowed<Y_TYPE>(result);
#else
  return result;
#endif
}

// All of an epilogue that has no pool.
template <bool RUNS_OF_CHANNELS>
INLINE YRun finished(const Arguments& a, const Index& index, int count, const XRun& run, const ResidualRun& residual) {
#if HAS_SCALES
#if X_TYPE == Y_TYPE
  if (is_copy(a)) return run;
#endif
  return rounded(a, index, count, apply_epilogue(a, terms_at(a, index, count), run, residual));
#else
  if (RUNS_OF_CHANNELS) return apply_epilogue(a, terms_at(a, index, count), run, residual);
  // Without the registers that Terms takes.
  const int channel = index.get(a.channel_axis);
  Affine affine;
  auto load = [&](int i) {
    if (i == 0 || (a.channel_axis == 0 && i < count)) affine = affine_of(a.operands, a.bias_is_float, channel + i);
    return affine;
  };
  return apply_epilogue(a, load, run, residual);
#endif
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
  const XRun run = load_run<X_TYPE>(x_at(a, index), a.x_strides[0], count);
  const YRun result = finished<RUNS_OF_CHANNELS>(a, index, count, run, residual_run(a, index, count));
  store_run(a.operands.y + index.offset(a.y_strides), a.y_strides[0], count, result);
}

extern "C" __global__ void __launch_bounds__(THREADS) stream(const __grid_constant__ Arguments a) { stream_run<false>(a); }

extern "C" __global__ void __launch_bounds__(THREADS) stream_channels(const __grid_constant__ Arguments a) { stream_run<true>(a); }

// Eight aligned runs, eight apart along axis 1. With no branch between them, all their loads are in flight at once.
template <typename RunOf>
INLINE void write_whole_runs(const Arguments& a, Index index, const ResidualElement* residual, YElement* destination, RunOf run_of) {
  ResidualRun residuals[8] = {};
  if (a.operands.residual)
#pragma unroll
    for (int i = 0; i < 8; i++) residuals[i] = *(const ResidualRun*)(residual + 8 * i * a.residual_strides[1]);
#pragma unroll
  for (int i = 0; i < 8; i++, index.along[1] += 8)
    *(YRun*)(destination + 8 * i * a.y_strides[1]) = finished<false>(a, index, RUN, run_of(i), residuals[i]);
}

// A warp turns 32 x 64 elements. It reads 64 adjacent ones of each of 32 rows, and then trades runs
// through shared memory, so that neighbouring lanes also write neighbouring bytes.
extern "C" __global__ void __launch_bounds__(THREADS) transpose(const __grid_constant__ Arguments a) {
  __shared__ XRun traded[THREADS / 32][4 * 8 * RUN];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Index corner = index_of(a, blockIdx.x * (THREADS / 32) + warp);
  corner.along[0] *= 4 * RUN, corner.along[1] *= 8 * RUN;
  await_previous_kernel();
  if (corner.along[3] >= a.sizes[3]) return;
  auto place = [](u32 run, u32 row) { return (row * 4 + run) ^ row / RUN; };

  Index from = corner;
  from.along[0] += lane / 8 * RUN, from.along[1] += lane % 8 * RUN;
  const XRun::Type* source = x_at(a, from);
  const int length = min(RUN, a.sizes[1] - from.along[1]), rows = a.sizes[0] - from.along[0];
  XRun block[RUN];
  if (length == RUN && rows >= RUN && is_aligned(source, a.x_strides[0])) {
#pragma unroll
    for (int i = 0; i < RUN; i++) block[i] = *(const XRun*)(source + i * a.x_strides[0]);
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++) block[i] = load_run<X_TYPE>(source + i * a.x_strides[0], 1, i < rows ? length : 0);
  }
#pragma unroll
  for (int j = 0; j < RUN; j++) {
    XRun run;
#pragma unroll
    for (int i = 0; i < RUN; i++) run.elements[i] = block[i].elements[j];
    traded[warp][place(lane / 8, lane % 8 * RUN + j)] = run;
  }
  __syncwarp();

  Index to = corner;
  to.along[0] += lane % 4 * RUN, to.along[1] += lane / 4;
  YElement* destination = a.operands.y + to.offset(a.y_strides);
  const int count = min(RUN, a.sizes[0] - to.along[0]);
  if (count <= 0) return;
  const ResidualElement* residual = a.operands.residual + to.offset(a.residual_strides);
  const bool is_whole = count == RUN && to.along[1] + 56 < a.sizes[1] && a.y_strides[0] == 1 && is_aligned(destination, a.y_strides[1]);
  if (is_whole && (!a.operands.residual || (a.residual_strides[0] == 1 && is_aligned(residual, a.residual_strides[1])))) {
    write_whole_runs(a, to, residual, destination, [&](int i) { return traded[warp][place(lane % 4, lane / 4 + 8 * i)]; });
    return;
  }
#pragma unroll 1
  for (u32 row = lane / 4; row < 8 * RUN && to.along[1] < a.sizes[1]; row += 8) {
    const YRun run = finished<false>(a, to, count, traded[warp][place(lane % 4, row)], residual_run(a, to, count));
    store_run(destination, a.y_strides[0], count, run);
    to.along[1] += 8, destination += 8 * a.y_strides[1];
  }
}

// A run lies along the batch or the channels. Where y runs fastest along a pooled axis, `run` is 1.
extern "C" __global__ void __launch_bounds__(THREADS, HAS_SCALES ? 3 : DTYPE == 2 ? 4 : 5) pool(const __grid_constant__ Arguments a) {
  Index index = index_of(a, blockIdx.x * THREADS + threadIdx.x);
  index.along[0] *= a.run;
  await_previous_kernel();
  if (index.along[3] >= a.sizes[3]) return;
  int count = min(a.run, a.sizes[0] - index.along[0]);
  YElement* destination = a.operands.y + index.offset(a.y_strides);
  int top = index.get(a.row_axis) * a.pool_stride - a.pool_padding;
  int left = index.get(a.column_axis) * a.pool_stride - a.pool_padding;
  const Terms terms = terms_at(a, index, count);
  Result best = infinities<RESULT_TYPE>(true);
  for (int row = max(top, 0); row < min(top + a.pool_size, a.height); row++)
    for (int first = 0; first < a.pool_size; first += 3) {
      // Three loads in flight. Reading an edge twice leaves a maximum as it is.
      Index places[3];
      XRun runs[3];
#pragma unroll
      for (int i = 0; i < 3; i++) {
        places[i] = index;
        places[i].set(a.row_axis, row);
        places[i].set(a.column_axis, max(0, min(left + min(first + i, a.pool_size - 1), a.width - 1)));
        runs[i] = load_run<X_TYPE>(x_at(a, places[i]), a.x_strides[0], count);
      }
#pragma unroll
      for (int i = 0; i < 3; i++)
        if (first + i < a.pool_size) best = larger(best, apply_epilogue(a, terms, runs[i], residual_run(a, places[i], count)));
    }
  store_run(destination, a.y_strides[0], count, rounded(a, index, count, best));
}

#if X_TYPE != FLOAT32 && X_TYPE != INT32 && __CUDA_ARCH__ >= 800
typedef Run<X_TYPE >= INT8 ? FLOAT16 : X_TYPE> Pairs;

// Reads a window in squares of SIDE runs, all in flight at once. Reading an edge twice changes no extreme.
template <int SIDE>
INLINE void find_extremes(const Arguments& a, const XRun::Type* x, int top, int left, Pairs& least, Pairs& most) {
  const i64 row_stride = a.x_strides[a.row_axis], column_stride = a.x_strides[a.column_axis];
  const int last_row = min(top + a.pool_size, a.height) - 1, last_column = min(left + a.pool_size, a.width) - 1;
  for (int row = max(top, 0); row <= last_row; row += SIDE)
    for (int column = max(left, 0); column <= last_column; column += SIDE) {
#pragma unroll
      for (int i = 0; i < SIDE * SIDE; i++) {
        const i64 offset = min(row + i / SIDE, last_row) * row_stride + min(column + i % SIDE, last_column) * column_stride;
        const Pairs run = in_pairs(XRun(*(const XRun*)(x + offset)));
        most = larger(most, run), least = smaller(least, run);
      }
    }
}

// Left to itself, ptxas for Ampere at times spills to save two registers.
#if __CUDA_ARCH__ < 900
#define EXTREMES_BOUNDS __launch_bounds__(THREADS, 6)
#else
#define EXTREMES_BOUNDS __launch_bounds__(THREADS)
#endif

// `pool` for whole, aligned runs and a monotonic epilogue, which then need only see a window's extremes.
extern "C" __global__ void EXTREMES_BOUNDS pool_extremes(const __grid_constant__ Arguments a) {
  Index index = index_of(a, blockIdx.x * THREADS + threadIdx.x);
  index.along[0] *= RUN;
  await_previous_kernel();
  if (index.along[3] >= a.sizes[3]) return;
  const int top = index.get(a.row_axis) * a.pool_stride - a.pool_padding;
  const int left = index.get(a.column_axis) * a.pool_stride - a.pool_padding;
  Index map = index;
  map.set(a.row_axis, 0), map.set(a.column_axis, 0);
  const XRun::Type* x = x_at(a, map);
  Pairs least = infinities<Pairs::CODE>(false), most = infinities<Pairs::CODE>(true);
  if (a.pool_size <= 2)
    find_extremes<2>(a, x, top, left, least, most);
  else
    find_extremes<3>(a, x, top, left, least, most);
  const Terms terms = terms_at(a, index, RUN);
  Result best = apply_epilogue(a, terms, most, {});
  if (a.operands.scale) best = larger(best, apply_epilogue(a, terms, least, {}));  // It may be negative.
  store_run(a.operands.y + index.offset(a.y_strides), a.y_strides[0], RUN, rounded(a, index, RUN, best));
}
#endif
