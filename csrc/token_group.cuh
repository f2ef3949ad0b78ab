// Reading and quantizing one token's group of 128 values, bit for bit as the reference does.
//
// Eight neighbouring lanes share a group. Lane i of them holds columns 8i to 8i + 7 of each half, so that every load
// of a 16-bit input covers whole cache lines.
#pragma once
#include "load_eight.cuh"
#include "ptx/convert.cuh"

constexpr int GROUP_LANES = 8;
constexpr int GROUPS_A_WARP = 32 / GROUP_LANES;

// A matrix of tokens. Its column c is column c + offset of the grid of groups; the rest of the grid reads as zero.
template <class T>
struct Tokens {
  const T* values;
  i64 stride;
  int rows, columns, offset;
};

template <class T>
struct GroupShare {
  static constexpr int WORDS = 2 * sizeof(T);  // for eight values
  u32 words[2][WORDS];

  static INLINE int column(int half) { return half * 64 + lane_index() % GROUP_LANES * 8; }

  // VECTORS promises that the address, stride, width and offset are all multiples of eight values.
  template <bool VECTORS>
  INLINE void load(const Tokens<T>& tokens, int row, int group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[half][i] = 0;
      const int first = group * GROUP + column(half) - tokens.offset;
      if (row < tokens.rows) load_eight<VECTORS>(words[half], tokens.values + row * tokens.stride, first, tokens.columns);
    }
  }

  // Gives this lane's codes and returns the group's scale, which is NaN if the group holds a NaN or an infinity.
  template <class Code>
  INLINE float quantize(uint2 (&codes)[2]) const {
    constexpr float LARGEST_CODE = same<Code, s8> ? 127.0f : 448.0f, SMALLEST_MAXIMUM = 0x1p-100f;
    float values[2][8], maxima[2] = {SMALLEST_MAXIMUM, SMALLEST_MAXIMUM};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[half][i] = widen_element<T>(words[half], i);
        maxima[half] = max_or_nan(maxima[half], fabsf(values[half][i]));
      }
    }
    float maximum = max_or_nan(maxima[0], maxima[1]);
#pragma unroll
    for (int step = 1; step < GROUP_LANES; step *= 2) maximum = max_or_nan(maximum, __shfl_xor_sync(~0u, maximum, step));

    // One correction makes the product with the reciprocal equal the rounded quotient.
    const float estimate = maximum * (1.0f / LARGEST_CODE);
    const float scale = fmaf(fmaf(-estimate, LARGEST_CODE, maximum), 1.0f / LARGEST_CODE, estimate);
    const float r = reciprocal(scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* v = values[half];
      codes[half] = {narrow_codes<Code>(v[0] * r, v[1] * r, v[2] * r, v[3] * r),
                     narrow_codes<Code>(v[4] * r, v[5] * r, v[6] * r, v[7] * r)};
    }
    return scale;
  }
};
