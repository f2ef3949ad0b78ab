// The software twin of csrc/ptx/mma_scaled.cuh: a plain MMA, times scales from the lanes that hardware reads.
#pragma once
#include "ptx/mma.cuh"
#include "twin_layouts.cuh"

template <int BYTE>
INLINE void mma_scaled(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales, u32 b_scales) {
  float sums[4] = {};
  mma<e4m3>(sums, a, b);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 of_a = __shfl_sync(~0u, a_scales, twin::lane_of_a_scale(twin::sum_row(lane_index(), i)));
    const u32 of_b = __shfl_sync(~0u, b_scales, twin::lane_of_b_scale(twin::sum_column(lane_index(), i)));
    d[i] += twin::scaled(sums[i], of_a >> 8 * BYTE & 0xff, of_b >> 8 * BYTE & 0xff);
  }
}
