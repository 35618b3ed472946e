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
// Constants: TOKENS (8 or 16 on tensor cores), WORDS, STAGES, TENSOR_CORES, BULK, and ALIGNED where 32 divides the
// columns and the tokens are aligned rows.
#include "decode_feed.cuh"
#if TENSOR_CORES
#include "warp.cuh"
#endif

constexpr int MOST_WARPS = 16, HELD_TOKENS = TENSOR_CORES ? TOKENS / 8 : TOKENS;
constexpr int SUM_PITCH = 20;  // between tokens, which keeps a warp's stores on different banks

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

INLINE void load_inputs(uint4 (&x)[HELD_TOKENS][WORDS][32 / RUN], const Arguments& a, int first_token, int segment) {
  constexpr int RUNS = 32 / RUN;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < HELD_TOKENS * WORDS * RUNS; i++) {
    const int t = i / RUNS / WORDS, w = i / RUNS % WORDS;
    x[t][w][i % RUNS] = load_run(a, first_token + (TENSOR_CORES ? 8 * t + lane / 4 : t),
                                 (segment + w) * SEGMENT + lane % 4 * 32 + i % RUNS * RUN);
  }
  // Waits for the loads here. A wait at their first use would also cover what the feed has just begun to read.
  if (!BULK) {
#pragma unroll
    for (int i = 0; i < HELD_TOKENS * WORDS * RUNS; i++) {
      u32& word = x[i / RUNS / WORDS][i / RUNS % WORDS][i % RUNS].x;
      word = __shfl_sync(ALL_LANES, word, lane);
    }
  }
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

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) char ring[];
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4, warp = warp_index(), warps = blockDim.x / 32;
  const int first_token = blockIdx.x / a.row_blocks * TOKENS, tokens = min(TOKENS, a.layer.batch - first_token);
  const int all_tiles = (a.weight.rows + 15) / 16, row_block = blockIdx.x % a.row_blocks;
  const int each = all_tiles / a.row_blocks, spare = all_tiles % a.row_blocks;
  const int first_tile = each * row_block + min(row_block, spare), tiles = each + (row_block < spare);
  const Walk walk = {first_tile, first_tile + tiles, warps * WORDS};
  const int outputs = 16 * tokens, warp_sums = SUM_PITCH * tokens;
  float* const partial_sums = (float*)(ring + STAGES * a.stage_bytes);  // [2, warps, tokens, SUM_PITCH]
  float* const totals = partial_sums + 2 * warps * warp_sums;           // [tiles, tokens, 16]
  auto add_partial_sums = [&](Unit unit, int parity) {
    for (int i = threadIdx.x; i < outputs; i += blockDim.x) {
      float& total = totals[(unit.tile - first_tile) * outputs + i];
      float sum = unit.chunk ? total : 0.f;
      const float* part = partial_sums + parity * warps * warp_sums + i / 16 * SUM_PITCH + i % 16;
#pragma unroll
      for (int w = 0; w < MOST_WARPS; w++, part += warp_sums) sum += w < warps ? *part : 0.f;
      total = sum;
    }
  };
  Feed feed = {a, walk, ring, (u64*)(totals + tiles * outputs), warp};
  feed.start();
  await_previous_kernel();

  uint4 x[HELD_TOKENS][WORDS][32 / RUN];
  Unit unit = walk.first(), previous = unit;
  u32 step = 0;
  for (; unit.chunk < a.chunks; step++, previous = unit, unit = walk.after(unit)) {
    if (unit.tile == first_tile) load_inputs(x, a, first_token, (unit.chunk * warps + warp) * WORDS);
    const Element* lines;
    const Masks masks = feed.take(unit, lines);
    u32 addresses[WORDS][2];
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      // The set bits in the quad's earlier words, for both rows at once.
      const u32 own = __popc(masks.words[w][0]) | __popc(masks.words[w][1]) << 16;
      const u32 neighbour = __shfl_xor_sync(ALL_LANES, own, 1), pair = __shfl_xor_sync(ALL_LANES, own + neighbour, 2);
      const u32 before = (q & 1 ? neighbour : 0) + (q & 2 ? pair : 0);
      const int upper = masks.starts[w].x - (masks.row_starts.x & -RUN) + (before & 0xffff);
      const int lower = masks.starts[w].y - (masks.row_starts.y & -RUN) + (before >> 16);
      addresses[w][0] = shared_address(lines) + (g * a.pitch + upper) * (int)sizeof(Element);
      addresses[w][1] = shared_address(lines) + ((g + 8) * a.pitch + lower) * (int)sizeof(Element);
    }
    if (step) add_partial_sums(previous, (step - 1) % 2);

    float sums[HELD_TOKENS][TENSOR_CORES ? 4 : 2] = {};
#pragma unroll
    for (int w = 0; w < WORDS; w++)
#pragma unroll
      for (int byte = 0; byte < 4; byte++) {
        u32 values[2][8];
        expand(values[0], addresses[w][0], masks.words[w][0], byte);
        expand(values[1], addresses[w][1], masks.words[w][1], byte);
#pragma unroll
        for (int t = 0; t < HELD_TOKENS; t++) multiply_eight(sums[t], values, x[t][w] + byte * 8 / RUN);
      }

    float* const partial = partial_sums + (step % 2 * warps + warp) * warp_sums + g;
#pragma unroll
    for (int t = 0; t < HELD_TOKENS; t++)
#pragma unroll
      for (int i = 0; i < (TENSOR_CORES ? 4 : 2); i++) {
#if TENSOR_CORES
        const int token = 8 * t + 2 * q + i % 2;
        if (token < tokens) partial[token * SUM_PITCH + i / 2 * 8] = sums[t][i];
#else
        float sum = sums[t][i] + __shfl_xor_sync(ALL_LANES, sums[t][i], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (q == 0 && t < tokens) partial[t * SUM_PITCH + i * 8] = sum;
#endif
      }
  }
  await_copy_groups<0>();
  __syncthreads();
  add_partial_sums(previous, (step - 1) % 2);
  __syncthreads();
  for (int i = threadIdx.x; i < tiles * outputs; i += blockDim.x) {
    const int row = (first_tile + i / outputs) * 16 + i % 16;
    if (row < a.weight.rows) write_one(a.operands, a.layer, {first_token + i % outputs / 16, 0, 0}, row, totals[i]);
  }
}
