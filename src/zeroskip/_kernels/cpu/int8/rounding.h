// Rounds an input to int8, as `round_input` of _model/rounding.py does.
#pragma once

#include "output.h"

// A tensor as lines, which run along the last of three axes: samples, channels and pixels in some order.
typedef struct {
  i64 sizes[3], x[3], y[3];
  i64 sample_axis, channel_axis, is_static;
  i64 grain;
} Rounding;

typedef struct {
  const Rounding* plan;
  const float *x, *scales, *inverses;  // For each channel.
  int8_t* y;
  int32_t* largest;  // For each sample, the bits of its largest magnitude. Those of NaN are above all others.
  float *sample_scales, *sample_inverses;
  bool measures, writes;
} Sweep;

// One correction makes a product with the inverse as exact as a division, which is several times slower.
// It turns infinity into NaN, as a fitted scale does anyway.
INLINE vec quotient(vec x, vec divisor, vec inverse, const bool keeps_infinity) {
#ifdef HAS_AVX
  vec guess = x * inverse;
  IN_REGISTER(guess);
  vec corrected = guess + (x - guess * divisor) * inverse;
  return keeps_infinity ? choose(corrected == corrected, corrected, guess) : corrected;
#else
  return x / divisor;
#endif
}

INLINE ivec larger_integers(ivec a, ivec b) {
#ifdef HAS_AVX
  __asm__("vpmaxsd %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
#else
  return a ^ ((a ^ b) & (b > a));
#endif
}

INLINE void raise_to(int32_t* largest, int32_t bits) {
  int32_t seen = __atomic_load_n(largest, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(largest, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

INLINE void settle_sample(const Sweep* sweep, i64 sample) {
  float largest;
  memcpy(&largest, sweep->largest + sample, sizeof largest);
  const float fitted = largest / 127 > 0x1p-100f ? largest / 127 : 0x1p-100f;
  const float scale = !sweep->plan->is_static ? fitted + largest * 0 : largest == largest ? 1 : largest;
  sweep->sample_scales[sample] = scale, sweep->sample_inverses[sample] = 1 / scale;
}

// Of one line. Where it runs along the samples it raises `largest`, a vector at a time.
INLINE void sweep_lanes(const Sweep* given, const i64 index[3], int32_t* largest, const bool measures,
                        const bool writes, const bool is_token) {
  const Sweep sweep = *given;
  const Rounding* plan = sweep.plan;
  const i64 length = plan->sizes[2], x_step = is_token ? 1 : plan->x[2], y_step = is_token ? 1 : plan->y[2];
  const i64 sample = index[plan->sample_axis], channel = index[plan->channel_axis];
  const bool along_samples = !is_token && plan->sample_axis == 2, along_channels = is_token || plan->channel_axis == 2;
  const float* x = sweep.x + index[0] * plan->x[0] + index[1] * plan->x[1];
  int8_t* y = sweep.y + index[0] * plan->y[0] + index[1] * plan->y[1];
  vec scale = splat(sweep.scales[channel]), inverse = splat(sweep.inverses[channel]);
  vec sample_scale = splat(measures ? 1 : sweep.sample_scales[sample]);
  vec sample_inverse = splat(measures ? 1 : sweep.sample_inverses[sample]);
  const i64 count = is_token ? LANES : smaller(LANES, length);
  const Spread x_spread = evenly(count, 0, x_step), y_spread = evenly(count, 0, y_step);
  ivec most = {0};
  for (i64 next = 0; next < length; next += LANES) {
    const i64 i = smaller(next, length - count);  // The last vector may overlap the one before.
    if (measures) __builtin_prefetch(x + i + 512, 0, 2);
    if (along_channels) scale = load(sweep.scales + i), inverse = load(sweep.inverses + i);
    vec value = quotient(gather_lanes(x, false, i * x_step, x_spread), scale, inverse, measures && writes);
    if (!measures) {
      if (along_samples) sample_scale = load(sweep.sample_scales + i), sample_inverse = load(sweep.sample_inverses + i);
      value = quotient(value, sample_scale, sample_inverse, false);
    } else if (along_samples) {
      store_integers(largest + i, larger_integers(load_integers(largest + i), (ivec)value & INT32_MAX));
    } else {
      most = larger_integers(most, (ivec)value & INT32_MAX);
    }
    if (writes) scatter_lanes(y, true, i * y_step, y_spread, value);
  }
  if (measures && !along_samples) store_integers(largest, larger_integers(load_integers(largest), most));
}

// Most lines are a token or a pixel whose channels are adjacent, and those get a loop without branches.
INLINE void sweep_line(const Sweep* sweep, const i64 index[3], int32_t* largest, const bool measures,
                       const bool writes) {
  const Rounding* plan = sweep->plan;
  if (plan->channel_axis == 2 && plan->sizes[2] >= LANES && plan->x[2] == 1 && plan->y[2] == 1)
    sweep_lanes(sweep, index, largest, measures, writes, true);
  else
    sweep_lanes(sweep, index, largest, measures, writes, false);
}

// The samples' scales are fitted while each is in the cache, if each is one line.
INLINE bool has_a_sample_a_line(const Rounding* plan) {
  return plan->sample_axis != 2 && plan->sizes[1 - plan->sample_axis] == 1;
}

INLINE size_t largest_bytes(const Rounding* plan) {
  return in_whole_lines(((plan->sample_axis == 2 ? plan->sizes[2] : 0) + LANES) * sizeof(int32_t));
}

// The units of work are lines.
static void sweep_lines(i64 begin, i64 end, void* context) {
  const Sweep* sweep = ((Job*)context)->plan;
  const Rounding* plan = sweep->plan;
  int32_t* largest = (int32_t*)scratch(context, largest_bytes(plan));
  if (!largest) return;
  memset(largest, 0, largest_bytes(plan));
  i64 index[3] = {begin / plan->sizes[1], begin % plan->sizes[1], 0};
  for (i64 line = begin; line < end; line++) {
    const i64 sample = index[plan->sample_axis];
    if (sweep->measures && plan->is_static) sweep_line(sweep, index, largest, true, true);
    if (sweep->measures && !plan->is_static) sweep_line(sweep, index, largest, true, false);
    const bool ends_sample = plan->sample_axis == 1 || index[1] + 1 == plan->sizes[1] || line + 1 == end;
    if (sweep->measures && plan->sample_axis != 2 && ends_sample) {
      int32_t most = 0;
      for (int lane = 0; lane < LANES; lane++) most = larger(most, largest[lane]);
      raise_to(sweep->largest + sample, most);
      store_integers(largest, (ivec){0});
    }
    if (sweep->writes && sweep->measures) settle_sample(sweep, sample);
    if (sweep->writes) sweep_line(sweep, index, largest, false, true);
    if (++index[1] == plan->sizes[1]) index[1] = 0, index[0]++;
  }
  for (i64 i = 0; sweep->measures && plan->sample_axis == 2 && i < plan->sizes[2]; i++)
    raise_to(sweep->largest + i, largest[i]);
}

static int round_samples(const Rounding* plan, const float* x, const float* input_scales, int8_t* y,
                         float* sample_scales) {
  const i64 samples = plan->sizes[plan->sample_axis], channels = plan->sizes[plan->channel_axis];
  const size_t per_sample = in_whole_lines((samples + LANES) * 4), per_channel = in_whole_lines((channels + LANES) * 4);
  char* memory = scratch(&(Job){0}, largest_bytes(plan) + 3 * per_sample + 2 * per_channel);
  if (!memory) return 1;
  memory += largest_bytes(plan);
  float *scales = carve(&memory, per_channel), *inverses = carve(&memory, per_channel);
  for (i64 i = 0; i < channels; i += LANES) {
    vec some = load_some(input_scales + i, channels - i);
    some = choose(some == 0, splat(1), some);  // Lanes past the end must not make NaN.
    store(scales + i, some), store(inverses + i, 1 / some);
  }
  memset(memory, 0, 3 * per_sample);
  Sweep sweep = {plan, x, scales, inverses, y, carve(&memory, per_sample), .measures = true};
  sweep.sample_scales = carve(&memory, per_sample), sweep.sample_inverses = carve(&memory, per_sample);
  sweep.writes = !plan->is_static && has_a_sample_a_line(plan);
  const i64 lines = plan->sizes[0] * plan->sizes[1];
  if (share_out(sweep_lines, lines, plan->grain, &sweep)) return 1;
  for (i64 sample = 0; !sweep.writes && sample < samples; sample++) settle_sample(&sweep, sample);
  memcpy(sample_scales, sweep.sample_scales, samples * sizeof(float));
  if (plan->is_static || sweep.writes) return 0;
  sweep.measures = false, sweep.writes = true;
  return share_out(sweep_lines, lines, plan->grain, &sweep);
}
