// The weights of a transposed product on Hopper, which `schedule.py` and `in_slabs` arrange offline.
#pragma once
#include "common.cuh"

// Unswizzled matrices of 8 rows by 16 bytes, in pairs along the columns.
INLINE u64 plain_matrix(u32 address) { return (address & 0x3FFFF) >> 4 | (128 >> 4) << 16 | (u64)(256 >> 4) << 32; }
