// How a consumer warp in eight bits moves its rows between its team's patch and y or the residual.
#pragma once
#include "pipelined_sizes.cuh"

// What a thread moves at once of a tensor of T: a run, or 16 bytes of one.
template <typename T>
struct alignas(RUN * sizeof(T) < 16 ? 8 : 16) Piece {
  static constexpr int BYTES = RUN * sizeof(T) < 16 ? 8 : 16, SIZE = BYTES / sizeof(T);
  u32 words[BYTES / 4];

  // The next two are written out because the compiler would branch, and make each piece wait for the last.
  // Give this copy no cache hint: ptxas can assemble that into an illegal instruction.
  INLINE void start_copy_if(bool wanted, u32 destination, const Piece* source) {
    if (BYTES == 16)
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(destination),
                   "l"(source), "r"((int)wanted)
                   : "memory");
    else if (wanted)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(destination), "l"(source) : "memory");
  }

  __device__ void store_if(bool wanted, Piece* destination) const {
    if constexpr (BYTES == 16)
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.u32 [%0], {%2,%3,%4,%5};}" ::"l"(destination),
                   "r"((int)wanted), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    else
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.u32 [%0], {%2,%3};}" ::"l"(destination),
                   "r"((int)wanted), "r"(words[0]), "r"(words[1]));
  }
};

// How a warp covers rows of COUNT pieces.
template <int COUNT>
struct Cover {
  static constexpr int LANES = COUNT % 32 == 0 ? 32 : COUNT % 16 == 0 ? 16 : COUNT % 8 == 0 ? 8 : 4;  // in one row
  static constexpr int ROWS = 32 / LANES, PASSES = COUNT / LANES;
};

// Calls visit(bytes into the patch, address in the tensor, whether it is all there) for each piece of a warp's
// rows from position `start`. Lane i holds the output row of row i in `lane_row`.
template <typename T, typename Visit>
INLINE void for_each_piece(const Layer& layer, const T* tensor, int lane_row, i64 row_stride, u32 start, Visit visit) {
  constexpr int SIZE = Piece<T>::SIZE;
  using Y = Cover<OUT_WIDTH / SIZE>;
  const u32 lane = threadIdx.x % 32, first = start + lane % Y::LANES * SIZE;
  const int lane_pieces = lane_row < 0 ? -1 : lane_row * (int)((u64)row_stride / SIZE);
  Piece<T>* pieces = (Piece<T>*)(tensor + first);
  asm("" : "+l"(pieces));  // Or each row puts it together again.
#pragma unroll
  for (int base = 0; base < WARP_ROWS; base += Y::ROWS) {
    const int slot = base + lane / Y::LANES, row = __shfl_sync(ALL_LANES, lane_pieces, slot);
#pragma unroll
    for (int pass = 0; pass < Y::PASSES; pass++)
      visit(slot * PATCH_PITCH<T> + (pass * Y::LANES + lane % Y::LANES) * Piece<T>::BYTES, pieces + row + pass * Y::LANES,
            row >= 0 && first + (pass * Y::LANES + 1) * SIZE <= layer.positions);
  }
}

// The same for each single element of a short piece.
template <typename T, typename Visit>
INLINE void for_each_leftover(const Layer& layer, int lane_row, i64 row_stride, u32 start, Visit visit) {
  const u32 first = layer.positions / Piece<T>::SIZE * Piece<T>::SIZE - start, slot = threadIdx.x % 32;
  if (layer.positions % Piece<T>::SIZE == 0) return;
  if (first < OUT_WIDTH && slot < WARP_ROWS && lane_row >= 0)
#pragma unroll 1
    for (u32 i = first; i < layer.positions - start; i++) visit(slot * PATCH_PITCH<T> + sizeof(T) * i, lane_row * row_stride + i);
}

INLINE void load_rows(const Arguments& a, const Member& own, int lane_row, u32 start) {
  using T = ResidualElement;
  const T* residual = a.operands.residual + start;
  char* rows = own.patch + RESIDUAL_AT + own.warp * WARP_ROWS * PATCH_PITCH<T>;
  const u32 base = shared_address(rows);
  for_each_piece(a.layer, a.operands.residual, lane_row, a.layer.residual.channel, start,
                 [&](int offset, Piece<T>* place, bool exists) { Piece<T>::start_copy_if(exists, base + offset, place); });
  for_each_leftover<T>(a.layer, lane_row, a.layer.residual.channel, start,
                       [&](int offset, i64 place) { *(T*)(rows + offset) = residual[place]; });
}

// A residual of more than 16 MB has left L2 by the time it is read.
INLINE bool is_cold(const Arguments& a) {
  return a.operands.residual && (u64)(u32)a.by_groups.value * (u32)a.layer.positions > (1 << 24) / LENGTH / sizeof(ResidualElement);
}

// Asks L2 for the rows of the residual that a warp will load next.
INLINE void prefetch_rows(const Arguments& a, int lane_row, u32 start) {
  const u32 n = threadIdx.x % 32 / WARP_ROWS * 128 / sizeof(ResidualElement);
  if (n < WIDTH && start + n < a.layer.positions)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.operands.residual + lane_row * a.layer.residual.channel + start + n));
}

INLINE void store_rows(const Arguments& a, const Member& own, int lane_row, u32 start) {
  using T = YElement;
  T* y = a.operands.y + start;
  const char* rows = own.patch + own.warp * WARP_ROWS * PATCH_PITCH<T>;
  for_each_piece(a.layer, a.operands.y, lane_row, a.layer.y.channel, start, [&](int offset, Piece<T>* place, bool exists) {
    const Piece<T> piece = *(const Piece<T>*)(rows + offset);
    piece.store_if(exists, place);
  });
  for_each_leftover<T>(a.layer, lane_row, a.layer.y.channel, start,
                       [&](int offset, i64 place) { y[place] = *(const T*)(rows + offset); });
}
