// What the mma.sync and tcgen05 products are told, and how they store a result with its bias.
#pragma once
#include "quantize/token_fragment.cuh"

// Packed codes are [whole group][n][128 bytes], with chunk c of row r at place c ^ r % 8. A last, short group follows
// as a row-major matrix. Packed scales are [group][block of rows]: an FP32, or with MX four E8M0 bytes.
struct Problem {
  Tokens<INPUT> tokens;
  const float* token_scales;  // if the tokens have any; against MX codes, four E8M0 bytes each
  i64 token_scale_row_stride, token_scale_k_stride;
  const u8* weights;
  const u32* weight_scales;
  const BIAS* bias;
  OUTPUT* out;  // [tokens.rows][n]
  int n, k_blocks, whole_k_blocks;
  int token_scale_bits;  // 2^this tokens share their scales
  int tail_bytes;  // in a row of the short group
  int band_bits;   // a band of 2^band_bits tiles of tokens meets all the weights before the next does
};
static_assert(!ACCUMULATE || same<OUTPUT, f32>);

// A lane's RUN neighbouring columns of the output.
template <int RUN>
struct Columns {
  int first;
  float biases[RUN];

  INLINE Columns(const Problem& problem, int first) : first(first) {
    [&](auto* bias) {
      if constexpr (!same<BIAS, none>) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) biases[i] = widen(bias[min(first + i, problem.n - 1)]);
      }
    }(problem.bias);
  }

  // ALIGNED_OUT promises rows of whole, aligned eights.
  INLINE void store(const Problem& problem, int token, const float* sums) const {
    if (token >= problem.tokens.rows || first >= problem.n) return;
    OUTPUT* to = problem.out + i64(token) * problem.n + first;
    auto value = [&](int i) {
      const float result = same<BIAS, none> ? sums[i] : sums[i] + biases[i];
      return ACCUMULATE ? widen(to[i]) + result : result;
    };

    if constexpr (ALIGNED_OUT) {
      constexpr int WORDS = RUN * sizeof(OUTPUT) / 4;
      struct alignas(4 * min_of(WORDS, 4)) Vector { u32 words[WORDS]; } vector;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        vector.words[i] = same<OUTPUT, f32> ? __float_as_uint(value(i))
                                            : narrow_pair<OUTPUT>(value(2 * i), value(2 * i + 1));
      }
      *reinterpret_cast<Vector*>(to) = vector;
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (first + i < problem.n) to[i] = narrow<OUTPUT>(value(i));
      }
    }
  }
};
