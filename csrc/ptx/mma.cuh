// mma.sync, a warp's MMA: d (16 x 8) = a (16 x 32 bytes) times b (8 x 32 bytes) transposed, plus d.
//
// With g = lane / 4 and t = lane % 4:
//   a[2c + h] holds bytes 16c + 4t to 16c + 4t + 3 of row g + 8h
//   b[c]      holds the same bytes of row g
//   d[2h + e] is row g + 8h, column 2t + e
#pragma once
#include "ptx/convert.cuh"

#define MMA(FORM, SUM)                                                                            \
  asm("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class Operand, class Sum>
INLINE void mma(Sum (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (same<Operand, s8>) {
    MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (same<Operand, e4m3>) {
    MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (same<Operand, bf16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
}

// An integer sum starts as the bits of 1.5 x 2^23. It moves by at most 2^21 within a K block, so read as FP32 it stays
// that number plus the sum, and a subtraction replaces a conversion that sm_80 runs at a quarter of the rate.
INLINE void empty_sums(int (&d)[4]) {
  d[0] = d[1] = d[2] = d[3] = 0x4b400000;
  mma<s8>(d, {}, {});  // adds nothing; as constants, the four would be written out again for every MMA
}

INLINE void empty_sums(float (&d)[4]) { d[0] = d[1] = d[2] = d[3] = 0; }

INLINE float sum_value(int sum) { return __int_as_float(sum) - 12582912.0f; }
INLINE float sum_value(float sum) { return sum; }
