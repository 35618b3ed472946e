// Hopper's TMA, and pairs of blocks that share its loads (sm_90a).
#pragma once
#include "hopper.cuh"

// Written by _runtime/tensor_map.py.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Arrives, and makes the barrier wait for this many bytes as well.
INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive_in(u32 block, u32 barrier) {
  asm volatile("{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(barrier),
               "r"(block)
               : "memory");
}

// Writes four words to another block of the cluster, and counts their bytes on its barrier. It needs no fence.
template <typename Word>
INLINE void send_four(u32 block, u32 address, const Word* four, u32 barrier) {
  const u32* words = (const u32*)four;
  asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [a], {%3,%4,%5,%6}, [b];}" ::"r"(block),
               "r"(address), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <typename Word>
INLINE void add_four(Word* four, u32 address) {
  Word other[4];
  u32* words = (u32*)other;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
#pragma unroll
  for (int i = 0; i < 4; i++) four[i] += other[i];
}

// `barrier_wait` for a kernel that moves registers between warpgroups, which a trap would prevent. It
// ends a deadlock with a store to address zero.
INLINE void barrier_wait_or_fault(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 tries; .reg .u64 nowhere;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
      "mov.u32 tries, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x400000; @p bra.uni AGAIN;\n"
      "mov.u64 nowhere, 0; st.volatile.global.u32 [nowhere], tries;\n"
      "DONE:}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's writes to shared memory before TMA's accesses.
INLINE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of a warp, always the same one.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE void load_bytes(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

#define LOAD_TENSOR(RANK) "cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes"

// With TO_PAIR, a load lands at the same place in both blocks of a pair, and signals the barrier in each.
template <bool TO_PAIR = false>
INLINE void load_box(u32 destination, const TensorMap& map, u32 barrier, int inner, int outer) {
  if (TO_PAIR)
    asm volatile(LOAD_TENSOR("2d") ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(destination),
                 "l"(&map), "r"(barrier), "r"(inner), "r"(outer), "h"((u16)3)
                 : "memory");
  else
    asm volatile(LOAD_TENSOR("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(destination), "l"(&map), "r"(barrier),
                 "r"(inner), "r"(outer)
                 : "memory");
}

template <bool TO_PAIR = false>
INLINE void load_box(u32 destination, const TensorMap& map, u32 barrier, int inner, int second, int third, int outer) {
  if (TO_PAIR)
    asm volatile(LOAD_TENSOR("4d") ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
                 "l"(&map), "r"(barrier), "r"(inner), "r"(second), "r"(third), "r"(outer), "h"((u16)3)
                 : "memory");
  else
    asm volatile(LOAD_TENSOR("4d") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination), "l"(&map), "r"(barrier),
                 "r"(inner), "r"(second), "r"(third), "r"(outer)
                 : "memory");
}

// The same two for what is read once, under a `policy` for L2.
INLINE void stream_box(u64 policy, u32 destination, const TensorMap& map, u32 barrier, int inner, int outer) {
  asm volatile(LOAD_TENSOR("2d") ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(destination), "l"(&map), "r"(barrier),
               "r"(inner), "r"(outer), "l"(policy)
               : "memory");
}

INLINE void stream_box(u64 policy, u32 destination, const TensorMap& map, u32 barrier, int inner, int second, int third, int outer) {
  asm volatile(LOAD_TENSOR("4d") ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination), "l"(&map),
               "r"(barrier), "r"(inner), "r"(second), "r"(third), "r"(outer), "l"(policy)
               : "memory");
}

// Loads the pixel `right` and `down` of each window's corner, from the corner given onwards.
INLINE void load_windows(u32 destination, const TensorMap& map, u32 barrier, int channel, int column, int row,
                         int sample, u16 right, u16 down) {
  asm volatile(LOAD_TENSOR("4d") ".im2col [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(destination), "l"(&map),
               "r"(barrier), "r"(channel), "r"(column), "r"(row), "r"(sample), "h"(right), "h"(down)
               : "memory");
}

INLINE void store_box(const TensorMap& map, u32 source, int inner, int outer) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
               "r"(source), "r"(inner), "r"(outer)
               : "memory");
}

INLINE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores, but for the latest few, have read their shared memory.
template <int STILL_READING = 0>
INLINE void stores_await_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}
