// A linear layer on a few tokens, straight from the bitmask format. It is bound by reading the weight.
//
// A unit of work is 16 rows by one chunk of columns, of which each warp takes WORDS segments of 128. The
// units' values stream through a ring in shared memory. With g = lane / 4 and q = lane % 4, a lane holds
// mask word q of each of its segments for rows g and g + 8, and loads a value for each bit that is set.
// That is the operand of mma.sync, which may number columns as it likes. In float32 and on Turing the same
// values go to the CUDA cores.
//
// A block runs all its tiles of rows on one chunk before the next, so x stays in registers.
//
// Constants: TOKENS (8 or 16 on tensor cores), WORDS, STAGES, TENSOR_CORES, and ALIGNED where 32 divides the
// columns and the tokens are aligned rows.
#include "unstructured.cuh"
#if TENSOR_CORES
#include "warp.cuh"
#endif

struct Arguments {
  Operands operands;
  Bitmask weight;
  Layer layer;
  int row_blocks, chunks;
  int pitch;  // elements between the rows of a stage
};

struct Unit {
  int tile, chunk;
};

// What a lane needs to walk a unit. The second index is the half of the rows.
struct Masks {
  u32 words[WORDS][2];
  int2 starts[WORDS], row_starts;
};

constexpr int MOST_WARPS = 16, HELD_TOKENS = TENSOR_CORES ? TOKENS / 8 : TOKENS;
constexpr bool LIGHT = TENSOR_CORES && ALIGNED && HELD_TOKENS * WORDS == 1;

INLINE uint4 load_run(const Arguments& a, int token, int column) {
  const Element* x = a.operands.x + token * a.layer.x.batch + column * (ALIGNED ? 1 : a.layer.x.channel);
  const int count = token < a.layer.batch ? a.weight.columns - column : 0;
  if (ALIGNED) return count > 0 ? *(const uint4*)x : uint4{};
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < RUN; i++, x += a.layer.x.channel)
    if (i < count) words[i * 4 / RUN] |= DTYPE == 2 ? *(const u32*)x : (u32)*(const u16*)x << i % 2 * 16;
  return {words[0], words[1], words[2], words[3]};
}

// Written out so that it stays free of branches.
template <int OFFSET>
INLINE u32 value_or_zero(u32 address, u32 wanted) {
  u32 value;
#if DTYPE == 2
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; mov.b32 %0, 0; @p ld.shared.b32 %0, [%1 + %3];}"
#else
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; mov.b32 %0, 0; @p ld.shared.u16 %0, [%1 + %3];}"
#endif
               : "=&r"(value)
               : "r"(address), "r"(wanted), "n"(OFFSET));
  return value;
}

// The eight weights of one byte of a mask word. Of two neighbours, the first lies at the address before
// the pair and the second just below the address after it, so a pair takes one addition.
INLINE void expand(u32 (&values)[8], u32& address, u32 word, int byte) {
  constexpr int SIZE = sizeof(Element);
  const u32 pair_counts = word - (word >> 1 & 0x55555555);
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    values[i] = value_or_zero<0>(address, word & 1u << (8 * byte + i));
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(address) : "r"(pair_counts >> i & 0x03030303), "r"(SIZE << 8 * byte));
    values[i + 1] = value_or_zero<-SIZE>(address, word & 2u << (8 * byte + i));
  }
}

#if TENSOR_CORES
INLINE void multiply_eight(float (&sums)[4], const u32 (&values)[2][8], const uint4* x) {
  auto pair = [&](int half, int i) { return values[half][i] + values[half][i + 1] * 65536; };
  multiply(sums, {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)}, x->x, x->y);
  multiply(sums, {pair(0, 4), pair(1, 4), pair(0, 6), pair(1, 6)}, x->z, x->w);
}
#else
INLINE void multiply_eight(float (&sums)[2], const u32 (&values)[2][8], const uint4* x) {
#pragma unroll
  for (int run = 0; run < 8 / RUN; run++) {
    float inputs[RUN];
    widen(inputs, x[run]);
#pragma unroll
    for (int i = 0; i < 2 * RUN; i++) {
      const u32 bits = values[i % 2][run * RUN + i / 2];
      sums[i % 2] = fmaf(from_bits(bits), inputs[i / 2], sums[i % 2]);
    }
  }
}
#endif

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, LIGHT ? 2 : 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) Element ring[];  // [STAGES, 16, pitch]
  const Bitmask& weight = a.weight;
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4, warp = warp_index(), warps = blockDim.x / 32;
  const int first_token = blockIdx.x / a.row_blocks * TOKENS, tokens = min(TOKENS, a.layer.batch - first_token);
  const int all_tiles = (weight.rows + 15) / 16, row_block = blockIdx.x % a.row_blocks;
  const int first_tile = (i64)all_tiles * row_block / a.row_blocks;
  const int end_tile = (i64)all_tiles * (row_block + 1) / a.row_blocks;
  const int outputs = 16 * tokens, chunk_segments = warps * WORDS;
  float* const partial_sums = (float*)(ring + STAGES * 16 * a.pitch);  // [2, warps, tokens, 16]
  float* const totals = partial_sums + 2 * warps * outputs;            // [tiles, tokens, 16]

  auto after = [&](Unit unit) {
    return unit.tile + 1 < end_tile ? Unit{unit.tile + 1, unit.chunk} : Unit{first_tile, unit.chunk + 1};
  };
  // Lane i gets the first value of row i, and lane 16 + i its end. Past the last unit they are equal.
  auto load_bound = [&](Unit unit) {
    return weight.start(unit.tile, lane % 16, (unit.chunk + lane / 16) * chunk_segments);
  };
  auto copy_values = [&](int stage, int bound) {
    for (int row = warp; row < 16; row += warps) {
      const int first = __shfl_sync(ALL_LANES, bound, row), end = __shfl_sync(ALL_LANES, bound, 16 + row);
      Element* destination = ring + (stage * 16 + row) * a.pitch + lane * RUN;
      int next = (first & -RUN) + lane * RUN;
      const Element* source = weight.values + next;
      if (end <= weight.count - RUN) {
#pragma unroll 1
        for (; next < end; next += 128 * RUN, source += 128 * RUN, destination += 128 * RUN)
#pragma unroll
          for (int i = 0; i < 128 * RUN; i += 32 * RUN)
            if (i < end - next) start_copy(destination + i, source + i);
      } else {  // The last run of the weight may be short.
#pragma unroll 1
        for (int i = 0; next + i < end; i += 32 * RUN)
          start_copy(destination + i, source + i, min(RUN, weight.count - next - i));
      }
    }
    close_copy_group();
  };
  auto load_masks = [&](Unit unit) {
    Masks masks;
    masks.row_starts = __ldg((const int2*)weight.starts_of(unit.tile, unit.chunk * chunk_segments) + g);
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const int segment = unit.chunk * chunk_segments + warp * WORDS + w;
      masks.starts[w] = __ldg((const int2*)weight.starts_of(unit.tile, segment) + g);
#pragma unroll
      for (int half = 0; half < 2; half++)
        masks.words[w][half] = weight.word(unit.tile * 16 + half * 8 + g, 4 * segment + q, ALIGNED);
    }
    return masks;
  };
  auto add_partial_sums = [&](Unit unit, int parity) {
    for (int i = threadIdx.x; i < outputs; i += blockDim.x) {
      float& total = totals[(unit.tile - first_tile) * outputs + i];
      float sum = unit.chunk ? total : 0.f;
      const float* part = partial_sums + parity * warps * outputs + i;
#pragma unroll
      for (int w = 0; w < MOST_WARPS; w++) sum += w < warps ? part[w * outputs] : 0.f;
      total = sum;
    }
  };

  Unit unit = {first_tile, 0}, previous = unit, ahead = unit;
  int bounds[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) bounds[stage] = load_bound(ahead), ahead = after(ahead);
  Masks masks = load_masks(unit);
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) copy_values(stage, bounds[stage]);
  int bound = bounds[STAGES - 1];
  await_previous_kernel();

  uint4 x[HELD_TOKENS][WORDS][32 / RUN];
  u32 step = 0, stage = 0;
  for (; unit.chunk < a.chunks; step++, previous = unit, unit = after(unit)) {
    if (unit.tile == first_tile) {
#pragma unroll
      for (int t = 0; t < HELD_TOKENS; t++)
#pragma unroll
        for (int w = 0; w < WORDS; w++)
#pragma unroll
          for (int i = 0; i < 32 / RUN; i++)
            x[t][w][i] = load_run(a, first_token + (TENSOR_CORES ? 8 * t + g : t),
                                  (unit.chunk * chunk_segments + warp * WORDS + w) * SEGMENT + 32 * q + i * RUN);
    }
    u32 words[WORDS][2], addresses[WORDS][2];
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      // The set bits in the quad's earlier words, for both rows at once.
      const u32 own = __popc(masks.words[w][0]) | __popc(masks.words[w][1]) << 16;
      const u32 neighbour = __shfl_xor_sync(ALL_LANES, own, 1), pair = __shfl_xor_sync(ALL_LANES, own + neighbour, 2);
      const u32 before = (q & 1 ? neighbour : 0) + (q & 2 ? pair : 0);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int place = half ? masks.starts[w].y - (masks.row_starts.y & -RUN) + (before >> 16)
                               : masks.starts[w].x - (masks.row_starts.x & -RUN) + (before & 0xffff);
        addresses[w][half] = shared_address(ring + (stage * 16 + half * 8 + g) * a.pitch + place);
        words[w][half] = masks.words[w][half];
      }
    }
    masks = load_masks(after(unit));
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    copy_values(stage ? stage - 1 : STAGES - 1, bound);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
    bound = load_bound(ahead), ahead = after(ahead);
    if (step) add_partial_sums(previous, (step - 1) % 2);

    float sums[HELD_TOKENS][TENSOR_CORES ? 4 : 2] = {};
#pragma unroll
    for (int w = 0; w < WORDS; w++)
#pragma unroll
      for (int byte = 0; byte < 4; byte++) {
        u32 values[2][8];
        expand(values[0], addresses[w][0], words[w][0], byte);
        expand(values[1], addresses[w][1], words[w][1], byte);
#pragma unroll
        for (int t = 0; t < HELD_TOKENS; t++) multiply_eight(sums[t], values, x[t][w] + byte * 8 / RUN);
      }

    float* const partial = partial_sums + (step % 2 * warps + warp) * outputs + g;
#pragma unroll
    for (int t = 0; t < HELD_TOKENS; t++)
#pragma unroll
      for (int i = 0; i < (TENSOR_CORES ? 4 : 2); i++) {
#if TENSOR_CORES
        const int token = 8 * t + 2 * q + i % 2;
        if (token < tokens) partial[token * 16 + i / 2 * 8] = sums[t][i];
#else
        float sum = sums[t][i] + __shfl_xor_sync(ALL_LANES, sums[t][i], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (q == 0 && t < tokens) partial[t * 16 + i * 8] = sum;
#endif
      }
  }
  await_copy_groups<0>();
  __syncthreads();
  add_partial_sums(previous, (step - 1) % 2);
  __syncthreads();
  for (int i = threadIdx.x; i < (end_tile - first_tile) * outputs; i += blockDim.x) {
    const int row = (first_tile + i / outputs) * 16 + i % 16;
    if (row < weight.rows) finish_one(a.operands, a.layer, {first_token + i % outputs / 16, 0, 0}, row, totals[i]);
  }
}
