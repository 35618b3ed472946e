// Any layer with few outputs, straight from the bitmask format. Such layers are bound by latency.
//
// Nothing is staged. A block takes a few filters and 32 x LOADS positions, so that its warps find each
// other's inputs in L1. The `splits` warps of a filter share out its columns and add up in shared memory.
// A warp decodes 32 nonzeros at a time, one in each lane, and then all lanes apply each to their positions.
//
// Constants: LOADS.
#include "unstructured.cuh"

struct Arguments {
  Operands operands;
  Bitmask weight;
  Layer layer;
  Divisor by_splits, by_filter_blocks, by_group_rows;
};

struct __align__(16) Nonzero {
  i64 offset;  // in bytes
  u32 tap;
  float value;
};

constexpr int AT_ONCE = 16 / LOADS > 8 ? 8 : 16 / LOADS, WIDTH = 32 * LOADS;

// The place of set bit number `rank`, counted from zero.
INLINE int place_of_bit(u32 word, int rank) {
  int place = 0;
#pragma unroll
  for (int width = 16; width; width /= 2) {
    const int below = __popc(word >> place & (1u << width) - 1);
    if (rank >= below) rank -= below, place += width;
  }
  return place;
}

extern "C" __global__ void __launch_bounds__(1024, 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) Nonzero lists[];  // [warps, 32]. A warp's sums take its list's place.
  const Bitmask& weight = a.weight;
  const Layer& layer = a.layer;
  const int lane = threadIdx.x % 32, warp = warp_index(), splits = a.by_splits.value;
  const int filters = a.by_splits.divide(blockDim.x / 32).whole;
  const Quotient block = a.by_filter_blocks.divide(blockIdx.x), share = a.by_splits.divide(warp);
  const int first_row = block.rest * filters, row = min(first_row + share.whole, weight.rows - 1);
  const int first_channel = a.by_group_rows.divide(row).whole * layer.group_channels;
  const int first_word = 4 * a.by_splits.divide(weight.segments * share.rest).whole;
  const int end_word = 4 * a.by_splits.divide(weight.segments * (share.rest + 1)).whole;
  Nonzero* const list = lists + warp * 32;

  auto load_word = [&](int first) { return first + lane < end_word ? weight.word(row, first + lane, weight.pitch % 4 == 0) : 0; };
  u32 next_word = load_word(first_word);
  int next_value = weight.start(row / 16, row % 16, first_word / 4);
  auto load_value = [&] { return next_value + lane < weight.count ? __ldg(weight.values + next_value + lane) : Element(0); };
  Element value = load_value();
  const char* corners[LOADS];
  u32 outside[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const Window window = window_of(layer, block.whole * WIDTH + i * 32 + lane);
    corners[i] = (const char*)(a.operands.x + window.corner), outside[i] = ~window.inside;
  }
  await_previous_kernel_after(outside[LOADS - 1]);

  float sums[LOADS] = {};
  for (int first = first_word; first < end_word; first += 32) {
    const u32 word = next_word;
    next_word = load_word(first + 32);
    int through = __popc(word);  // The set bits up to the end of this lane's word.
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, through, distance);
      if (lane >= distance) through += earlier;
    }
    const int count = __shfl_sync(ALL_LANES, through, 31);
    for (int done = 0; done < count; done += 32) {
      const int rank = done + lane, batch = min(32, count - done);
      int owner = 0;
#pragma unroll
      for (int width = 16; width; width /= 2)
        if (__shfl_sync(ALL_LANES, through, owner + width - 1) <= rank) owner += width;
      const u32 bits = __shfl_sync(ALL_LANES, word, owner);
      const int place = place_of_bit(bits, rank - __shfl_sync(ALL_LANES, through, owner) + __popc(bits));
      const Tap tap = tap_of(layer, lane < batch ? 32 * (first + owner) + place : -1, first_channel);
      __syncwarp();
      list[lane] = {tap.offset * (int)sizeof(Element), tap.bits, lane < batch ? to_float(value) : 0.f};
      __syncwarp();
      next_value += batch, value = load_value();
#pragma unroll 1
      for (int k = 0; k < batch; k += AT_ONCE) {
        u32 inputs[AT_ONCE][LOADS];
        float values[AT_ONCE];
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++) {
          const Nonzero nonzero = list[k + j];
          values[j] = nonzero.value;
#pragma unroll
          for (int i = 0; i < LOADS; i++)
            inputs[j][i] = bits_or_zero(corners[i] + nonzero.offset, nonzero.tap & outside[i]);
        }
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++)
#pragma unroll
          for (int i = 0; i < LOADS; i++) sums[i] = fmaf(values[j], from_bits(inputs[j][i]), sums[i]);
      }
    }
  }

  __syncwarp();
#pragma unroll
  for (int i = 0; i < LOADS; i++) ((float*)list)[i * 32 + lane] = sums[i];
  __syncthreads();
  for (int i = threadIdx.x; i < filters * WIDTH; i += blockDim.x) {
    const int filter = i / WIDTH, n = block.whole * WIDTH + i % WIDTH;
    float sum = 0.f;
    for (int split = 0; split < splits; split++) sum += ((float*)(lists + (filter * splits + split) * 32))[i % WIDTH];
    if (first_row + filter < weight.rows && n < layer.positions)
      write_one(a.operands, layer, position_of(layer, n), first_row + filter, sum);
  }
}
