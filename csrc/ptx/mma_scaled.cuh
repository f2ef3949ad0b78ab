// The FP8 MMA of mma.cuh, with each row of a and of b times an E8M0 scale. For sm_120a and its family.
//
// A scale is byte BYTE of a word. With g = lane / 4, a lane's `a_scales` are those of row g + 8 (lane % 2), and its
// `b_scales` those of row g.
#pragma once
#include "common/types.cuh"

template <int BYTE>
INLINE void mma_scaled(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales, u32 b_scales) {
  asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3.f32.ue8m0"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {%12, 0}, {%11}, {%12, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales), "n"(BYTE));
}
