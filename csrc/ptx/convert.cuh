// Conversions between FP32 and the storage types. All round to nearest-even.
#pragma once
#include "common/types.cuh"

INLINE float widen(float value) { return value; }
INLINE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Element `index` of an array of T held in 32-bit words.
template <class T>
INLINE float widen_element(const u32* words, int index) {
  if constexpr (same<T, f32>) {
    return __uint_as_float(words[index]);
  } else if constexpr (same<T, bf16>) {
    return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000u : words[index / 2] << 16);
  } else {
    return widen(f16{u16(words[index / 2] >> (index % 2 * 16))});
  }
}

// Two values as a 16-bit type, the first in the low half.
template <class T>
INLINE u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
INLINE T narrow(float value) {
  if constexpr (same<T, f32>) {
    return value;
  } else {
    return T{u16(narrow_pair<T>(value, 0.0f))};
  }
}

// Stores `value(0)` to `value(COUNT - 1)` as one aligned vector of T.
template <int COUNT, class T, class Value>
INLINE void store_vector(T* to, Value value) {
  constexpr int WORDS = COUNT * sizeof(T) / 4;
  Vector<u32, WORDS> words;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    words.values[i] = same<T, f32> ? __float_as_uint(value(i)) : narrow_pair<T>(value(2 * i), value(2 * i + 1));
  }
  *reinterpret_cast<Vector<u32, WORDS>*>(to) = words;
}

// Four values, already within the code's range, as four codes.
template <class Code>
INLINE u32 narrow_codes(float a, float b, float c, float d) {
  if constexpr (same<Code, e4m3>) {
    u16 low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    return u32(low) | u32(high) << 16;
  } else {
    // Adding 1.5 x 2^23 leaves the rounded integer in the low byte, at eight times the rate of a conversion.
    auto rounded = [](float value) { return __float_as_uint(value + 12582912.0f); };
    return __byte_perm(__byte_perm(rounded(a), rounded(b), 0x40), __byte_perm(rounded(c), rounded(d), 0x40), 0x5410);
  }
}

// Eight values times `r`, as codes.
template <class Code>
INLINE uint2 narrow_eight(const float* v, float r) {
  return {narrow_codes<Code>(v[0] * r, v[1] * r, v[2] * r, v[3] * r),
          narrow_codes<Code>(v[4] * r, v[5] * r, v[6] * r, v[7] * r)};
}

// The larger of two values, or NaN if either is.
INLINE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// The same for the magnitudes of two pairs of 16-bit values. The results' signs mean nothing.
template <class T>
INLINE u32 larger_magnitudes(u32 a, u32 b) {
  u32 larger;
  if constexpr (same<T, bf16>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  }
  return larger;
}

// 1 / value, correctly rounded where both are normal numbers: the division's fast path without its subroutine.
INLINE float reciprocal(float value) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-value, guess, 1.0f), guess);
}
