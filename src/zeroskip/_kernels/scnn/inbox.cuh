// How the blocks of a cluster add up their totals without waiting to be read (sm_90a).
//
// Each block writes a few of the tile's octets of filters, and every block sends it its totals of those.
// A sender needs no reply, so it leaves as soon as it has written its own octets.
#pragma once
#include "output_tile.cuh"
#include "tma.cuh"

// A barrier, and 16 bytes on, float32 [cluster, octets, octet_pitch].
struct Inbox {
  float* memory;
  int octets, octet_pitch;

  __device__ int own_octets(const Tile& tile, int filters) const { return min(octets, filters / 8 - tile.rank * octets); }

  // Every thread calls it, and later `await_others` before it sends.
  __device__ void open(const Tiling& tiling, const Tile& tile, int filters) const {
    if (threadIdx.x == 0) {
      barrier_init(shared_address(memory), 1);
      barrier_expect(shared_address(memory), tiling.by_cluster.value * max(0, own_octets(tile, filters)) * tiling.rows * tiling.columns * 32);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ void await_others() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  __device__ void send(const Tile& tile, Quotient octet, int at, float4 totals) const {
    const float* target = memory + 4 + (tile.rank * octets + octet.rest) * octet_pitch + at;
    send_four(octet.whole, shared_address(target), &totals.x, shared_address(memory));
  }

  __device__ void write(const Operands& operands, const Layer& layer, const Tiling& tiling, const Tile& tile, int filters) const {
    const Pairs pairs(tiling, tile, tile.filter_tile * filters + 8 * tile.rank * octets, 8 * own_octets(tile, filters), 1, 0);
    const PartialSums sums = {memory + 4, tiling.by_cluster.value, octets * octet_pitch, 8 * octets, 8, octet_pitch};
    const Output first = output_of(layer, tiling, tile, pairs);
    barrier_wait(shared_address(memory), 0);
    write_share<1>(operands, layer, tiling, tile, sums, pairs, first,
                   [&](float4(&total)[1], int at, int, int) { sum_copies(total, sums, at, 0, 1); });
  }
};
