// Skips the channels that are zero all over a tile, on tensor cores (sm_80 and newer).
//
// A *patch* is the pixels of x that a block's tile reads. For each chunk of channels the block copies its patch
// into shared memory, and lists the weight rows, one for each tap, of the channels that hold a nonzero there.
// A warp multiplies eight listed rows at a time. The products are in TF32, which holds float16 and bfloat16 exactly.
//
// The weights of a chunk are copied before its list is known, so the first arrive while the kernel before this
// one still runs, and the others during the previous chunk's products.
//
// A block is `teams` sets of pixels, times `strips` sets of filters, times `splits` warps that share out the list.
//
// Constants: RUNS (of 32 filters) and TILES (of 8 pixels) for a warp; a thread copies ITEMS times SPAN channels
// of one pixel, four with each load if READS_QUADS. HAS_CHUNKS is whether a block has more than one, and
// MOST_WARPS bounds the registers.
#include "weight.cuh"

constexpr int ROWS_AT_ONCE = 8, READ = READS_QUADS ? 4 : 1;
using Read = WeightRun<READ>;

struct Arguments {
  Operands operands;
  const Element* weight;
  Layer layer;
  Tiling tiling;
  int pitch, prefetched_bytes, block_channels, chunk, taps, splits;
  int word_shift;                   // 2^word_shift warps share out a chunk's words of 32 channels, and the others its taps.
  int row_shift, stage_bytes;       // of the weights in shared memory
  int patch_at, list_at, masks_at;  // in shared memory, after a row of zeros and the weights
  int patch_pixels, row_step, column_step;  // The patch takes every step-th row and column of x.
  int pixel_bytes, row_bytes;               // of the patch
  int stride_down, stride_across, tap_down, tap_across;  // in the patch, in bytes
  Divisor by_teams, by_strips, by_taps, by_patch_warps, by_patch_columns;
};

// Where a listed row's weights lie in shared memory, and its inputs from the corner of a window.
struct alignas(8) Entry {
  u32 weights, inputs;
};

INLINE u32 to_tf32(float value) {
  u32 bits = __float_as_uint(value);
#if DTYPE == 2 && __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif DTYPE == 2
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

INLINE u32 load_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

INLINE uint2 load_two_words(u32 address) {
  uint2 words;
  asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(address) : "memory");
  return words;
}

INLINE Entry load_entry(u32 address) {
  const uint2 words = load_two_words(address);
  return {words.x, words.y};
}

INLINE WeightRun<2> load_two_weights(u32 address) {
#if DTYPE == 2
  const uint2 words = load_two_words(address);
  return {{words.x, words.y}};
#else
  return {{load_word(address)}};
#endif
}

// Four neighbouring rows start on different banks. Any offset inside the row joins this by exclusive or.
INLINE u32 row_offset(const Arguments& a, int row) { return row << a.row_shift | row << 5 & 96 & (1 << a.row_shift) - 1; }

INLINE void copy_weights(const Arguments& a, const Tile& tile, u32 stage, int first_channel, int channels) {
  constexpr int PIECE = 16 / sizeof(Element);
  const int shift = a.row_shift - 4, piece = threadIdx.x & (1 << shift) - 1, first = threadIdx.x >> shift, step = blockDim.x >> shift;
  // Lanes past the last filter repeat others' work, and nothing reads their sums.
  const int filter = min(((tile.filter_tile << shift) + piece) * PIECE, a.pitch - PIECE);
  const Element* source = a.weight + ((first_channel * a.taps + first) * a.pitch + filter);
  const u32 jump = step * a.pitch;
  u32 target = stage + (row_offset(a, first) ^ 16 * piece);  // `step` is a multiple of four.
#pragma unroll 4
  for (int row = first; row < channels * a.taps; row += step, source += jump, target += 16 * blockDim.x) copy_async(target, source, 16);
}

// SPAN channels of one pixel, on their way from x to the patch. A warp's lanes have the same channels.
struct Item {
  int channel;             // the first, in the chunk
  int x_offset, place;     // negative outside the image, and outside the patch
  Read values[SPAN / READ];

  __device__ void locate(const Arguments& a, const Tile& tile, int index) {
    const Layer& layer = a.layer;
    const Quotient span = a.by_patch_warps.divide(index);
    const int pixel = 32 * span.rest + threadIdx.x % 32;
    const Quotient at = a.by_patch_columns.divide(pixel);
    const Position in_x = {tile.sample, tile.row * layer.stride_rows - layer.padding_rows + at.whole * a.row_step,
                           tile.column * layer.stride_columns - layer.padding_columns + at.rest * a.column_step};
    const bool exists = pixel < a.patch_pixels;
    channel = SPAN * span.whole;
    x_offset = exists & is_below(in_x.row, layer.height) & is_below(in_x.column, layer.width) ? in_x.offset<int>(layer.x) : -1;
    place = exists ? a.patch_at + at.whole * a.row_bytes + at.rest * a.pixel_bytes + 4 * channel : -1;
  }

  __device__ void load(const Arguments& a, int first_channel, int channels) {
    if (channel >= channels) return;
    const u32 stride = READS_QUADS ? 1 : a.layer.x.channel;
    const Element* x = opaque(a.operands.x + (x_offset + (first_channel + channel) * stride));
    const int count = channels - channel;
#pragma unroll
    for (auto& each : values) each = {};
    if (x_offset < 0) return;
    if (count >= SPAN) {
#pragma unroll
      for (int i = 0; i < SPAN; i += READ) values[i / READ] = Read::at<false>(x + (u64)stride * i);
    } else {
#pragma unroll
      for (int i = 0; i < SPAN; i += READ)
        if (i < count) values[i / READ] = Read::at<false>(x + (u64)stride * i);
    }
  }

  // Also sets the bits of its channels that hold a nonzero.
  __device__ void store(char* memory, u32* masks, int channels) const {
    if (channel >= channels) return;
    u32 mask = 0, rounded[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
      const float value = values[i / READ][i % READ];
      rounded[i] = to_tf32(value);
      if (value != 0.f) mask |= 1 << i;
    }
#pragma unroll
    for (int i = 0; i < SPAN; i += 4)
      if (place >= 0) *(uint4*)(memory + place + 4 * i) = {rounded[i], rounded[i + 1], rounded[i + 2], rounded[i + 3]};
    mask = __reduce_or_sync(ALL_LANES, mask);
    if (threadIdx.x % 32 == 0) atomicOr(masks + channel / 32, mask << channel % 32);
  }
};

// Lists the rows tap by tap, so that neighbouring entries are mostly on different banks, and counts them.
INLINE int list_rows(const Arguments& a, Entry* list, const u32* masks, u32 stage, int channels) {
  const int lane = threadIdx.x % 32, warp = warp_index();
  const int in_word = __popc(masks[lane]), kept = __reduce_add_sync(ALL_LANES, in_word);
#pragma unroll 1
  for (int word = warp & (1 << a.word_shift) - 1; 32 * word < channels; word += 1 << a.word_shift) {
    const u32 mask = masks[word], channel = 32 * word + lane, before = __reduce_add_sync(ALL_LANES, lane < word ? in_word : 0);
    const int rank = before + __popc(mask & (1u << lane) - 1);
#pragma unroll 1
    for (int tap = warp >> a.word_shift; tap < a.taps; tap += blockDim.x / 32 >> a.word_shift) {
      const Quotient at = a.layer.by_filter_width.divide(tap);
      const Entry entry = {stage + row_offset(a, channel * a.taps + tap), at.whole * a.tap_down + at.rest * a.tap_across + 4 * channel};
      if (mask >> lane & 1) list[tap * kept + rank] = entry;
    }
  }
  // Zeros times zeros fill up the last step.
  if (threadIdx.x < ROWS_AT_ONCE) list[kept * a.taps + threadIdx.x] = {0, 4u * a.chunk};
  return kept * a.taps;
}

// A lane's part of eight listed rows: its filters of two rows, and those rows' inputs at one window of each tile.
struct Step {
  WeightRun<2> weights[2 * RUNS][2];
  u32 inputs[TILES][2];

  __device__ void load(u32 memory, Entry low, Entry high, u32 own_filters, const u32 (&windows)[TILES]) {
#pragma unroll
    for (int f = 0; f < 2 * RUNS; f++) {
      const u32 own = own_filters + 16 * f * sizeof(Element);
      weights[f][0] = load_two_weights(memory + (low.weights ^ own)), weights[f][1] = load_two_weights(memory + (high.weights ^ own));
    }
#pragma unroll
    for (int t = 0; t < TILES; t++) inputs[t][0] = load_word(windows[t] + low.inputs), inputs[t][1] = load_word(windows[t] + high.inputs);
  }
};

// With g = lane / 4 and q = lane % 4, a lane sums filters 2 g and 2 g + 1 of every 16, at pixels q and q + 4 of each tile.
struct Sums {
  float values[2 * RUNS][TILES][4];

  __device__ void add(const Step& step) {
#pragma unroll
    for (int f = 0; f < 2 * RUNS; f++) {
      const auto& [low, high] = step.weights[f];
      const u32 weights[] = {to_tf32(low[0]), to_tf32(low[1]), to_tf32(high[0]), to_tf32(high[1])};
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        float(&sum)[4] = values[f][t];
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(step.inputs[t][0]), "r"(step.inputs[t][1]));
      }
    }
  }

  __device__ void store(float* target, int octet_pitch, int pixels) const {
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
#pragma unroll
      for (int f = 0; f < 2 * RUNS; f++)
        if (4 * i < pixels) *(float2*)(target + 32 * i + 2 * f * octet_pitch) = {values[f][i / 2][i % 2], values[f][i / 2][2 + i % 2]};
  }
};

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) kernel(const __grid_constant__ Arguments a) {
  // The partial sums take the place of everything else in the end.
  extern __shared__ __align__(128) char memory[];
  const Tile tile = tile_of(a.tiling);
  const int lane = threadIdx.x % 32, warp = warp_index(), pixels = a.tiling.rows * a.tiling.columns;
  const Quotient team = a.by_teams.divide(warp), strip = a.by_strips.divide(team.whole);
  const int split = strip.whole, first_pixel = team.rest * 8 * TILES, own_filter = strip.rest * 32 * RUNS + lane / 4 * 2;
  const int group_start = tile.group * a.layer.group_channels, first = group_start + tile.rank * a.block_channels;
  const int end = min(first + a.block_channels, group_start + a.layer.group_channels);
  Entry* const list = (Entry*)(memory + a.list_at);
  u32* const masks = (u32*)(memory + a.masks_at);
  const u32 first_stage = 1 << a.row_shift;
  const int filters = first_stage / sizeof(Element);

  Item items[ITEMS];
  u32 windows[TILES], ready = 1;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    items[i].locate(a, tile, warp + i * (blockDim.x / 32));
    if (items[i].channel == 0 && items[i].place >= 0) *(u32*)(memory + items[i].place + 4 * a.chunk) = 0;
    ready |= items[i].x_offset;
  }
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const Quotient at = a.tiling.by_columns.divide(min(first_pixel + 8 * t + lane / 8 + (lane & 4), pixels - 1));
    ready |= windows[t] = shared_address(memory) + a.patch_at + at.whole * a.stride_down + at.rest * a.stride_across;
  }
  if (16 * threadIdx.x < first_stage) ((uint4*)memory)[threadIdx.x] = {};
  if (warp == 0) masks[lane] = 0;
  prefetch_weight(a.weight, a.prefetched_bytes);
  __syncthreads();

  const Output output = first_output(a.layer, a.tiling, tile, filters);
  ready |= output.filter | output.corner | output.rows | output.columns | output.y_offset | output.residual_offset;
  Sums sums = {};
  u32 stage = first_stage;
  copy_weights(a, tile, shared_address(memory) + stage, first, min(a.chunk, end - first));
  asm volatile("" : "+r"(ready));  // As in `await_previous_kernel_after`.
  if (ready) await_previous_kernel_only();
#pragma unroll
  for (Item& item : items) item.load(a, first, min(a.chunk, end - first));
  int start = first;
  do {
    const int channels = min(a.chunk, end - start);
#pragma unroll
    for (const Item& item : items) item.store(memory, masks, channels);
    __syncthreads();
    let_next_kernel_start();  // Any earlier, its weights would compete with these inputs.
    const int count = list_rows(a, list, masks, stage, channels);
    await_copies();
    __syncthreads();
    start += a.chunk, stage = 2 * first_stage + a.stage_bytes - stage;
    if (HAS_CHUNKS && start < end) {
      if (warp == 0) masks[lane] = 0;
#pragma unroll
      for (Item& item : items) item.load(a, start, min(a.chunk, end - start));
      copy_weights(a, tile, shared_address(memory) + stage, start, min(a.chunk, end - start));
    }
    u32 next = shared_address(list + split * ROWS_AT_ONCE + lane % 4);
    const u32 last = shared_address(list + count + lane % 4), own = own_filter * sizeof(Element), jump = a.splits * ROWS_AT_ONCE * sizeof(Entry);
    Entry low = load_entry(next), high = load_entry(next + 4 * sizeof(Entry));
#if RUNS * TILES > 8  // With so few warps, each loads one step ahead.
    if (next < last) {
      Step even, odd;
      auto advance = [&](Step& step) {
        step.load(shared_address(memory), low, high, own, windows);
        next += jump;
        low = load_entry(next), high = load_entry(next + 4 * sizeof(Entry));
      };
      advance(even);
#pragma unroll 1
      while (true) {
        if (next >= last) { sums.add(even); break; }
        advance(odd);
        sums.add(even);
        if (next >= last) { sums.add(odd); break; }
        advance(even);
        sums.add(odd);
      }
    }
#else
#pragma unroll 1
    while (next < last) {
      const Entry own_low = low, own_high = high;
      next += jump;
      low = load_entry(next), high = load_entry(next + 4 * sizeof(Entry));
      Step step;
      step.load(shared_address(memory), own_low, own_high, own, windows);
      sums.add(step);
    }
#endif
    __syncthreads();
  } while (HAS_CHUNKS && start < end);

  const int octet_pitch = 8 * pixels, own_pixel = first_pixel + lane % 4;
  float* const copy = (float*)memory + split * pixels * filters;
  sums.store(copy + own_filter / 8 * octet_pitch + 8 * own_pixel + own_filter % 8, octet_pitch, pixels - own_pixel);
  write_tile<2>(a.operands, a.layer, a.tiling, tile, {(float*)memory, a.splits, pixels * filters, filters, 8, octet_pitch}, output);
}
