// Sums and comparisons across the lanes of a warp.
#pragma once
#include "common/types.cuh"

// The sum over neighbouring lanes, of which there are a power of two. Each of them gets the same bits.
template <int MOST_LANES = 32>
INLINE float sum_across_lanes(float value, int lanes = MOST_LANES) {
#pragma unroll
  for (int step = 1; step < MOST_LANES; step *= 2) {
    const float other = __shfl_xor_sync(~0u, value, step);
    value += step < lanes ? other : 0.0f;
  }
  return value;
}

// Integers that sort as the floats do, since one instruction finds a warp's largest integer. None is zero, which can
// therefore mark a lane that has no value.
INLINE u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);  // which turns -0 into 0
  return (bits ^ (bits >> 31 ? ~0u : 1u << 31)) + (bits == ~0u);
}

INLINE float value_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }
