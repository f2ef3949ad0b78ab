// Exact conversions to the operands of 16-bit MMAs. They move bits, since sm_80 cannot convert FP8.
#pragma once
#include "common/types.cuh"

template <class T>
INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (same<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// Codes 2 * pair and 2 * pair + 1 of a word, as two values of T.
template <class Code, class T>
INLINE u32 widen_codes(u32 word, int pair) {
  constexpr u32 BOTH = 0x10001;
  u32 codes;  // each extended by its sign to 16 bits
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(codes) : "r"(word), "r"(pair ? 0xb3a2 : 0x9180));
  if constexpr (same<Code, e4m3> && same<T, bf16>) {
    // With its fields moved into place a code is the value over 2^120, subnormals included.
    return fma_pair<T>(codes << 4 & 0x87f0 * BOTH, 0x7b80 * BOTH, 0x8000 * BOTH);
  } else if constexpr (same<Code, e4m3>) {
    return fma_pair<T>(codes << 7 & 0xbf80 * BOTH, 0x5c00 * BOTH, 0x8000 * BOTH);  // likewise, over 2^8
  } else if constexpr (same<T, bf16>) {
    // 128 plus the low seven bits, minus 128 or, for a negative code, 256.
    return fma_pair<T>((codes & 0x7f * BOTH) | 0x4300 * BOTH, 0x3f80 * BOTH, (codes & 0x80 * BOTH) | 0xc300 * BOTH);
  } else {
    // 1024 plus the code plus 128, minus 1152.
    return fma_pair<T>((codes & 0xff * BOTH) ^ 0x6480 * BOTH, 0x3c00 * BOTH, 0xe480 * BOTH);
  }
}

// The leading eight bits of two FP32 values as BF16, which leave the values. Three calls take all 24.
INLINE u32 take_bf16_pair(float& low, float& high) {
  const u32 low_bits = __float_as_uint(low) & 0xffff0000u, high_bits = __float_as_uint(high) & 0xffff0000u;
  low -= __uint_as_float(low_bits), high -= __uint_as_float(high_bits);
  return __byte_perm(low_bits, high_bits, 0x7632);
}

// Byte `index` of a word as an E8M0 scale: 0 is 2^-127, which is subnormal, and 255 is NaN.
INLINE float widen_exponent(u32 word, int index) {
  const float scale = __uint_as_float(max((word >> 8 * index & 0xff) << 23, 1u << 22));
  return fmaf(scale, 0.0f, scale);
}
