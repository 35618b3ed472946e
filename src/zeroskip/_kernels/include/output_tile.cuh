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

// float32 [copies, tiling.rows * tiling.columns, pitch], of which `filters` columns count. 8 divides both.
struct PartialSums {
  float* values;
  int copies, copy_size, filters, pitch;
};

INLINE void add_to(float4& sum, const float4 part) { sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w; }

INLINE float4 sum_of_copies(const PartialSums& sums, int at) {
  float4 sum = *(const float4*)(sums.values + at);
#pragma unroll 4
  for (int copy = 1; copy < sums.copies; copy++) add_to(sum, *(const float4*)(sums.values + copy * sums.copy_size + at));
  return sum;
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

// One pixel of y, and the window of the tile that it is the maximum of.
struct Output {
  int top, left, bottom, right;
  int y_offset, residual_offset;  // the second for the tile's corner
};

// Makes the outputs of `count` filters, at most four. `sum_at` adds up their partial sums at a pixel.
template <bool POOLS, typename Sum>
INLINE void write_quad(const Operands& operands, const Layer& layer, const Tiling& tiling, const Output& output,
                        int filter, int count, Sum sum_at) {
  int filters[4];
  LoadedAffine affines[4];
#pragma unroll
  for (int i = 0; i < 4; i++) filters[i] = filter + min(i, count - 1);
  if (operands.scale || operands.bias)
#pragma unroll
    for (int i = 0; i < 4; i++) affines[i] = load_affine(operands, layer.bias_is_float, filters[i]);
  float best[4] = {MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY};
  auto take = [&](int row, int column) {
    Element residuals[4] = {};
    if (operands.residual) {
      const int first = output.residual_offset + Position{0, row, column}.offset<int>(layer.residual);
#pragma unroll
      for (int i = 0; i < 4; i++) residuals[i] = operands.residual[first + filters[i] * (int)layer.residual.channel];
    }
    const float4 sum = sum_at(row * tiling.columns + column);
    const float parts[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float value = activate(affines[i].widened(layer.bias_is_float)(parts[i]) + to_float(residuals[i]), layer.activation);
      best[i] = !POOLS || value > best[i] || value != value ? value : best[i];
    }
  };
  if constexpr (POOLS) {
#pragma unroll 1
    for (int row = output.top; row < output.bottom; row++)
#pragma unroll 1
      for (int column = output.left; column < output.right; column++) take(row, column);
  } else {
    take(output.top, output.left);
  }
  Element* y = operands.y + (output.y_offset + filter * (int)layer.y.channel);
  if (tiling.stores_quads) return store_quad(y, best);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count) y[i * (int)layer.y.channel] = to_element(best[i]);
}

// Pairs of lanes take eight filters at a time, and neighbouring pairs take neighbouring pixels. That gives
// runs of 32 bytes or more in shared memory and in y, whatever its layout.
template <typename Sum>
INLINE void write_share(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile,
                         const PartialSums& sums, Sum sum_at) {
  const int first_filter = tile.filter_tile * sums.filters, filters = min(sums.filters, tiling.group_filters - first_filter);
  const int cluster = tiling.by_cluster.value, pairs = cluster * blockDim.x / 2;
  const int pairs_at_pixel = max(1, tiling.by_pooled_pixels.divide(pairs).whole);
  const int end = tiling.by_pooled_pixels.value * min(pairs_at_pixel, (filters + 7) / 8);
#pragma unroll 1
  for (int pair = (threadIdx.x / 32 * cluster + tile.rank) * 16 + threadIdx.x % 32 / 2; pair < end; pair += pairs) {
    const Quotient octet = tiling.by_pooled_pixels.divide(pair), pixel = tiling.by_pooled_columns.divide(octet.rest);
    const Position place = {tile.sample, tile.y_row + pixel.whole, tile.y_column + pixel.rest};
    if (place.row >= tiling.y_height || place.column >= tiling.y_width) continue;
    const int top = pixel.whole * tiling.pool_stride, left = pixel.rest * tiling.pool_stride;
    const Output output = {max(top, -tile.row),
                           max(left, -tile.column),
                           min(top + tiling.pool_size, layer.out_height - tile.row),
                           min(left + tiling.pool_size, layer.out_width - tile.column),
                           place.offset<int>(layer.y),
                           Position{tile.sample, tile.row, tile.column}.offset<int>(layer.residual)};
#pragma unroll 1
    for (int f = octet.whole * 8 + threadIdx.x % 2 * 4; f < filters; f += 8 * pairs_at_pixel) {
      const int filter = tile.group * tiling.group_filters + first_filter + f;
      auto sum_of = [&](int pixel) { return sum_at(pixel * sums.pitch + f); };
      if (tiling.pool_size > 1) write_quad<true>(operands, layer, tiling, output, filter, filters - f, sum_of);
      else write_quad<false>(operands, layer, tiling, output, filter, filters - f, sum_of);
    }
  }
}

// Adds up, applies the epilogue, pools and stores. Every thread calls it, last, once it has written its sums.
INLINE void write_tile(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile,
                        const PartialSums& sums) {
#if __CUDA_ARCH__ >= 900
  if (const int cluster = tiling.by_cluster.value; cluster > 1) {
    if (sums.copies > 1) {
      __syncthreads();
      for (int at = 4 * threadIdx.x; at < sums.copy_size; at += 4 * blockDim.x)
        *(float4*)(sums.values + at) = sum_of_copies(sums, at);
    }
#if __CUDACC_VER_MAJOR__ >= 13  // Only shared memory is passed on, and a full release waits for global memory too.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
    write_share(operands, layer, tiling, tile, sums, [&](int at) { return sum_of_blocks(sums.values + at, cluster); });
    // A block's memory goes when it does, and the others may still be reading it.
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
  write_share(operands, layer, tiling, tile, sums, [&](int at) { return sum_of_copies(sums, at); });
}
