// A step of cached attention on a CPU, in float32 or bfloat16. It has three parts:
//   1. Rotate the queries, and store the new keys and values.
//   2. On all threads, attend to each chunk of each key head's positions apart.
//   3. Merge the chunks. They do not depend on the number of threads, so neither does the result.
#include <math.h>

#include "../cpu/activation.h"
#include "../cpu/threads.h"

enum { CHUNK = 64, LARGEST_HEAD = 256 };

// cpu.py mirrors the next three structures.
typedef struct {
  i64 queries, keys, size, window, offset, is_bfloat16;
  i64 least_work;  // The multiplies of a vector that are worth a thread.
  double scale, softcap;  // A softcap of zero is none.
} Heads;

typedef struct {
  const void* data;
  i64 is_bfloat16;
  i64 head, token, feature;  // Strides.
} Input;

typedef struct {
  void* memory;
  const i64* rooms;  // [sequences][2], the first slot and the length.
  i64 slots, sequences;
  void* out;
  const i64* positions;
  i64 position_stride, tokens, rotated;
  Input q, k, v, cos, sin;
} Call;

typedef struct {
  i64 token, head, slot, count;
} Chunk;

// A row has `width` floats: those of a head, then zeros up to a whole vector.
typedef struct {
  const Heads* heads;
  const Call* call;
  i64 group, width;
  Chunk* chunks;
  float* queries;  // [tokens][queries][width]
  float* sums;     // [chunks][group][width], the weighted values.
  float* weights;  // [chunks][group][2], the highest score and the sum of the weights.
} Plan;

INLINE float element(const void* data, i64 index, bool is_bfloat16) {
  if (!is_bfloat16) return ((const float*)data)[index];
  union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t*)data)[index] << 16};
  return wide.value;
}

static void write_row(void* data, i64 index, const float* row, const Heads* heads) {
  if (!heads->is_bfloat16) return (void)memcpy((float*)data + index, row, heads->size * sizeof(float));
  for (i64 i = 0; i < heads->size; i++) {
    union { float value; uint32_t bits; } wide = {row[i]};
    ((uint16_t*)data)[index + i] = isnan(row[i]) ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
  }
}

static void read_row(float* row, Input x, i64 head, i64 token, i64 count) {
  i64 start = head * x.head + token * x.token;
  if (!x.is_bfloat16 && x.feature == 1) return (void)memcpy(row, (const float*)x.data + start, count * sizeof(float));
  for (i64 i = 0; i < count; i++) row[i] = element(x.data, start + i * x.feature, x.is_bfloat16);
}

static void rotate(float* row, const float* cosines, const float* sines, i64 half) {
  for (i64 i = 0; i < half; i++) {
    float low = row[i], high = row[half + i];
    row[i] = low * cosines[i] - high * sines[i];
    row[half + i] = high * cosines[half + i] + low * sines[half + i];
  }
}

// The heads of the values follow those of the keys.
INLINE i64 entry(const Plan* plan, i64 head, i64 slot) {
  return (plan->heads->offset + head * plan->heads->size) * plan->call->slots + slot * plan->heads->size;
}

// How many positions a token sees. An idle one sees none.
static i64 seen_by(const Heads* heads, const Call* call, i64 token) {
  i64 position = call->positions[token * call->position_stride];
  bool is_live = token < call->sequences && position >= 0 && position < call->rooms[2 * token + 1];
  return is_live ? smaller(position + 1, heads->window) : 0;
}

static void store_token(const Plan* plan, i64 token, i64 slot) {
  const Heads* heads = plan->heads;
  const Call* call = plan->call;
  float cosines[LARGEST_HEAD], sines[LARGEST_HEAD], row[LARGEST_HEAD];
  if (call->rotated) {
    read_row(cosines, call->cos, 0, token, call->rotated);
    read_row(sines, call->sin, 0, token, call->rotated);
  }
  for (i64 head = 0; head < heads->queries; head++) {
    float* query = plan->queries + (token * heads->queries + head) * plan->width;
    store(query + plan->width - LANES, splat(0));
    read_row(query, call->q, head, token, heads->size);
    rotate(query, cosines, sines, call->rotated / 2);
  }
  for (i64 head = 0; head < heads->keys; head++) {
    read_row(row, call->k, head, token, heads->size);
    rotate(row, cosines, sines, call->rotated / 2);
    write_row(call->memory, entry(plan, head, slot), row, heads);
    read_row(row, call->v, head, token, heads->size);
    write_row(call->memory, entry(plan, heads->keys + head, slot), row, heads);
  }
}

// A chunk of one head as rows of floats: in the cache if they are such there, and else in `spare`.
static const float* rows_of(const Plan* plan, i64 head, Chunk chunk, float* spare) {
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
  const void* memory = plan->call->memory;
  const i64 size = plan->heads->size, width = plan->width;
  const bool is_bfloat16 = plan->heads->is_bfloat16;
  i64 start = entry(plan, head, chunk.slot);
  if (!is_bfloat16 && size == width) return (const float*)memory + start;
  for (float* row = spare; row < spare + chunk.count * width; row += width, start += size) {
    i64 i = 0;
    for (; i + LANES <= size; i += LANES)
      store(row + i, is_bfloat16 ? (vec)(__builtin_convertvector(*(const halves*)((const uint16_t*)memory + start + i), uvec) << 16)
                                 : load((const float*)memory + start + i));
    for (; i < width; i++) row[i] = i < size ? element(memory, start + i, is_bfloat16) : 0;
  }
  return spare;
}

// The products of a query with LANES keys. The last of the `count` keys stands in for those after it.
INLINE vec products(const float* query, const float* keys, i64 count, i64 width) {
  vec sums[LANES] = {0};
  for (i64 i = 0; i < width; i += LANES) {
    vec part = load(query + i);
    UNROLL for (int k = 0; k < LANES; k++) sums[k] += part * load(keys + smaller(k, count - 1) * width + i);
  }
  UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++)
    UNROLL for (int k = 0; k < LANES / 2; k++) if (k < LANES >> round)
      sums[k] = EVERY_OTHER(sums[2 * k], sums[2 * k + 1], 0) + EVERY_OTHER(sums[2 * k], sums[2 * k + 1], 1);
  return sums[0];
}

// Sums `vectors` vectors of each of `count` rows, times that row's weight.
INLINE void weigh(float* to, const float* weights, const float* values, i64 count, i64 width, const int vectors) {
  vec sums[4] = {0};
  for (i64 k = 0; k < count; k++)
    UNROLL for (int i = 0; i < vectors; i++) sums[i] += weights[k] * load(values + k * width + i * LANES);
  UNROLL for (int i = 0; i < vectors; i++) store(to + i * LANES, sums[i]);
}

// The next chunk's keys and values, which are fetched a little at a time while this chunk is multiplied.
typedef struct {
  const char *keys, *values;
  i64 done, bytes, at_once;
} Ahead;

static Ahead ahead_of(const Plan* plan, Chunk next) {
  const char* memory = plan->call->memory;
  const i64 itemsize = plan->heads->is_bfloat16 ? 2 : 4, row_bytes = plan->heads->size * itemsize;
  return (Ahead){memory + entry(plan, next.head, next.slot) * itemsize,
                 memory + entry(plan, plan->heads->keys + next.head, next.slot) * itemsize, 0,
                 next.count * row_bytes, LANES * row_bytes / plan->group};
}

INLINE void fetch_some(Ahead* ahead) {
  for (i64 end = smaller(ahead->done + ahead->at_once, ahead->bytes); ahead->done < end; ahead->done += CACHE_LINE)
    __builtin_prefetch(ahead->keys + ahead->done, 0, 2), __builtin_prefetch(ahead->values + ahead->done, 0, 2);
}

static void attend(const Plan* plan, const float* query, const float* keys, const float* values, i64 count, i64 row,
                   Ahead* ahead) {
  const i64 width = plan->width;
  const float scale = plan->heads->scale, softcap = plan->heads->softcap;
  float scores[CHUNK], highest = -1e38f, total = 0;
  vec highests = splat(highest), totals = {0};
  for (i64 k = 0; k < count; k += LANES) {
    fetch_some(ahead);
    const float* from = keys + k * width;
    vec some = scale * (k + LANES <= count ? products(query, from, LANES, width) : products(query, from, count - k, width));
    if (softcap) some = softcap - 2 * softcap / (exponential(some * (2 / softcap)) + 1);
    store(scores + k, some);
    highests = at_least(highests, some);
  }
  for (int i = 0; i < LANES; i++) highest = highests[i] > highest ? highests[i] : highest;
  for (i64 k = count; k % LANES; k++) scores[k] = -INFINITY;
  for (i64 k = 0; k < count; k += LANES) {
    vec weights = exponential(load(scores + k) - highest);
    store(scores + k, weights);
    totals += weights;
  }
  for (int i = 0; i < LANES; i++) total += totals[i];
  plan->weights[2 * row] = highest, plan->weights[2 * row + 1] = total;
  float* sums = plan->sums + row * width;
  i64 i = 0;
  for (; i + 4 * LANES <= width; i += 4 * LANES) weigh(sums + i, scores, values + i, count, width, 4);
  for (; i < width; i += LANES) weigh(sums + i, scores, values + i, count, width, 1);
}

static void attend_chunks(i64 begin, i64 end, void* job) {
  const Plan* plan = ((Job*)job)->plan;
  float spare[2][CHUNK * plan->width] __attribute__((aligned(CACHE_LINE)));
  for (i64 index = begin; index < end; index++) {
    const Chunk chunk = plan->chunks[index];
    const float* keys = rows_of(plan, chunk.head, chunk, spare[0]);
    const float* values = rows_of(plan, plan->heads->keys + chunk.head, chunk, spare[1]);
    const float* queries = plan->queries + (chunk.token * plan->heads->keys + chunk.head) * plan->group * plan->width;
    Ahead ahead = index + 1 < end ? ahead_of(plan, plan->chunks[index + 1]) : (Ahead){0};
    for (i64 i = 0; i < plan->group; i++)
      attend(plan, queries + i * plan->width, keys, values, chunk.count, index * plan->group + i, &ahead);
  }
}

// Of one query, whose results for `count` chunks start at `first`. No chunks give zeros.
static void merge(const Plan* plan, float* result, i64 first, i64 count) {
  const i64 end = first + count * plan->group;
  float highest = -INFINITY, total = 0;
  for (i64 row = first; row < end; row += plan->group)
    highest = plan->weights[2 * row] > highest ? plan->weights[2 * row] : highest;
  memset(result, 0, plan->width * sizeof(float));
  for (i64 row = first; row < end; row += plan->group) {
    vec decay = exponential(splat(plan->weights[2 * row] - highest));
    total += decay[0] * plan->weights[2 * row + 1];
    for (i64 i = 0; i < plan->width; i += LANES)
      store(result + i, load(result + i) + decay * load(plan->sums + row * plan->width + i));
  }
  for (i64 i = 0; count && i < plan->width; i += LANES) store(result + i, load(result + i) / total);
}

INLINE i64 chunks_in(i64 positions) { return (positions + CHUNK - 1) / CHUNK; }

// Returns zero on success.
int run_step(const Heads* heads, const Call* call) {
  const i64 group = heads->queries / heads->keys, width = (heads->size + LANES - 1) / LANES * LANES;
  i64 chunks = 0;
  for (i64 token = 0; token < call->tokens; token++) chunks += heads->keys * chunks_in(seen_by(heads, call, token));
  const i64 query_floats = call->tokens * heads->queries * width, rows = chunks * group;
  const size_t table_bytes = in_whole_lines(chunks * sizeof(Chunk));
  char* memory = scratch(&(Job){0}, table_bytes + (query_floats + rows * (width + 2)) * sizeof(float));
  if (!memory) return 1;
  float *queries = (float*)(memory + table_bytes), *sums = queries + query_floats;
  const Plan plan = {heads, call, group, width, (Chunk*)memory, queries, sums, sums + rows * width};

  Chunk* next = plan.chunks;
  for (i64 token = 0; token < call->tokens; token++) {
    const i64 seen = seen_by(heads, call, token);
    if (!seen) continue;
    const i64 end = call->rooms[2 * token] + call->positions[token * call->position_stride] + 1;
    store_token(&plan, token, end - 1);
    for (i64 head = 0; head < heads->keys; head++)
      for (i64 slot = end - seen; slot < end; slot += CHUNK) *next++ = (Chunk){token, head, slot, smaller(CHUNK, end - slot)};
  }

  const i64 grain = 1 + heads->least_work / (2 * CHUNK * group * width / LANES);
  if (run_job(attend_chunks, chunks, grain, &plan, (Operands){0})) return 1;

  for (i64 token = 0, first = 0; token < call->tokens; token++) {
    const i64 count = chunks_in(seen_by(heads, call, token));
    for (i64 head = 0; head < heads->queries; head++) {
      float result[LARGEST_HEAD];
      merge(&plan, result, first + head / group * count * group + head % group, count);
      write_row(call->out, (token * heads->queries + head) * heads->size, result, heads);
    }
    first += count * heads->queries;
  }
  return 0;
}
