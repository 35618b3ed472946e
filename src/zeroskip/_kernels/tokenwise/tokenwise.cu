// A norm or a gate, and the rounding of its result to eight bits. rows.py gives the formulas.
//
// A thread keeps RUNS runs of 8 features in registers, so each tensor is read once. A team is the threads of
// a block that share a row: the whole block, or a few lanes of a warp. `parts` neighbouring blocks may share
// a row too. They are one cluster if it has a sum or a scale.
//
// `kernel` needs whole, aligned runs in every tensor. `ragged` takes any, and can write feature-major.
//
// Constants: KIND, RUNS, X_IS_FLOAT, GAIN_IS_FLOAT, HAS_OTHER, IS_STATIC. Y_TYPE is that of `rounded`, if any.
#include "epilogue.cuh"
#include "runs.cuh"
#include "sample_scales.cuh"
#if IS_HOPPER
#include "tma.cuh"
#endif

enum Kind { COPY, GATE, RMS_NORM, LAYER_NORM };

constexpr int MOST_THREADS = 1024, MOST_WARPS_IN_ROW = 64;
constexpr bool IS_NORM = KIND >= RMS_NORM, ROUNDS = Y_TYPE >= INT8;
// Beyond that the registers cannot hold the gains and the scales beside x.
constexpr bool LOADS_EARLY = RUNS <= 2 && (DTYPE != 2 || !IS_NORM || RUNS == 1);

struct Arguments {
  const Input* x;
  const Element* other;
  const Gain *gain, *bias;  // They may be null, and so may y.
  const float* input_scales;
  Element* y;
  unsigned char* rounded;
  float* sample_scales;
  i64 x_strides[2], other_strides[2], y_strides[2], rounded_strides[2];
  int rows, width, rows_in_block, has_fixed_terms;
  float epsilon, offset, share;  // `share` is 1 / width.
  Divisor by_heads, by_team, by_parts;
};

// Of magnitudes, with NaN on top.
struct Largest {
  INLINE float of(float a, float b) { return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b))); }
};
#if __CUDA_ARCH__ >= 800
template <>
__device__ __forceinline__ float across_lanes<Largest>(float value, int lanes) {
  const u32 team = lanes >= 32 ? ALL_LANES : (1u << lanes) - 1 << (threadIdx.x % 32 & -lanes);
  return __uint_as_float(__reduce_max_sync(team, __float_as_uint(value)));
}
#endif

// Where the warps of a row meet, once.
struct Meeting {
  u64 barrier;
  float slots[MOST_WARPS_IN_ROW];
};

// A cluster's own barrier would first wait for all of its writes to memory.
INLINE void prepare_cluster(const Arguments& a, Meeting (&meetings)[3]) {
#if IS_HOPPER
  if (threadIdx.x < 3) {
    const u32 barrier = shared_address(&meetings[threadIdx.x].barrier);
    barrier_init(barrier, 1);
    barrier_expect(barrier, a.by_parts.value * a.by_team.value / 32 * sizeof(float));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// Every thread of the row gets the same result.
template <typename Combine>
INLINE float across_row(const Arguments& a, int part, float value, Meeting& meeting) {
  const int team = a.by_team.value, parts = a.by_parts.value, lane = threadIdx.x % 32, warps = team / 32;
  value = across_lanes<Combine>(value, team);
  if (team <= 32) return value;
  float* slot = meeting.slots + part * warps + threadIdx.x / 32;
  if (parts == 1) {
    if (lane == 0) *slot = value;
    __syncthreads();
  } else {
#if IS_HOPPER
    if (lane < parts)
      asm volatile("{.reg .u32 slot, barrier; mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                   "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [barrier];}"
                   ::"r"(shared_address(slot)), "r"(shared_address(&meeting.barrier)), "r"(lane), "r"(__float_as_uint(value))
                   : "memory");
    barrier_wait(shared_address(&meeting.barrier), 0);
#endif
  }
  auto from = [&](int warp) { return warp < parts * warps ? meeting.slots[warp] : 0.f; };
  return across_lanes<Combine>(Combine::of(from(lane), from(lane + 32)), 32);
}

template <bool IS_WHOLE>
INLINE void run(const Arguments& a) {
  __shared__ Meeting meetings[3];
  let_next_kernel_start();  // This one is short, and the layer after it can fetch its weight meanwhile.
  const Quotient block = a.by_parts.divide(blockIdx.x), thread = a.by_team.divide(threadIdx.x);
  const int part = block.rest, row = block.whole * a.rows_in_block + thread.whole;
  const int step = a.by_team.value * RUN, first = part * RUNS * step + thread.rest * RUN;
  const Quotient token = a.by_heads.divide(row);
  const Input* x = a.x + token.whole * a.x_strides[0] + token.rest * a.x_strides[1] + first;
  const Element* other = a.other + token.whole * a.other_strides[0] + token.rest * a.other_strides[1] + first;
  const int length = row < a.rows ? a.width - first : 0;
#define EACH_RUN _Pragma("unroll") for (int r = 0, at = 0; r < RUNS; r++, at += step)
#define EACH_ELEMENT _Pragma("unroll") for (int i = 0; i < RUN; i++)

  Run<Gain> gains[RUNS], biases[RUNS];
  Run<float> scales[RUNS];
  auto load_terms = [&](int r, int at) {
    if (IS_NORM && a.gain) gains[r].template load<IS_WHOLE>(a.gain + first + at, length - at);
    if (KIND == LAYER_NORM && a.bias) biases[r].template load<IS_WHOLE>(a.bias + first + at, length - at);
    if (ROUNDS) scales[r].template load<IS_WHOLE>(a.input_scales + first + at, length - at);
  };
  if (IS_NORM && !a.has_fixed_terms) await_previous_kernel();
  if (LOADS_EARLY) EACH_RUN load_terms(r, at);
  if ((IS_NORM || ROUNDS) && a.by_parts.value > 1) prepare_cluster(a, meetings);
  await_previous_kernel_after((u32)((u64)x | (HAS_OTHER ? (u64)other : 0)) | step);

  Run<Input> xs[RUNS];
  Run<Element> others[RUNS];
  EACH_RUN {
    xs[r].template load<IS_WHOLE>(x + at, length - at);
    if (HAS_OTHER && LOADS_EARLY) others[r].template load<IS_WHOLE>(other + at, length - at);
  }
  // While x is on its way.
  auto invert_scales = [&](int r) {
    if (ROUNDS) EACH_ELEMENT {
      scales[r].words[i] = __float_as_uint(reciprocal_of_scale(scales[r][i]));
      asm volatile("" : "+r"(scales[r].words[i]));
    }
  };
  if (LOADS_EARLY) EACH_RUN invert_scales(r);
  auto exists = [&](int at, int i) { return length - at > (IS_WHOLE ? 0 : i); };
  float centre = 0.f, factor = 1.f;
  if (KIND == LAYER_NORM) {
    EACH_RUN EACH_ELEMENT centre += xs[r][i];
    centre = across_row<Sum>(a, part, centre, meetings[0]) * a.share;
  }
  auto centred = [&](int r, int at, int i) { return KIND != LAYER_NORM ? xs[r][i] : exists(at, i) ? xs[r][i] - centre : 0.f; };
  if (IS_NORM) {
    float sums[2] = {};
    EACH_RUN EACH_ELEMENT sums[i % 2] = fmaf(centred(r, at, i), centred(r, at, i), sums[i % 2]);
    factor = rsqrtf(fmaf(across_row<Sum>(a, part, sums[0] + sums[1], meetings[1]), a.share, a.epsilon));
  }

  const i64 y_step = IS_WHOLE ? 1 : a.y_strides[1], rounded_step = IS_WHOLE ? 1 : a.rounded_strides[1];
  const float offset = a.gain ? a.offset : 1.f;
  float scaled[RUNS][RUN];
  u32 largest = 0;
  EACH_RUN {
    if (!LOADS_EARLY) {
      load_terms(r, at);
      if (HAS_OTHER) others[r].template load<IS_WHOLE>(other + at, length - at);
      invert_scales(r);
    }
    float values[RUN];
    EACH_ELEMENT {
      values[i] = KIND == GATE ? activate(xs[r][i], IDENTITY) * others[r][i] : centred(r, at, i);
      if (IS_NORM) values[i] = values[i] * factor * (gains[r][i] + offset);
      if (KIND == LAYER_NORM) values[i] += biases[r][i];
      if (IS_NORM && HAS_OTHER) values[i] += others[r][i];
    }
    // What is rounded is y as it would be stored, so the result is that of two launches.
    const Run<Element> y = Run<Element>::of(values);
    if (!ROUNDS || (KIND != COPY && a.y))
      y.template store<IS_WHOLE>(a.y + row * a.y_strides[0] + (first + at) * y_step, length - at, y_step);
    if (ROUNDS) EACH_ELEMENT {
      scaled[r][i] = exists(at, i) ? (KIND == COPY ? values[i] : y[i]) * scales[r][i] : 0.f;
      largest = larger_magnitude(largest, scaled[r][i]);
    }
  }
  if constexpr (ROUNDS) {
    auto store = [&](float by) {
      EACH_RUN {
        const float* v = scaled[r];
        Run<unsigned char> bytes;
        bytes.words[0] = to_bytes<Y_TYPE>(v[0] * by, v[1] * by, v[2] * by, v[3] * by);
        bytes.words[1] = to_bytes<Y_TYPE>(v[4] * by, v[5] * by, v[6] * by, v[7] * by);
        bytes.store<IS_WHOLE>(a.rounded + row * a.rounded_strides[0] + (first + at) * rounded_step, length - at, rounded_step);
      }
    };
    if (IS_STATIC) store(1.f);
    const float scale = scale_for(__float_as_uint(across_row<Largest>(a, part, __uint_as_float(largest), meetings[2])));
    if (!IS_STATIC) store(reciprocal_of_scale(scale));
    if (first == 0 && row < a.rows) a.sample_scales[row] = scale;
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) kernel(const __grid_constant__ Arguments a) { run<true>(a); }
extern "C" __global__ void __launch_bounds__(MOST_THREADS) ragged(const __grid_constant__ Arguments a) { run<false>(a); }
