// MXFP8's scales: one E8M0 byte for each run of 32 values.
#pragma once
#include "common/types.cuh"

// The byte for a run's largest magnitude. 448 is 1.75 x 2^8.
template <bool UP>
INLINE u32 exponent_of(float maximum) {
  const int bits = __float_as_int(maximum) & 0x7fffffff;
  if (bits >= 0x7f800000) return bits == 0x7f800000 ? 254 : 255;
  return max(0, ((bits + (UP ? 0x1fffff : 0)) >> 23) - 8);
}

INLINE float inverse_of(u32 exponent) {
  return __uint_as_float(exponent < 254 ? (254 - exponent) << 23 : exponent == 254 ? 0x00400000 : 0x7fffffff);
}
