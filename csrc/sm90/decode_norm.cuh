// For the decode kernel with at most eight tokens: the residual sum and the RMS norm before a layer, inside its GEMM.
//
// The norm's divisor needs the whole token, but it is one number that all the token's values share. So the token warps
// quantize the sum times the gains, one K block at a time, and pass on each K block's sum of squares. The consumer adds
// those up beside its totals, and divides at the end.
#pragma once
#include "common/problem.cuh"
#include "quantize/token_fragment.cuh"

// Defined and true if the kernel does this. Its tokens are then aligned, have 16 bits and no offset.
#ifndef NORMS
#define NORMS false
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
    squares = values.squares();
#pragma unroll
    for (int step = 1; step < FRAGMENT_LANES; step *= 2) squares += __shfl_xor_sync(~0u, squares, step);
    return values.replaced([&](int i) { return values[i] * (gains[i] + norm.gain_offset); });
  }
};
