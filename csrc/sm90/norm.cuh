// The residual sum and the RMS norm between two layers, without a launch of their own.
//
// The norm's divisor needs the whole token, but it is one number that all the token's values share. So each K block of
// the sum is multiplied by the gains and quantized alone, and its sum of squares travels beside its scale. The GEMM
// that reads those codes adds the squares up beside its totals, and divides at the end.
//
// Macros, each false unless defined. With any of them, tokens are aligned, have 16 bits and no offset.
//   NORMS     The decode kernel's token warps do the first step and its consumer the second, for at most eight tokens.
//   FEEDS     The prefill kernel's epilogue does the first, for the next layer. N is a multiple of 128.
//   DIVIDES   The prefill kernel does the second, for tokens that arrive in that form.
#pragma once
#include "common/problem.cuh"
#include "common/warp.cuh"
#include "quantize/token_fragment.cuh"

#ifndef NORMS
#define NORMS false
#endif
#ifndef FEEDS
#define FEEDS false
#endif
#ifndef DIVIDES
#define DIVIDES false
#endif

// One warp's four tokens of one K block.
template <class T>
struct NormInputs {
  TokenFragment<T> token, residual, gains;

  INLINE void load(const Tokens<T>& tokens, const Norm& norm, int row, int k_block) {
    token.template load<true>(tokens, row, k_block);
    residual.template load<true>(tokens.at(norm.residual), row, k_block);
    gains.template load<true>(tokens.at(norm.gains), 0, k_block);
  }

  INLINE TokenFragment<f32> sum() const {
    return token.replaced([&](int i) { return token[i] + residual[i]; });
  }

  // The sum times the gains. `squares` becomes the K block's sum of the squares of the sum.
  INLINE TokenFragment<f32> weighted(const Norm& norm, float& squares) const {
    const TokenFragment<f32> values = sum();
    squares = sum_across_lanes<FRAGMENT_LANES>(values.squares());
    return values.replaced([&](int i) { return values[i] * (gains[i] + norm.gain_offset); });
  }
};
