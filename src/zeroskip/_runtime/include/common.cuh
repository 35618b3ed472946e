// Types, conversions and the few instructions that every kernel needs. NVRTC has no standard headers.
// DTYPE is the element type: 0 for float16, 1 for bfloat16, 2 for float32.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE static __device__ __forceinline__
#define MINUS_INFINITY __uint_as_float(0xff800000u)

constexpr u32 ALL_LANES = ~0u;

#if DTYPE == 2
typedef float Element;
INLINE float to_float(Element value) { return value; }
INLINE Element to_element(float value) { return value; }
#else
typedef u16 Element;

#if DTYPE == 0
#define PTX_TYPE "f16"
INLINE float to_float(Element value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}
#else
#define PTX_TYPE "bf16"
INLINE float to_float(Element value) { return __uint_as_float((u32)value << 16); }
#endif

INLINE Element to_element(float value) {
  Element narrow;
  asm("cvt.rn." PTX_TYPE ".f32 %0, %1;" : "=h"(narrow) : "f"(value));
  return narrow;
}

// Two elements in one register, `low` at the lower address.
INLINE u32 to_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_element(low) | (u32)to_element(high) << 16;
#endif
}
#if __CUDA_ARCH__ >= 800
// NaN wins, as in PyTorch.
INLINE u32 larger_pair(u32 a, u32 b) {
  asm("max.NaN." PTX_TYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#endif
INLINE float low_of(u32 pair) { return to_float((Element)pair); }
INLINE float high_of(u32 pair) { return to_float((Element)(pair >> 16)); }
#endif

struct Quotient {
  int whole, rest;
};

// Division of a number below 2^31 by a multiplication. Written by `divisor_bytes` in _kernels/cuda.py.
struct Divisor {
  int value;
  u32 multiplier, shift;
  __device__ Quotient divide(u32 n) const {
    int whole = (__umulhi(n, multiplier) + n) >> shift;
    return {whole, (int)n - whole * value};
  }
};

// On Hopper a kernel starts while the one before it still runs, which hides its launch and its set-up.
// Until this returns it may read its weight and touch nothing else.
INLINE void await_previous_kernel_only() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// It starts once a thread of every block has come here, and still waits for this kernel's end.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_previous_kernel() {
  await_previous_kernel_only();
  let_next_kernel_start();
}

// The same, but not before `nonzero` has been computed. The assembler would otherwise wait first, and
// leave the set-up for afterwards.
INLINE void await_previous_kernel_after(u32 nonzero) {
  asm volatile("" : "+r"(nonzero));
  if (nonzero) await_previous_kernel();
}

// The shuffle tells the compiler that all lanes agree.
INLINE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800
// Starts a 16-byte copy into shared memory that reads `bytes` and fills the rest with zeros.
INLINE void copy_async(u32 destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
               : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
