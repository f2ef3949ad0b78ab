// Reading and quantizing one token's K block of 128 values, bit for bit as the reference does.
//
// Eight neighbouring lanes share a K block. Lane i of them holds columns 8i to 8i + 7 of each half, so that every load
// of a 16-bit input covers whole cache lines.
//
// Macro: ROTATED, if defined and true, rotates each K block before it is quantized. Such tokens have no offset.
#pragma once
#include "common/tokens.cuh"
#include "ptx/convert.cuh"
#include "quantize/exponent.cuh"
#include "quantize/load_eight.cuh"

#ifndef ROTATED
#define ROTATED false
#endif

constexpr int FRAGMENT_LANES = 8;
constexpr int TOKENS_PER_WARP = 32 / FRAGMENT_LANES;

// A K block's largest magnitude counts as at least this, so that a K block of zeros has a scale with a reciprocal.
constexpr float SMALLEST_MAXIMUM = 0x1p-100f;

// The largest value among LANES neighbouring lanes, or NaN if one has that.
template <int LANES>
INLINE float max_across_lanes(float value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value = max_or_nan(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// The scale that takes `maximum` to the largest code. One correction makes the product with the reciprocal equal the
// rounded quotient.
template <class Code>
INLINE float scale_for(float maximum) {
  constexpr float LARGEST_CODE = same<Code, s8> ? 127.0f : 448.0f;
  const float estimate = maximum * (1.0f / LARGEST_CODE);
  return fmaf(fmaf(-estimate, LARGEST_CODE, maximum), 1.0f / LARGEST_CODE, estimate);
}

// What an RMS norm multiplies a token by.
INLINE float inverse_rms(float squares, int count, float epsilon) {
  return rsqrtf(__fdividef(squares, count) + epsilon);
}

template <class T>
struct TokenFragment {
  static constexpr int WORDS = 2 * sizeof(T);  // for eight values
  u32 words[2][WORDS];
  int width;  // of the K block, if ROTATED

  static INLINE int column(int half) { return half * 64 + lane_index() % FRAGMENT_LANES * 8; }

  // This lane's value `i` of 16.
  INLINE float operator[](int i) const { return widen_element<T>(words[i / 8], i % 8); }

  // The fragment of the same place whose values are `value(i)`.
  template <class Value>
  INLINE TokenFragment<f32> replaced(Value value) const {
    TokenFragment<f32> result;
    if constexpr (ROTATED) result.width = width;
#pragma unroll
    for (int i = 0; i < 16; ++i) result.words[i / 8][i % 8] = __float_as_uint(value(i));
    return result;
  }

  // VECTORS promises that the address, stride, width and offset are all multiples of eight values. If EIGHTS is 2,
  // each eight columns of the matrix are followed by eight that belong to another.
  template <bool VECTORS, int EIGHTS = 1>
  INLINE void load(const Tokens<T>& tokens, int row, int k_block) {
    if constexpr (ROTATED)
      width = tokens.columns % BLOCK_K ? min(BLOCK_K, tokens.columns - k_block * BLOCK_K) : BLOCK_K;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[half][i] = 0;
      const int first = k_block * BLOCK_K + column(half) - tokens.offset;
      if (row < tokens.rows)
        load_eight<VECTORS>(words[half], tokens.values + row * tokens.stride, EIGHTS * first, EIGHTS * tokens.columns);
    }
  }

  // Eight of this lane's values, rounded to 16 bits.
  template <class To>
  INLINE uint4 narrowed(int half) const {
    auto pair = [&](int i) { return narrow_pair<To>((*this)[8 * half + i], (*this)[8 * half + i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  // Rounds to 16 bits, and stores to an aligned matrix that is laid out like `tokens`.
  template <class To>
  INLINE void store(To* to, const Tokens<To>& tokens, int row, int k_block) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = k_block * BLOCK_K + column(half);
      if (row >= tokens.rows || first >= tokens.columns) continue;
      *reinterpret_cast<uint4*>(to + row * tokens.stride + first) = narrowed<To>(half);
    }
  }

  // The sum of the squares of this lane's values.
  INLINE float squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 16; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  // The Hadamard transform of fp8linear/quant/rotation.py. A short K block is transformed in runs of powers of two, and
  // a column's run is as long as the highest bit in which the column differs from the width.
  // With a width that is a multiple of eight, it is the same for EIGHT neighbours.
  template <bool WHOLE, bool EIGHT = false>
  INLINE void rotate(float (&values)[16]) const {
    auto levels = [&](int i) { return WHOLE ? 7 : 31 - __clz(((column(i / 8) + (EIGHT ? 0 : i % 8)) ^ width) | 1); };
#pragma unroll
    for (int i = 0; i < 16; ++i) {  // by 2^(-levels / 2)
      values[i] *= __int_as_float((levels(i) % 2 ? 0x3f3504f3 : 0x3f800000) - (levels(i) / 2 << 23));
    }
#pragma unroll
    for (int level = 0; level < 7; ++level) {
      const bool across_lanes = level >= 3 && level < 6;
      const int bit = across_lanes ? 1 << (level - 3) : level < 3 ? 1 << level : 8;
      float next[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float partner = across_lanes ? __shfl_xor_sync(~0u, values[i], bit) : values[i ^ bit];
        next[i] = fmaf(values[i], (across_lanes ? lane_index() : i) & bit ? -1.0f : 1.0f, partner);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) values[i] = level < levels(i) ? next[i] : values[i];
    }
  }

  // Gives this lane's values as they are quantized, and returns their largest magnitude.
  template <bool VECTORS = false>
  INLINE float measure(float (&values)[16]) const {
    float maxima[2] = {SMALLEST_MAXIMUM, SMALLEST_MAXIMUM};
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = (*this)[i];
    if constexpr (ROTATED) {  // the whole warp takes one branch, and its last lane has its shortest K block
      __shfl_sync(~0u, width, 31) == BLOCK_K ? rotate<true>(values) : rotate<false, VECTORS>(values);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) maxima[i / 8] = max_or_nan(maxima[i / 8], fabsf(values[i]));
    return max_or_nan(maxima[0], maxima[1]);
  }

  // Gives this lane's codes and returns the K block's scale, which is NaN if the K block holds a NaN or an infinity.
  template <class Code>
  INLINE float quantize(uint2 (&codes)[2]) const {
    float values[16];
    const float scale = scale_for<Code>(max_across_lanes<FRAGMENT_LANES>(measure(values)));
    const float r = reciprocal(scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) codes[half] = narrow_eight<Code>(values + 8 * half, r);
    return scale;
  }

  // The same for MXFP8, where four lanes share a run. Returns the K block's four exponents, as the bits of a float.
  INLINE float quantize_runs(uint2 (&codes)[2]) const {
    u32 exponents = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float v[8], maximum = 0.0f;
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = widen_element<T>(words[half], i), maximum = max_or_nan(maximum, fabsf(v[i]));
      const u32 exponent = exponent_of<true>(max_across_lanes<4>(maximum));
      codes[half] = narrow_eight<e4m3>(v, inverse_of(exponent));
      exponents |= exponent << column(half) / 32 * 8;
    }
    return __uint_as_float(exponents | __shfl_xor_sync(~0u, exponents, 4));
  }
};
