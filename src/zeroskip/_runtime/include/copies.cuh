// Runs of 16 bytes on any GPU: their copies into shared memory, and their conversions.
#pragma once
#include "common.cuh"

// Copies `count` elements to 16 bytes of shared memory and fills the rest with zeros. Turing has no
// asynchronous copies, so there it waits.
INLINE void start_copy(void* destination, const Element* source, int count) {
#if __CUDA_ARCH__ >= 800
  copy_async(shared_address(destination), source, count * (int)sizeof(Element));
#else
  if (count * sizeof(Element) == 16) return void(*(uint4*)destination = *(const uint4*)source);
  for (int i = 0; i < 16 / sizeof(Element); i++) ((Element*)destination)[i] = i < count ? source[i] : Element(0);
#endif
}

INLINE void start_copy(void* destination, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(destination)), "l"(source) : "memory");
#else
  *(uint4*)destination = *(const uint4*)source;
#endif
}

INLINE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_RUNNING>
INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
#endif
}

// From shared memory. Pointers would be stepped in 64 bits.
INLINE uint4 load_run(u32 address) {
  uint4 run;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(run.x), "=r"(run.y), "=r"(run.z), "=r"(run.w) : "r"(address));
  return run;
}

constexpr int RUN = 16 / sizeof(Element);

INLINE void widen(float (&wide)[RUN], uint4 run) {
  const u32 words[] = {run.x, run.y, run.z, run.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#if DTYPE == 2
    wide[i] = __uint_as_float(words[i]);
#elif DTYPE == 1
    wide[2 * i] = __uint_as_float(words[i] << 16), wide[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
#else
    wide[2 * i] = low_of(words[i]), wide[2 * i + 1] = high_of(words[i]);
#endif
  }
}

INLINE uint4 narrowed(const float (&wide)[RUN]) {
#if DTYPE == 2
  return {__float_as_uint(wide[0]), __float_as_uint(wide[1]), __float_as_uint(wide[2]), __float_as_uint(wide[3])};
#else
  return {to_pair(wide[0], wide[1]), to_pair(wide[2], wide[3]), to_pair(wide[4], wide[5]), to_pair(wide[6], wide[7])};
#endif
}
