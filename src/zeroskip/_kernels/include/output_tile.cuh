// A block that sums one tile of the output in shared memory: which tile, and how it is written out.
//
// On Hopper the blocks of a cluster share a tile and split its input channels. They add up through each
// other's shared memory, in a fixed order, so neither partial sums nor an unpooled map reach global memory.
// Every tensor has fewer than 2^31 elements.
#pragma once
#include "layer.cuh"

// Written by `Tiling.to_bytes` in _kernels/output_tile.py. Without a pool, its size and stride are 1.
struct Tiling {
  int rows, columns;                // of a tile, before pooling
  int pooled_rows, pooled_columns;  // and after
  int pool_size, pool_stride, pool_padding;
  int y_height, y_width, group_filters, stores_quads;
  Divisor by_cluster, by_tile_columns, by_tile_rows, by_batch, by_filter_tiles;
  Divisor by_columns, by_pooled_columns, by_pooled_pixels;
};

struct Tile {
  int rank;  // in the cluster
  int sample, group, filter_tile;
  int y_row, y_column;  // Its corner in y,
  int row, column;      // and before pooling, where a padded pool makes it negative.
};

INLINE Tile tile_of(const Tiling& tiling) {
  const Quotient rank = tiling.by_cluster.divide(blockIdx.x);
  const Quotient column = tiling.by_tile_columns.divide(rank.whole);
  const Quotient row = tiling.by_tile_rows.divide(column.whole);
  const Quotient sample = tiling.by_batch.divide(row.whole);
  const Quotient filters = tiling.by_filter_tiles.divide(sample.whole);
  const int y_row = row.rest * tiling.pooled_rows, y_column = column.rest * tiling.pooled_columns;
  return {rank.rest, sample.rest, filters.whole, filters.rest, y_row, y_column,
          y_row * tiling.pool_stride - tiling.pool_padding, y_column * tiling.pool_stride - tiling.pool_padding};
}

INLINE bool is_below(int index, int size) { return (u32)index < (u32)size; }

// Hides where a pointer came from. The compiler would otherwise redo its 64-bit sums for every load.
template <typename T>
INLINE const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Has the grid fetch a weight into L2, while the kernel before it still runs.
INLINE void prefetch_weight(const void* weight, int bytes) {
#if __CUDA_ARCH__ >= 900
  constexpr int PIECE = 4096;
  if (threadIdx.x == blockDim.x - 1)
    for (u32 piece = blockIdx.x; piece < bytes / PIECE; piece += gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const char*)weight + piece * PIECE), "n"(PIECE));
#endif
}

// Added to a pixel's filters, it keeps the reads of neighbouring pixels on different banks.
constexpr int SUMS_PADDING = 8;

// float32 [copies, tiling.rows * tiling.columns, filters], by `copy_size` and `pitch`. 8 divides these and `filters`.
// With a pitch of 8 and octets of filters far apart, a warp's reads are contiguous, which suits a cluster.
struct PartialSums {
  float* values;
  int copies, copy_size, filters, pitch, octet_pitch = 8;
};

INLINE void add_to(float4& sum, const float4 part) { sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w; }

// Of the first `count` quads, `step` apart.
template <int QUADS>
INLINE void sum_copies(float4 (&totals)[QUADS], const PartialSums& sums, int at, int step, int count) {
  const float* values = sums.values + at;
#pragma unroll
  for (int q = 0; q < QUADS; q++) totals[q] = q == 0 || q < count ? *(const float4*)(values + q * step) : float4{};
#pragma unroll(QUADS > 1 ? 1 : 4)
  for (int copy = 1; copy < sums.copies; copy++) {
    values += sums.copy_size;
    float4 parts[QUADS];
#pragma unroll
    for (int q = 0; q < QUADS; q++) parts[q] = q == 0 || q < count ? *(const float4*)(values + q * step) : float4{};
#pragma unroll
    for (int q = 0; q < QUADS; q++) add_to(totals[q], parts[q]);
  }
}

#if __CUDA_ARCH__ >= 900
constexpr int LARGEST_CLUSTER = 8;

INLINE float4 sum_of_blocks(const float* values, int cluster) {
  float4 parts[LARGEST_CLUSTER] = {};
#pragma unroll
  for (int rank = 0; rank < LARGEST_CLUSTER; rank++)
    if (rank < cluster) {
      u32 address;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(values)), "r"(rank));
      asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(parts[rank].x), "=f"(parts[rank].y), "=f"(parts[rank].z), "=f"(parts[rank].w)
                   : "r"(address));
    }
#pragma unroll
  for (int rank = 1; rank < LARGEST_CLUSTER; rank++) add_to(parts[0], parts[rank]);
  return parts[0];
}
#endif

INLINE void store_quad(Element* y, const float (&values)[4]) {
#if DTYPE == 2
  *(float4*)y = {values[0], values[1], values[2], values[3]};
#else
  *(uint2*)y = {to_pair(values[0], values[1]), to_pair(values[2], values[3])};
#endif
}

// Pairs of lanes take eight filters at a time, and neighbouring pairs take neighbouring pixels. That gives
// runs of 32 bytes or more in shared memory and in y, whatever its layout.
struct Pairs {
  int first_filter, filters, own, count, at_pixel, end;

  // `blocks` blocks, of which this is number `rank`, write `most` of a group's filters from `first` on.
  __device__ Pairs(const Tiling& tiling, const Tile& tile, int first, int most, int blocks, int rank) {
    first_filter = tile.group * tiling.group_filters + first, filters = min(most, tiling.group_filters - first);
    own = (threadIdx.x / 32 * blocks + rank) * 16 + threadIdx.x % 32 / 2, count = blocks * blockDim.x / 2;
    at_pixel = max(1, tiling.by_pooled_pixels.divide(count).whole);
    end = tiling.by_pooled_pixels.value * min(at_pixel, (filters + 7) / 8);
  }

  // The cluster writes the whole tile.
  __device__ Pairs(const Tiling& tiling, const Tile& tile, int tile_filters)
      : Pairs(tiling, tile, tile.filter_tile * tile_filters, tile_filters, tiling.by_cluster.value, tile.rank) {}
};

// One pixel of y, and the window of the tile that it is the maximum of.
struct Output {
  int filter;  // A thread's first in the tile. It is past the last if the thread has nothing to write.
  int corner, rows, columns;
  int y_offset, residual_offset;
};

INLINE Output output_of(const Layer& layer, const Tiling& tiling, const Tile& tile, const Pairs& pairs) {
  const Quotient octet = tiling.by_pooled_pixels.divide(pairs.own), pixel = tiling.by_pooled_columns.divide(octet.rest);
  const Position place = {tile.sample, tile.y_row + pixel.whole, tile.y_column + pixel.rest};
  const bool exists = (pairs.own < pairs.end) & (place.row < tiling.y_height) & (place.column < tiling.y_width);
  const int row = tile.row + pixel.whole * tiling.pool_stride, column = tile.column + pixel.rest * tiling.pool_stride;
  const int top = max(row, 0), left = max(column, 0);
  return {exists ? octet.whole * 8 + (int)threadIdx.x % 2 * 4 : pairs.filters,
          (top - tile.row) * tiling.columns + left - tile.column,
          min(row + tiling.pool_size, layer.out_height) - top,
          min(column + tiling.pool_size, layer.out_width) - left,
          place.offset<int>(layer.y),
          Position{tile.sample, top, left}.offset<int>(layer.residual)};
}

// Makes the outputs of QUADS times four filters, `step` apart, that lie among the `count` from `filter` on.
// `sum_at` adds up their partial sums at a pixel. Each test of the epilogue serves them all.
template <bool POOLS, int QUADS, typename Sum>
INLINE void write_quads(const Operands& operands, const Layer& layer, const Tiling& tiling, const Output& output,
                        int filter, int step, int count, Sum sum_at) {
  auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) visit(i / 4, i % 4, i / 4 * step + i % 4);
  };
  const bool has_affine = operands.scale || operands.bias;
  LoadedAffine affines[QUADS][4];
  if (has_affine)
    for_each([&](int q, int i, int f) { affines[q][i] = load_affine(operands, layer.bias_is_float, filter + min(f, count - 1)); });
  float best[QUADS][4];
  for_each([&](int q, int i, int) { best[q][i] = MINUS_INFINITY; });
  auto take = [&](int row, int column) {
    Element residuals[QUADS][4];
    if (operands.residual) {
      const Element* first = operands.residual + (output.residual_offset + Position{0, row, column}.offset<int>(layer.residual));
      for_each([&](int q, int i, int f) { residuals[q][i] = first[(filter + min(f, count - 1)) * (int)layer.residual.channel]; });
    }
    float4 sums[QUADS];
    sum_at(sums, output.corner + row * tiling.columns + column);
    float values[QUADS][4];
    for_each([&](int q, int i, int) { values[q][i] = (&sums[q].x)[i]; });
    if (has_affine) for_each([&](int q, int i, int) { values[q][i] = affines[q][i].widened(layer.bias_is_float)(values[q][i]); });
    if (operands.residual) for_each([&](int q, int i, int) { values[q][i] += to_float(residuals[q][i]); });
    for_each([&](int q, int i, int) {
      const float value = activate(values[q][i], layer.activation);
      best[q][i] = !POOLS || value > best[q][i] || value != value ? value : best[q][i];
    });
  };
  if constexpr (POOLS) {
#pragma unroll 1
    for (int row = 0; row < output.rows; row++)
#pragma unroll 1
      for (int column = 0; column < output.columns; column++) take(row, column);
  } else {
    take(0, 0);
  }
  const u32 stride = layer.y.channel;
  Element* y = operands.y + (output.y_offset + filter * stride);
  if (tiling.stores_quads) {
#pragma unroll
    for (int q = 0; q < QUADS; q++)
      if (q * step < count) store_quad(y + q * step, best[q]);
  } else {
    for_each([&](int q, int i, int f) {
      if (f < count) y[(u64)stride * (u32)f] = to_element(best[q][i]);
    });
  }
}

template <int QUADS, typename Sum>
INLINE void write_share(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile,
                        const PartialSums& sums, Pairs pairs, Output output, Sum sum_at) {
  const int step = 8 * pairs.at_pixel;
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int f = output.filter; f < pairs.filters; f += tiling.pool_size > 1 ? step : QUADS * step) {
      const int at = (f >> 3) * sums.octet_pitch + (f & 4), count = pairs.filters - f;
      int quads = 1;
#pragma unroll
      for (int q = 1; q < QUADS; q++) quads += q * step < count;
      auto sum_of = [&](auto& totals, int pixel) { sum_at(totals, at + pixel * sums.pitch, pairs.at_pixel * sums.octet_pitch, quads); };
      if (tiling.pool_size > 1) write_quads<true, 1>(operands, layer, tiling, output, pairs.first_filter + f, step, count, sum_of);
      else write_quads<false, QUADS>(operands, layer, tiling, output, pairs.first_filter + f, step, count, sum_of);
    }
    if ((pairs.own += pairs.count) >= pairs.end) break;
    output = output_of(layer, tiling, tile, pairs);
  }
}

// What a thread writes first. A kernel with registers to spare can work it out while it waits.
INLINE Output first_output(const Layer& layer, const Tiling& tiling, const Tile& tile, int filters) {
  return output_of(layer, tiling, tile, Pairs(tiling, tile, filters));
}

// Adds up, applies the epilogue, pools and stores. Every thread calls it, last, once it has written its sums.
// Outside a cluster, a thread makes QUADS times four outputs at once.
template <int QUADS = 1>
INLINE void write_tile(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile,
                       const PartialSums& sums, const Output& first) {
#if __CUDA_ARCH__ >= 900
  if (const int cluster = tiling.by_cluster.value; cluster > 1) {
    if (sums.copies > 1) {
      __syncthreads();
#pragma unroll 1
      for (int at = 4 * threadIdx.x; at < sums.copy_size; at += 4 * blockDim.x) {
        float4 total[1];
        sum_copies(total, sums, at, 0, 1);
        *(float4*)(sums.values + at) = total[0];
      }
    }
#if __CUDACC_VER_MAJOR__ >= 13  // Only shared memory is passed on, and a full release waits for global memory too.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
    write_share<1>(operands, layer, tiling, tile, sums, Pairs(tiling, tile, sums.filters), first,
                   [&](float4(&total)[1], int at, int, int) { total[0] = sum_of_blocks(sums.values + at, cluster); });
    // A block's memory goes when it does, and the others may still be reading it.
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
  write_share<QUADS>(operands, layer, tiling, tile, sums, Pairs(tiling, tile, sums.filters), first,
                     [&](auto& totals, int at, int step, int count) { sum_copies(totals, sums, at, step, count); });
}

INLINE void write_tile(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile,
                       const PartialSums& sums) {
  write_tile(operands, layer, tiling, tile, sums, first_output(layer, tiling, tile, sums.filters));
}
