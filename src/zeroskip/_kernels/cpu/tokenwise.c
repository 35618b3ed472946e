// A norm or a gate, and the rounding of its result. _kernels/tokenwise/rows.py gives the formulas.
#include "int8/rounding.h"

enum { COPY, GATE, RMS_NORM, LAYER_NORM };
// Feature-major tokens come as one long row, which threads share in pieces.
enum { PIECE = 4096, GATES_AT_ONCE = 8 };

typedef struct {
  i64 formula, activation, count, heads, width;
  i64 x[2], other[2];
  i64 is_static, least_elements;
  float epsilon, offset;
} Tokenwise;

typedef struct {
  const Tokenwise* plan;
  const float *x, *other, *gain, *bias;
  float* y;
} TokenwiseCall;

INLINE const float* row_in(const float* tensor, const i64 strides[2], i64 row, i64 heads) {
  return tensor ? tensor + row / heads * strides[0] + row % heads * strides[1] : NULL;
}

INLINE void store_first(float* to, vec value, i64 count) {
  if (count >= LANES)
    store(to, value);
  else
    memcpy(to, &value, count * sizeof(float));
}

// Of x - centre, or of its square.
INLINE float mean_of(const float* x, i64 width, float centre, const bool squares) {
  vec sums[4] = {0};
  i64 i = 0;
  for (; i + 4 * LANES <= width; i += 4 * LANES) {
    UNROLL for (int k = 0; k < 4; k++) {
      const vec value = load(x + i + k * LANES) - centre;
      sums[k] += squares ? value * value : value;
    }
  }
  const vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (; i < width; i++) total += squares ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
  for (int lane = 0; lane < LANES; lane++) total += sum[lane];
  return total / width;
}

static void normalize_rows(i64 begin, i64 end, void* job) {
  const TokenwiseCall call = *(const TokenwiseCall*)((Job*)job)->plan;
  const Tokenwise plan = *call.plan;
  for (i64 row = begin; row < end; row++) {
    const float *x = row_in(call.x, plan.x, row, plan.heads), *other = row_in(call.other, plan.other, row, plan.heads);
    const float centre = plan.formula == LAYER_NORM ? mean_of(x, plan.width, 0, false) : 0;
    const float factor = 1 / __builtin_sqrtf(mean_of(x, plan.width, centre, true) + plan.epsilon);
    for (i64 i = 0, left = plan.width; left > 0; i += LANES, left -= LANES) {
      vec value = (load_some(x + i, left) - centre) * factor;
      if (call.gain) value *= load_some(call.gain + i, left) + plan.offset;
      if (call.bias) value += load_some(call.bias + i, left);
      if (other) value += load_some(other + i, left);
      store_first(call.y + row * plan.width + i, value, left);
    }
  }
}

static void gate_pieces(i64 begin, i64 end, void* job) {
  const TokenwiseCall call = *(const TokenwiseCall*)((Job*)job)->plan;
  const Tokenwise plan = *call.plan;
  const i64 pieces = divided_up(plan.width, PIECE);
  for (i64 unit = begin; unit < end; unit++) {
    const i64 row = unit / pieces, first = unit % pieces * PIECE, last = smaller(first + PIECE, plan.width);
    const float *x = row_in(call.x, plan.x, row, plan.heads), *other = row_in(call.other, plan.other, row, plan.heads);
    for (i64 start = first; start < last; start += GATES_AT_ONCE * LANES) {
      const int count = smaller(GATES_AT_ONCE, divided_up(last - start, LANES));
      vec values[GATES_AT_ONCE];
#define EACH_VECTOR for (i64 k = 0, i = start; k < count; k++, i += LANES)
      EACH_VECTOR values[k] = load_some(x + i, last - i);
      activate_smoothly(values, count, plan.activation);
      EACH_VECTOR store_first(call.y + row * plan.width + i, values[k] * load_some(other + i, last - i), last - i);
    }
  }
}

// Returns zero on success.
int run_tokenwise(const Tokenwise* plan, const float* x, const float* other, const float* gain, const float* bias,
                  const float* input_scales, float* y, int8_t* rounded, float* sample_scales) {
  const i64 count = plan->count, width = plan->width, grain = divided_up(plan->least_elements, width);
  Rounding rounding = {.sizes = {count, 1, width}, .x = {width, 0, 1}, .y = {width, 0, 1},
                       .sample_axis = 0, .channel_axis = 2, .is_static = plan->is_static, .grain = grain};
  if (plan->formula == COPY) {
    rounding.x[0] = plan->x[0];
    return round_samples(&rounding, x, input_scales, rounded, sample_scales);
  }
  const TokenwiseCall call = {plan, x, other, gain, bias, y ? y : malloc(count * width * sizeof(float))};
  int failed = !call.y;
  if (!failed && plan->formula == GATE)
    failed = share_out(gate_pieces, count * divided_up(width, PIECE), larger(grain, plan->least_elements / PIECE), &call);
  else if (!failed)
    failed = share_out(normalize_rows, count, grain, &call);
  if (!failed && rounded) failed = round_samples(&rounding, call.y, input_scales, rounded, sample_scales);
  if (!y) free(call.y);
  return failed;
}
